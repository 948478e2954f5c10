"""A checkpoint's small files as people edit and save them."""

import json
import math
import re
import shutil
from contextlib import suppress
from pathlib import Path
from unittest.mock import Mock

import peft
import pytest
import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

from benchmarks.small_models import small_model
from tensorlift import TensorliftError, load
from tensorlift.checkpoint.source import locate
from tensorlift.frontend.checkpoint import Checkpoint, load_reference
from tensorlift.frontend.checkpoint.limits import check_numbers
from tensorlift.frontend.checkpoint.vetting import vet_config
from tensorlift.frontend.text import export_text
from tests.frontend.test_checkpoint import PROJECTION, edit_config, edit_tensors, save
from tests.training.support import tokenizer


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("hidden_size", 0),
        ("n_embd", -4),
        ("vocab_size", 10**12),
        ("intermediate_size", 0),
        ("moe_intermediate_size", -1),
        ("num_hidden_layers", 0),
        ("num_hidden_layers", 10**6),
        ("n_layer", 1e9),
        ("num_key_value_heads", 0),
        ("num_key_value_heads", 3),
        ("num_experts", 10**6),
        ("max_position_embeddings", -1),
        ("sliding_window", 0),
        ("rms_norm_eps", -1e-5),
        ("rms_norm_eps", math.nan),
        ("layer_norm_epsilon", {"__float__": "Infinity"}),
        ("rope_theta", 0),
        ("rope_parameters", {"rope_theta": -1.0}),
        ("attention_multiplier", {"__float__": "NaN"}),
    ],
)
def test_an_impossible_number_is_refused_by_name_without_the_weights(tmp_path, field, value, is_nested):
    text = {"num_attention_heads": 8, field: value}
    fields = {"model_type": "gemma3", "text_config": text} if is_nested else {"model_type": "mistral"} | text
    (tmp_path / "config.json").write_text(json.dumps(fields))
    with pytest.raises(TensorliftError, match=f"config.json sets {'text_config.' * is_nested}{field}.* but it must be"):
        vet_config(tmp_path)


def test_zero_may_turn_a_feature_off_and_a_tower_need_only_be_small(tmp_path):
    text = {"num_experts": 0, "num_experts_per_tok": 0, "sliding_window": 0, "use_sliding_window": False}
    fields = {"text_config": text, "vision_config": {"hidden_size": 0, "depth": 10**6}}
    with pytest.raises(TensorliftError, match=r"sets vision_config\.depth"):
        check_numbers(tmp_path, fields)
    with pytest.raises(TensorliftError, match="from 1 to the 4 experts"):
        check_numbers(tmp_path, text | {"num_experts": 4})


def test_every_default_config_is_within_the_limits(tmp_path):
    configs = []
    for kind in MODEL_FOR_CAUSAL_LM_MAPPING:
        with suppress(Exception):  # A few have no defaults.
            configs.append(kind())
    assert len(configs) > 100
    for config in configs:
        check_numbers(tmp_path / config.model_type, json.loads(config.to_json_string(use_diff=False)))


def test_a_size_of_zero_is_compared_with_the_stored_tensor(tmp_path):
    edit_config(save(tmp_path, "qwen3_next"), shared_expert_intermediate_size=0)
    with pytest.raises(TensorliftError, match=r"shared_expert.*but config.json implies \[0, 16\]"):
        Checkpoint(tmp_path)


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "qwen3_5", "gemma3"])
def test_unused_layers_are_reported(tmp_path, model_type):
    fields = json.loads((save(tmp_path, model_type) / "config.json").read_text())
    text = fields.get("text_config", fields)
    text["n_layer" if model_type == "gpt2" else "num_hidden_layers"] = 1
    if "layer_types" in text:
        del text["layer_types"][1:]
    edit_config(tmp_path, **fields)
    assert re.search(
        r"stores \S+\.(layers|h)\.1, which its config.json leaves unused", Checkpoint(tmp_path).unused_note
    )


def test_every_load_reports_unused_layers(tmp_path):
    edit_config(save(tmp_path, "llama"), num_hidden_layers=1)
    for _ in "cold", "warm":
        with pytest.warns(UserWarning, match="leaves unused"):
            load(tmp_path)


def test_towers_and_layers_that_predict_further_tokens_are_ordinary(tmp_path):
    names = ["model.language_model.layers.2.eh_proj", "model.language_model.layers.2.mlp.up_proj", "mtp.layers.0.fc"]
    edit_tensors(save(tmp_path, "qwen3_5"), lambda x: x.update({f"{name}.weight": torch.ones(1) for name in names}))
    assert Checkpoint(tmp_path).unused_note is None


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    root = tmp_path_factory.mktemp("clean")
    save(root / "model", "llama", shard_size="6KB")
    tokenizer("é{{ messages[0].content }}\n.").save_pretrained(root / "model")
    model = load_reference(root / "model", torch.float32)
    peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False)).save_pretrained(root / "adapter")
    tokenizer("ø{{ messages[0].content }}\n.").save_pretrained(root / "adapter")
    return root


def read_all(root, entry):
    source, found = locate(root / "model", root / "adapter"), []
    for adapter in None, source.adapter:
        export_text(source.folder, entry, adapter)
        found += [path.read_bytes() for path in sorted(entry.glob("*.json"))]
    reference = load_reference(source.folder, torch.float32, source.adapter)
    weight = Checkpoint(source.folder, source.adapter).read(PROJECTION)
    return found, weight.tolist(), reference(torch.tensor([[3, 4]])).logits.tolist()


@pytest.mark.parametrize(("encoding", "may_link"), [("utf-8-sig", True), ("utf-8-sig", False), ("utf-16", True)])
def test_files_saved_on_windows_read_as_clean_ones(clean, tmp_path, monkeypatch, encoding, may_link):
    if not may_link:
        monkeypatch.setattr(Path, "symlink_to", Mock(side_effect=OSError("no right to make links")))
    root = shutil.copytree(clean, tmp_path / "saved")
    for path in [*root.glob("*/*.json"), *root.glob("*/*.jinja")]:
        path.write_text(path.read_text(encoding="utf-8"), encoding=encoding, newline="\r\n")
    assert read_all(root, tmp_path) == read_all(clean, tmp_path)


def test_a_template_alone_beside_an_adapter_loses_its_windows_line_ends(clean, tmp_path):
    (tmp_path / "chat_template.jinja").write_bytes(b"one\r\ntwo")
    export_text(clean / "model", tmp_path, adapter=tmp_path)
    assert json.loads((tmp_path / "text.json").read_bytes())["chat_template"] == "one\ntwo"


def test_a_file_in_a_legacy_encoding_is_named(clean, tmp_path):
    folder = shutil.copytree(clean / "model", tmp_path / "model")
    (folder / "chat_template.jinja").write_text("é.", encoding="cp1252")
    with pytest.raises(TensorliftError, match=r"chat_template\.jinja .*not UTF-8"):
        export_text(folder, tmp_path)


def test_a_config_that_disagrees_with_the_stored_layers_is_named_before_tracing(tmp_path):
    small_model("llama", num_hidden_layers=2, attention_bias=True).save_pretrained(tmp_path)
    edit_config(tmp_path, attention_bias=False, sliding_window=0)  # Llama reads no window.
    assert "8 parts, from model.layers.0.self_attn.k_proj.bias" in Checkpoint(tmp_path).unused_note
    edit_config(tmp_path, num_hidden_layers=40)
    with pytest.raises(TensorliftError, match=r"lacks the tensor model\.layers\.39\..* has 40 layers"):
        Checkpoint(tmp_path)
