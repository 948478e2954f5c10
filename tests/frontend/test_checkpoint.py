import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tensorlift.errors import TensorliftError
from tensorlift.frontend.checkpoint import Checkpoint, load_reference
from tensorlift.frontend.checkpoint.config import context_length

TEXT = {
    "vocab_size": 64,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 8,
    "max_position_embeddings": 48,
}
# More than ten experts, so that stacking them in alphabetical order would fail.
EXPERTS = {"num_local_experts": 12, "num_experts_per_tok": 2}
QWEN_EXPERTS = {"num_experts": 12, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
}
VISION = {"hidden_size": 16, "intermediate_size": 16, "patch_size": 4}
TOWER = VISION | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 8}
CONFIGS = {
    "llama": TEXT | {"tie_word_embeddings": True},
    "gpt2": {"vocab_size": 64, "n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 48},
    "mixtral": TEXT | EXPERTS,
    "qwen3_moe": TEXT | QWEN_EXPERTS,
    "granitemoe": TEXT | EXPERTS,
    "gpt_oss": TEXT | EXPERTS,
    "qwen3_next": TEXT | HYBRID | QWEN_EXPERTS | {"shared_expert_intermediate_size": 8},
    "glm4_moe": TEXT | {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8},
    "qwen3_5": {
        "text_config": TEXT | HYBRID,
        "vision_config": VISION | {"depth": 1, "num_heads": 2, "out_hidden_size": 16},
    },
    "gemma3": {"text_config": TEXT, "vision_config": TOWER, "mm_tokens_per_image": 4},
    "mistral3": {"text_config": TEXT | {"model_type": "mistral"}, "vision_config": TOWER},
}
CONFIGS["qwen3_5_moe"] = CONFIGS["qwen3_5"] | {
    "text_config": TEXT | HYBRID | QWEN_EXPERTS | {"shared_expert_intermediate_size": 8}
}
CONFIGS["mllama"] = {
    "text_config": TEXT | {"cross_attention_layers": [1], "pad_token_id": 0},
    "vision_config": TOWER | {"num_global_layers": 1, "attention_heads": 2, "vision_output_dim": 32},
}
EMBEDDING = "model.embed_tokens.weight"
PROJECTION = "model.layers.1.mlp.up_proj.weight"
ROUTER_BIAS = "model.layers.1.mlp.gate.e_score_correction_bias"


def save(folder, model_type, shard_size="1GB", dtype=torch.bfloat16):
    torch.manual_seed(0)
    fields = CONFIGS[model_type]
    auto = AutoModelForImageTextToText if "vision_config" in fields else AutoModelForCausalLM
    model = auto.from_config(AutoConfig.for_model(model_type, **json.loads(json.dumps(fields))))
    for tensor in model.state_dict().values():
        tensor.normal_(std=0.2)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    return folder


def edit_tensors(folder, edit):
    tensors = {key: tensor.clone() for key, tensor in load_file(folder / "model.safetensors").items()}
    edit(tensors)
    save_file(tensors, folder / "model.safetensors")


def edit_config(folder, **fields):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def shared_names(model):
    groups = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        groups.setdefault(parameter, set()).add(name)
    return {frozenset(names) for names in groups.values()}


def assert_matches_transformers(folder):
    checkpoint, reference = Checkpoint(folder), load_reference(folder, torch.float32)
    assert shared_names(checkpoint.model) == shared_names(reference)
    torch.testing.assert_close(dict(checkpoint.model.named_buffers()), dict(reference.named_buffers()), rtol=0, atol=0)
    with torch.no_grad():
        for name, parameter in checkpoint.model.named_parameters(remove_duplicate=False):
            assert parameter.dtype == torch.float32
            parameter.copy_(checkpoint.read(name))
            assert torch.equal(parameter, reference.get_parameter(name)), name
        ids = torch.arange(3, 12)[None]
        torch.testing.assert_close(
            checkpoint.model(ids, use_cache=False).logits, reference(ids, use_cache=False).logits
        )
    return checkpoint


@pytest.fixture(scope="module")
def saved_llama(tmp_path_factory):
    return save(tmp_path_factory.mktemp("llama"), "llama")


@pytest.fixture
def llama(saved_llama, tmp_path):
    return shutil.copytree(saved_llama, tmp_path / "model")


@pytest.mark.parametrize("model_type", CONFIGS)
def test_sharded_checkpoint_matches_transformers(tmp_path, model_type):
    checkpoint = assert_matches_transformers(save(tmp_path, model_type, shard_size="6KB"))
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert context_length(checkpoint.model.config) == 48
    assert not checkpoint.model.training
    assert {checkpoint.read(name).dtype for name, _ in checkpoint.model.named_parameters()} == {torch.bfloat16}


def test_fused_tensor_is_split(llama, monkeypatch):
    from transformers import conversion_mapping, core_model_loading

    split = core_model_loading.WeightConverter(
        "mlp.both.weight", ["mlp.gate_proj.weight", "mlp.up_proj.weight"], [core_model_loading.Chunk(dim=0)]
    )
    monkeypatch.setattr(conversion_mapping, "get_checkpoint_conversion_mapping", {"llama": [split], "legacy": []}.get)
    up = load_file(llama / "model.safetensors")[PROJECTION].clone()

    def fuse(tensors):
        gate = tensors.pop(PROJECTION.replace("up_", "gate_"))
        tensors[PROJECTION.replace("up_proj", "both")] = torch.cat([gate, tensors.pop(PROJECTION)])

    edit_tensors(llama, fuse)
    assert torch.equal(assert_matches_transformers(llama).read(PROJECTION), up)


def test_unprefixed_keys_mixed_types_and_unused_tensors(llama):
    def edit(tensors):
        tensors[PROJECTION] = tensors[PROJECTION].half()
        tensors["model.position_ids"] = torch.arange(4)
        for key in list(tensors):
            tensors[key.removeprefix("model.")] = tensors.pop(key)

    edit_tensors(llama, edit)
    checkpoint = assert_matches_transformers(llama)
    assert (checkpoint.read(PROJECTION).dtype, checkpoint.read(EMBEDDING).dtype) == (torch.float16, torch.bfloat16)


@pytest.mark.parametrize(
    ("head", "tied"),
    [
        pytest.param(lambda tensors: tensors[EMBEDDING].clone(), True, id="equal copy"),
        pytest.param(lambda tensors: tensors[EMBEDDING].float(), True, id="equal copy of another type"),
        pytest.param(lambda tensors: tensors[EMBEDDING] + 1, False, id="different values"),
        pytest.param(lambda tensors: tensors.pop(EMBEDDING), True, id="head only"),
    ],
)
def test_tying_follows_the_stored_values(llama, head, tied):
    edit_tensors(llama, lambda tensors: tensors.update({"lm_head.weight": head(tensors)}))
    model = assert_matches_transformers(llama).model
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied


def test_vision_tower_may_be_missing(tmp_path):
    save(tmp_path, "gemma3")
    edit_tensors(tmp_path, lambda tensors: [tensors.pop(key) for key in list(tensors) if "vision" in key])
    assert Checkpoint(tmp_path).read("lm_head.weight").shape == (64, 16)


def test_model_exports(llama):
    model = Checkpoint(llama).model
    assert model.config._attn_implementation == "eager"
    torch.export.export(model, (torch.zeros(1, 5, dtype=torch.long),), {"use_cache": False})


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_weights_stay_out_of_memory(llama):
    def resident_megabytes():
        return int(Path("/proc/self/status").read_text().split("VmRSS:")[1].split()[0]) / 1024

    edit_config(llama, vocab_size=1 << 21)
    edit_tensors(llama, lambda tensors: tensors.update({EMBEDDING: torch.ones(1 << 21, 16, dtype=torch.bfloat16)}))
    before = resident_megabytes()
    checkpoint = Checkpoint(llama)
    assert checkpoint.read(EMBEDDING).max() == 1
    assert resident_megabytes() - before < 32  # The embedding is 64 MB stored, and 128 MB in the model.


def test_loading_is_silent_and_leaves_global_state_alone(llama, capfd):
    edit_tensors(llama, lambda tensors: tensors.update(unused=torch.ones(1)))
    verbosity, random_state = transformers.logging.get_verbosity(), torch.get_rng_state()
    capfd.readouterr()
    Checkpoint(llama)
    assert torch.equal(torch.get_rng_state(), random_state)
    load_reference(llama, torch.bfloat16)
    assert capfd.readouterr() == ("", "")
    assert transformers.logging.get_verbosity() == verbosity


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda tensors: tensors.pop(PROJECTION), f"lacks the tensor {PROJECTION}"),
        (lambda tensors: tensors.update({PROJECTION: torch.ones(3, 16)}), rf"{PROJECTION} has the shape \[3, 16\]"),
        (lambda tensors: tensors.update({PROJECTION: tensors[PROJECTION].char()}), "quantised to integers"),
        (lambda tensors: tensors.update({PROJECTION: tensors[PROJECTION].to(torch.float8_e4m3fn)}), "quantised to fp8"),
        (lambda tensors: tensors.update({PROJECTION + "_packed": tensors.pop(PROJECTION).int()}), "quantised"),
    ],
)
def test_bad_tensor_is_named(llama, edit, message):
    edit_tensors(llama, edit)
    with pytest.raises(TensorliftError, match=message):
        Checkpoint(llama).read(PROJECTION)


@pytest.mark.parametrize(("stored", "merged"), [("w1", "gate_up_proj"), ("w2", "down_proj")])
def test_missing_expert_is_named(tmp_path, stored, merged):
    key = f"model.layers.0.block_sparse_moe.experts.3.{stored}.weight"
    edit_tensors(save(tmp_path, "mixtral"), lambda tensors: tensors.pop(key))
    with pytest.raises(TensorliftError, match=f"lacks the tensor {key}"):
        Checkpoint(tmp_path).read(f"model.layers.0.mlp.experts.{merged}")


def test_missing_persistent_buffer_is_named(tmp_path):
    edit_tensors(save(tmp_path, "glm4_moe"), lambda tensors: tensors.pop(ROUTER_BIAS))
    with pytest.raises(TensorliftError, match=f"lacks the tensor {ROUTER_BIAS}"):
        Checkpoint(tmp_path)


both_loaders = pytest.mark.parametrize("load", [Checkpoint, lambda folder: load_reference(folder, torch.float32)])


@both_loaders
@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_truncated_or_missing_file_is_named(llama, load, name):
    (llama / name).write_bytes((llama / name).read_bytes()[:-10])
    with pytest.raises(TensorliftError, match=f"{name} is truncated"):
        load(llama)
    (llama / name).rename(llama / "pytorch_model.bin")
    with pytest.raises(TensorliftError, match=f"{name} is missing"):
        load(llama)


@both_loaders
@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"quantization_config": {"quant_method": "aqlm"}}, "quantised with aqlm"),
        ({"quantization_config": {"load_in_8bit": True}}, "quantised with bitsandbytes"),
        ({"text_config": {"quantization_config": {"quant_method": "hqq"}}}, "quantised with hqq"),
        ({"model_type": "homemade", "auto_map": {"AutoConfig": "code.Config"}}, "needs remote code"),
        ({"model_type": "homemade"}, "'homemade', which transformers .* does not know"),
        ({"model_type": None}, "has no model_type"),
        ({"model_type": "bert"}, "not a causal language model"),
        ({"model_type": "vit"}, "not a causal language model"),
        ({"model_type": "whisper"}, "not a causal language model"),
        ({"hidden_size": "wide"}, "not a valid config.*hidden_size"),
        ({"transformers_weights": "adapter_model.bin"}, "keeps its weights in adapter_model.bin"),
    ],
)
def test_unsupported_config_gives_one_line(llama, load, fields, message):
    edit_config(llama, **fields)
    with pytest.raises(TensorliftError, match=message) as raised:
        load(llama)
    assert "\n" not in str(raised.value)


@both_loaders
def test_built_in_code_is_used_over_the_checkpoints(llama, load):
    (llama / "code.py").write_text("raise SystemExit('checkpoint code ran')")
    edit_config(llama, auto_map={"AutoConfig": "code.Config", "AutoModelForCausalLM": "code.Model"})
    load(llama)
