"""Adapters that PEFT saved, merged as a checkpoint is read."""

import json

import peft
import pytest
import torch

import tensorlift
from benchmarks.small_models import small_model
from tensorlift import TensorliftError
from tensorlift.frontend.checkpoint import Checkpoint


def save(folder, model_type, **config):
    model = small_model(model_type, num_hidden_layers=2)
    model.save_pretrained(folder / "model")
    adapted = peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False, **config))
    adapted.save_pretrained(folder / "adapter", save_embedding_layers=False)
    return adapted


@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        ("llama", {"target_modules": "all-linear", "use_rslora": True}),
        ("llama", {"rank_pattern": {"v_proj": 3}, "alpha_pattern": {"layers.1.self_attn.q_proj": 40}}),
        ("gpt2", {"fan_in_fan_out": True}),
        (
            "qwen3_moe",
            {"target_modules": ["o_proj"], "target_parameters": ["down_proj", "gate_up_proj", "gate.weight"]},
        ),
        (
            "qwen3_moe",
            {"target_modules": [], "target_parameters": ["gate_up_proj"], "alpha_pattern": {"gate_up_proj": 3}},
        ),
        ("gpt_oss", {"target_modules": [], "target_parameters": ["mlp.experts.down_proj", "mlp.experts.gate_up_proj"]}),
    ],
)
def test_weights_are_those_that_peft_merges(tmp_path, model_type, config):
    merged = save(tmp_path, model_type, **config).merge_and_unload()
    checkpoint = Checkpoint(tmp_path / "model", tmp_path / "adapter")
    for name, expected in merged.named_parameters():
        torch.testing.assert_close(checkpoint.read(name), expected, msg=name)


@pytest.mark.parametrize(
    ("model_type", "config", "message"),
    [
        ("llama", {"use_dora": True}, "sets use_dora"),
        ("llama", {"modules_to_save": ["norm"]}, "sets modules_to_save"),
        ("llama", {"target_modules": ["embed_tokens"]}, "not a low-rank factor of a linear layer"),
        ("gemma3_text", {"target_modules": ["lm_head"]}, "tied to another weight"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*tie")
def test_more_than_low_rank_products_is_refused(tmp_path, model_type, config, message):
    save(tmp_path, model_type, **config)
    with pytest.raises(TensorliftError, match=message):
        tensorlift.load(tmp_path / "model", adapter=tmp_path / "adapter")


def test_a_wrong_or_damaged_adapter_is_named(tmp_path):
    save(tmp_path, "llama")
    model, adapter = tmp_path / "model", tmp_path / "adapter"

    def refused(message, model=model, adapter=adapter):
        with pytest.raises(TensorliftError, match=message):
            tensorlift.load(model, adapter=adapter)

    for overrides, message in (({"num_hidden_layers": 1}, "does not have"), ({"hidden_size": 32}, "does not fit")):
        small_model("llama", **overrides).save_pretrained(tmp_path / "other")
        refused(message, tmp_path / "other")
    refused("is not a folder", adapter=tmp_path / "nowhere")
    refused("goes with a checkpoint", torch.nn.Identity())
    config = json.loads((adapter / "adapter_config.json").read_text())
    (adapter / "adapter_model.safetensors").write_bytes(b"cut")
    refused("truncated or damaged")
    (adapter / "adapter_config.json").write_text(json.dumps(config | {"init_lora_weights": "pissa"}))
    refused("sets init_lora_weights")
    (adapter / "adapter_model.safetensors").rename(adapter / "adapter_model.bin")
    refused("not pickled")
