"""Adapters that PEFT saved, merged as a checkpoint is read."""

import json
import re

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

import tensorlift
from benchmarks.small_models import small_model
from tensorlift import TensorliftError
from tensorlift.frontend.checkpoint import Checkpoint, load_reference
from tests.frontend.test_checkpoint import save as save_checkpoint
from tests.support import assert_matches_eager, random_ids

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
IDS = torch.arange(3, 12)[None]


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
        ("gpt2", {"target_modules": [], "target_parameters": ["attn.c_proj.weight"]}),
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


@torch.no_grad()
def train(model, folder, **config):
    """Saves an adapter in which all that would train has moved."""
    torch.manual_seed(1)
    adapted = peft.get_peft_model(model.float(), peft.LoraConfig(r=3, lora_alpha=5, **config))
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.add_(0.2 * torch.randn_like(parameter))
    adapted.save_pretrained(folder)
    return folder


def opened_by_peft(folder, adapter, auto=AutoModelForCausalLM, vocabulary=None):
    model = auto.from_pretrained(folder, dtype=torch.float32)
    if vocabulary:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
    return peft.PeftModel.from_pretrained(model, adapter)


@torch.no_grad()
def assert_gives_logits_of(expected, folder, adapter):
    """Both as it is compiled and as `verify` reads it. Returns the former."""
    checkpoint, wanted = Checkpoint(folder, adapter), expected(input_ids=IDS, use_cache=False).logits
    for name, parameter in checkpoint.model.named_parameters():
        parameter.data = checkpoint.read(name).float()
    for model in checkpoint.model, load_reference(folder, torch.float32, adapter):
        torch.testing.assert_close(model(IDS, use_cache=False).logits, wanted)
    base = load_reference(folder, torch.float32)(IDS, use_cache=False).logits
    assert (base - wanted[..., : base.shape[-1]]).abs().max() > 1e-3
    return checkpoint.model


def rename_keys(adapter, *changes):
    tensors = load_file(adapter / "adapter_model.safetensors")
    for pattern, replacement in changes:
        tensors = {re.sub(pattern, replacement, key): x.clone() for key, x in tensors.items()}
    save_file(tensors, adapter / "adapter_model.safetensors")


@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        ("qwen3_5", {"target_modules": "all-linear", "alpha_pattern": {r"language_model.layers.1.mlp.up_proj": 40}}),
        ("qwen3_5_moe", {"target_modules": ["proj", "lm_head"], "target_parameters": ["gate_up_proj", "down_proj"]}),
        ("mllama", {"target_modules": ["v_proj", "embed_tokens"]}),
        ("gemma3", {"target_modules": ["q_proj", "patch_embedding", "embed_tokens"]}),
    ],
)
def test_an_adapter_of_the_multimodal_class(tmp_path, model_type, config):
    folder, auto = save_checkpoint(tmp_path / "model", model_type, dtype=torch.float32), AutoModelForImageTextToText
    adapter = train(auto.from_pretrained(folder), tmp_path / "adapter", **config)
    assert any(re.search("visual|vision", key) for key in load_file(adapter / "adapter_model.safetensors"))
    assert_gives_logits_of(opened_by_peft(folder, adapter, auto), folder, adapter)
    rename_keys(adapter, (r"visual|vision_(tower|model)", "elsewhere"))
    with pytest.raises(TensorliftError, match=r"adapts model\.elsewhere.*does not have"):
        Checkpoint(folder, adapter)


@pytest.mark.parametrize("old_name", ["language_model.model", "model"], ids=["transformers 4", "text model"])
def test_an_adapter_with_other_names_for_the_decoder(tmp_path, old_name):
    folder = save_checkpoint(tmp_path / "model", "gemma3", dtype=torch.float32)
    adapter = train(AutoModelForCausalLM.from_pretrained(folder), tmp_path / "adapter", target_modules=["up_proj"])
    expected = opened_by_peft(folder, adapter)
    rename_keys(adapter, (r"model\.language_model", old_name))
    assert_gives_logits_of(expected, folder, adapter)


@pytest.mark.parametrize(
    ("model_type", "targets"),
    [
        ("mixtral", ["q_proj", "gate", "w1", "w2", "w3"]),
        ("glm4_moe", ["gate_proj", "up_proj", "down_proj"]),  # with a dense layer and shared experts
    ],
)
def test_an_adapter_of_each_expert_from_transformers_4(tmp_path, model_type, targets):
    folder, adapter = save_checkpoint(tmp_path / "model", model_type, dtype=torch.float32), tmp_path / "adapter"
    peft.LoraConfig(r=3, lora_alpha=5, target_modules=targets).save_pretrained(adapter)
    factors = {}
    # The checkpoint's keys are still the names of that version's modules.
    for key, weight in load_file(folder / "model.safetensors").items():
        if (path := key.removesuffix(".weight")).rpartition(".")[2] in targets:
            factors[f"base_model.model.{path}.lora_A.weight"] = 0.2 * torch.randn(3, weight.shape[1])
            factors[f"base_model.model.{path}.lora_B.weight"] = 0.2 * torch.randn(weight.shape[0], 3)
    save_file(factors, adapter / "adapter_model.safetensors")
    assert_gives_logits_of(opened_by_peft(folder, adapter), folder, adapter)
    rename_keys(adapter, (r"experts\.3\.", "experts.12."))
    with pytest.raises(TensorliftError, match=r"experts\.12\..*does not have"):
        Checkpoint(folder, adapter)


BOTH = ["embed_tokens", "lm_head"]


@pytest.mark.parametrize(
    ("config", "vocabulary", "stays_tied"),
    [
        ({"target_modules": ["embed_tokens"]}, None, False),
        ({"target_modules": ["lm_head"]}, None, False),
        ({"target_modules": BOTH}, 70, False),
        ({"target_modules": BOTH, "ensure_weight_tying": True}, None, True),
        ({}, 70, True),
        ({"modules_to_save": ["lm_head", "norm"]}, None, False),
        ({"modules_to_save": BOTH}, 70, False),
        ({"modules_to_save": BOTH, "ensure_weight_tying": True}, None, True),
    ],
)
def test_embeddings_and_a_tied_head(tmp_path, config, vocabulary, stays_tied):
    folder = save_checkpoint(tmp_path / "model", "llama", dtype=torch.float32)
    base = AutoModelForCausalLM.from_pretrained(folder)
    base.resize_token_embeddings(vocabulary, mean_resizing=False)
    adapter = train(base, tmp_path / "adapter", **config)
    model = assert_gives_logits_of(opened_by_peft(folder, adapter, vocabulary=vocabulary), folder, adapter)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == stays_tied


def test_trained_biases(tmp_path):
    folder = save_checkpoint(tmp_path / "model", "gpt2", dtype=torch.float32)
    adapter = train(AutoModelForCausalLM.from_pretrained(folder), tmp_path / "adapter", bias="all")
    assert_gives_logits_of(opened_by_peft(folder, adapter), folder, adapter)


def test_added_tokens_and_an_untied_head_compile(tmp_path):
    folder = save_checkpoint(tmp_path / "model", "llama", dtype=torch.float32)
    base = AutoModelForCausalLM.from_pretrained(folder)
    base.resize_token_embeddings(70, mean_resizing=False)
    adapter = train(base, tmp_path / "adapter", target_modules=BOTH)
    expected = opened_by_peft(folder, adapter, vocabulary=70)
    assert_matches_eager(tensorlift.load(folder, adapter=adapter), expected, np.append(random_ids(20, 70), 69))


@pytest.mark.parametrize(
    ("model_type", "config", "message"),
    [
        ("llama", {"use_dora": True}, "sets use_dora"),
        ("llama", {"trainable_token_indices": [3]}, "sets trainable_token_indices"),
        ("opt", {"target_modules": ["embed_positions"]}, "an embedding with code of its own"),
    ],
)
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
    (adapter / "adapter_config.json").write_text(json.dumps(config | {"lora_alpha": float("nan")}))
    refused("a lora_alpha of nan")
    save_file({}, adapter / "adapter_model.safetensors")
    refused("has no tensors")
    (adapter / "adapter_model.safetensors").write_bytes(b"cut")
    refused("truncated or damaged")
    (adapter / "adapter_config.json").write_text(json.dumps(config | {"init_lora_weights": "pissa"}))
    refused("sets init_lora_weights")
    (adapter / "adapter_model.safetensors").rename(adapter / "adapter_model.bin")
    refused("not pickled")
