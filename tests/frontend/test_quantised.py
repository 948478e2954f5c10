import json
import shutil

import numpy as np
import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, Mxfp4Config
from transformers.core_model_loading import Chunk, Interleave, PermuteForRope, Transpose, WeightConverter

from tensorlift.checkpoint.coded import Coded
from tensorlift.errors import TensorliftError
from tensorlift.frontend.checkpoint import Checkpoint, load_reference
from tensorlift.frontend.checkpoint.conversion import Assembly
from tensorlift.frontend.checkpoint.quantised.rows import Assembler
from tensorlift.frontend.checkpoint.vetting import vet_config
from tests.frontend.quantised_files import (
    FUSED_EXPERTS,
    GPT_OSS,
    METHODS,
    PROJECTIONS,
    Method,
    modelopt,
    quantise,
    save_plain,
)
from tests.frontend.test_checkpoint import edit_config, edit_tensors

UP = "model.layers.1.mlp.up_proj"
NAN_SCALE = "is not valid: `scales` holds NaN or infinity"
EXPERTS = {"num_local_experts": 11, "num_experts_per_tok": 2}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_plain(tmp_path_factory.mktemp("llama"), attention_bias=True, tie_word_embeddings=True)


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    return save_plain(tmp_path_factory.mktemp("mixtral"), "mixtral", **EXPERTS, num_hidden_layers=1)


def assert_same_weights(folder, twin, ulps=0, **options):
    """Gives the names of the parameters that stay quantised."""
    checkpoint, coded = Checkpoint(folder), []
    expected = AutoModelForCausalLM.from_pretrained(twin, dtype=torch.float32, **options).state_dict()
    assert checkpoint.note is None
    for name, _ in checkpoint.model.named_parameters(remove_duplicate=False):
        stored = checkpoint.parameter(name)
        assert checkpoint.format_of(name) == getattr(stored, "format", None)
        if isinstance(stored, Coded):
            coded.append(name)
            stored = stored.values()
        np.testing.assert_allclose(stored, expected[name], rtol=ulps * 2**-23, atol=0, err_msg=name)
    torch.testing.assert_close(load_reference(folder, torch.float32).state_dict(), expected, rtol=ulps * 2**-23, atol=0)
    return coded


@pytest.mark.parametrize("method", METHODS)
def test_weights_are_the_librarys(llama, tmp_path, method):
    # It divides by the tensor's scale, and we multiply by the reciprocal.
    ulps = 2 if method == "compressed nvfp4" else 0
    assert len(assert_same_weights(*quantise(llama, tmp_path / "model", METHODS[method]), ulps)) == 14


@pytest.mark.parametrize("method", ["modelopt nvfp4", "fp8 block", "awq"])
def test_experts_are_stacked_and_fused(mixtral, tmp_path, method):
    coded = assert_same_weights(*quantise(mixtral, tmp_path / "model", METHODS[method]))
    assert "model.layers.0.mlp.experts.gate_up_proj" in coded


def test_gpt_oss_is_what_transformers_dequantises(tmp_path):
    plain = save_plain(tmp_path / "plain", "gpt_oss", **EXPERTS)
    folder, twin = quantise(plain, tmp_path / "model", GPT_OSS, FUSED_EXPERTS)
    assert len(assert_same_weights(folder, twin)) == 4
    assert len(assert_same_weights(folder, folder, quantization_config=Mxfp4Config(dequantize=True))) == 4


def test_gpt2s_layers_are_transposed(tmp_path):
    def pack(weight):
        tensors, values = METHODS["gptq int4"].pack(weight.T)
        return tensors, values.T

    plain = save_plain(tmp_path / "plain", "gpt2")
    method = METHODS["gptq int4"]._replace(pack=pack)
    assert len(assert_same_weights(*quantise(plain, tmp_path / "model", method, r".*\.c_\w+\.weight"))) == 8


def test_each_module_may_have_its_own_scheme(llama, tmp_path):
    methods = [METHODS[f"compressed {name}"] for name in ("int4", "int8 packed", "fp8 channel", "int8 tensor")]
    groups = {
        str(i): x.config["config_groups"]["group_0"] | {"format": x.config["format"]} for i, x in enumerate(methods)
    }
    turns = iter(methods * 4)
    config = {"quant_method": "compressed-tensors", "format": "mixed-precision", "config_groups": groups}
    mixed = Method(config, lambda weight: next(turns).pack(weight))
    coded = assert_same_weights(
        *quantise(llama, tmp_path / "model", mixed, r".*(embed_tokens|[qkv]_proj|up_proj)\.weight")
    )
    assert "lm_head.weight" in coded and len(coded) == 10


def test_compressed_tensors_older_key_is_read(llama, tmp_path):
    folder, twin = quantise(llama, tmp_path / "model", method := METHODS["compressed int8 channel"])
    edit_config(folder, quantization_config=None, compression_config=method.config)
    assert len(assert_same_weights(folder, twin)) == 14


def test_modelopts_own_config_file_is_read(llama, tmp_path):
    folder, twin = quantise(llama, tmp_path / "model", METHODS["modelopt fp8"])
    edit_config(folder, quantization_config=None)
    with pytest.raises(TensorliftError, match=r"quantised to fp8 .* does not describe"):
        Checkpoint(folder)
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "FP8"}}))
    assert len(assert_same_weights(folder, twin)) == 14


@pytest.mark.parametrize(
    ("operations", "targets", "fault"),
    [
        ([Chunk(dim=0), PermuteForRope(permute_layer_names=["a"])], ["a", "b"], None),
        ([Interleave(dim=0), Chunk(dim=0)], ["a", "b"], None),
        ([Transpose()], ["a"], None),
        ([Interleave(dim=1)], ["a"], "moves their columns"),
        ([Chunk(dim=1)], ["a", "b"], "moves their columns"),
    ],
)
def test_rows_follow_a_conversion(tmp_path, operations, targets, fault):
    # More rows and columns than one byte can number.
    plain = save_plain(tmp_path / "plain", hidden_size=288, intermediate_size=288)
    checkpoint = Checkpoint(quantise(plain, tmp_path / "model", METHODS["gptq int4 act-order"], f"{UP}.weight")[0])
    assembly = Assembly("a", WeightConverter("up", targets, operations), [(checkpoint.tensors[f"{UP}.weight"], "up")])
    assembler = Assembler(checkpoint.model)
    for name, expected in assembly.run(checkpoint.model).items():
        if fault:
            with pytest.raises(ValueError, match=fault):
                assembler.coded(name, assembly)
        else:
            np.testing.assert_array_equal(assembler.coded(name, assembly).values(), expected)


def read_all(folder):
    checkpoint = Checkpoint(folder)
    for name, _ in checkpoint.model.named_parameters():
        checkpoint.parameter(name)


def assert_refused(run, folder, message):
    with pytest.raises(TensorliftError, match=message) as raised:
        run(folder)
    assert "\n" not in str(raised.value)


def with_first(value):
    def change(tensor):
        changed = tensor.float().clone()
        changed.view(-1)[0] = value
        return changed.to(tensor.dtype)

    return change


@pytest.mark.parametrize(
    ("method", "part", "change", "message"),
    [
        (
            "compressed int4",
            "weight_scale",
            lambda x: x[:, :1],
            r"has the shape \[96, 1\], but int4 in groups of 32 needs \[96, 2\]",
        ),
        (
            "fp8 block",
            "weight_scale_inv",
            lambda x: x.T,
            r"has the shape \[2, 6\], but fp8 in blocks of 16 by 32 needs \[6, 2\]",
        ),
        ("fbgemm", "weight_scale", lambda x: x.T, r"has the shape \[1, 96\]"),
        ("awq", "scales", lambda x: x.int(), "is I32, but int4 in groups of 32 needs F32 or F16 or BF16"),
        ("modelopt nvfp4", "weight_scale", lambda x: x.float(), "is F32, but nvfp4 in groups of 16 needs F8_E4M3"),
        ("compressed int4", "weight_packed", lambda x: x[:, 1:], r"has the shape \[96, 7\]"),
        ("compressed int4", "weight_scale", with_first(torch.nan), NAN_SCALE),
        ("gptq int4", "scales", with_first(torch.inf), NAN_SCALE),
        ("compressed nvfp4", "weight_scale", with_first(torch.nan), NAN_SCALE),
        ("compressed mxfp4", "weight_scale", with_first(255), NAN_SCALE),
        ("compressed nvfp4", "weight_global_scale", with_first(0), "is 0.0, which makes a NaN or infinite scale"),
        ("fp8 block", "weight", with_first(torch.nan), "is not valid: a weight is NaN"),
        ("fp8 block", "weight", with_first(-torch.nan), "is not valid: a weight is NaN"),
        ("fp8 block", "weight", lambda x: x.float().to(torch.float8_e5m2), "is F8_E5M2"),
        ("compressed int4 in bytes", "weight", with_first(-9), "holds a value outside int4"),
        ("gptq int4", "g_idx", with_first(2), "names the group 2, but a row has 2 groups"),
        ("gptq int4", "g_idx", with_first(-1), "names the group -1"),
        ("gptq int4", "g_idx", with_first(1), "does not give each group 32 columns"),
    ],
)
def test_a_damaged_tensor_is_named(llama, tmp_path, method, part, change, message):
    folder, _ = quantise(llama, tmp_path / "model", METHODS[method], f"{UP}.weight")
    key = f"{UP}.{part}"
    edit_tensors(folder, lambda tensors: tensors.update({key: change(tensors[key]).contiguous()}))
    assert_refused(
        read_all, folder, rf"(model.safetensors: the tensor {key}|{UP}.weight in \S+model.safetensors) {message}"
    )


@pytest.mark.parametrize(
    "method", ["compressed int4 asymmetric", "compressed nvfp4", "fp8 block", "gptq int8 act-order"]
)
def test_a_lost_tensor_is_named(llama, tmp_path, method):
    folder, _ = quantise(llama, tmp_path / "model", METHODS[method], f"{UP}.weight")
    for key in [key for key in Checkpoint(folder).stored if key.startswith(UP)]:
        copy = shutil.copytree(folder, tmp_path / key)
        edit_tensors(copy, lambda tensors, key=key: tensors.pop(key))
        assert_refused(read_all, copy, f"lacks the tensor {key}\\.")


def test_awqs_scaled_activations_are_refused(llama, tmp_path):
    folder, _ = quantise(llama, tmp_path / "model", METHODS["awq"], f"{UP}.weight")
    edit_tensors(folder, lambda tensors: tensors.update({"model.layers.0.mlp.act_fn.scales": torch.ones(96)}))
    assert_refused(read_all, folder, "act_fn.scales rescales an activation")


def test_a_truncated_file_and_a_tensor_of_unknown_meaning_are_named(llama, tmp_path):
    folder, _ = quantise(llama, tmp_path / "model", METHODS["modelopt nvfp4"])
    edit_tensors(folder, lambda tensors: tensors.update({f"{UP}.pre_quant_scale": torch.ones(64)}))
    assert_refused(read_all, folder, "pre_quant_scale is no part of nvfp4")
    (file := folder / "model.safetensors").write_bytes(file.read_bytes()[:-100])
    assert_refused(read_all, folder, "model.safetensors is truncated")


@pytest.mark.parametrize(
    ("method", "keys", "message"),
    [
        ("gptq int4 act-order", PROJECTIONS, r"experts.0.w\d.weight and \S+ differ in their order of columns"),
        ("awq", r".*\.w1\.weight", r"experts.0.w1.weight is quantised and \S+0.w3.weight is not"),
    ],
)
def test_experts_that_make_no_one_matrix_are_refused(mixtral, tmp_path, method, keys, message):
    assert_refused(read_all, quantise(mixtral, tmp_path / "model", METHODS[method], keys)[0], message)


def test_a_lost_expert_is_named(mixtral, tmp_path):
    folder, _ = quantise(mixtral, tmp_path / "model", METHODS["awq"])
    edit_tensors(folder, lambda tensors: [tensors.pop(key) for key in list(tensors) if ".experts.3.w2." in key])
    assert_refused(read_all, folder, r"lacks the tensor \S+experts.3.w2.weight")


def compressed_with(**fields):
    return METHODS["compressed int4"].config | fields


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "quantised with bitsandbytes, which"),
        ({"quant_method": "gptq", "bits": 3}, r"gptq \(3 bits\)"),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {"+:.*mlp": {"bits": 2}}}, r"gptq \(2 bits\)"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, r"gptq \(the format marlin\)"),
        ({"quant_method": "gptq", "bits": 4, "group_size": 0}, "not a valid config: a scale cannot serve"),
        ({"quant_method": "gptq", "bits": 4, "rotation": "hadamard"}, r"gptq \(rotation = hadamard\)"),
        ({"quant_method": "awq", "version": "gemv"}, r"awq \(version = gemv\)"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, r"fp8 \(fmt = e5m2\)"),
        (modelopt("W4A8_AWQ"), r"modelopt \(W4A8_AWQ\)"),
        (compressed_with(format="marlin-24"), r"compressed-tensors \(int4 in the format marlin-24\)"),
        (compressed_with(sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
        (compressed_with(transform_config={"config_groups": {}}), "transform_config"),
        (compressed_with(moe_sparsity_config={"method": "novice", "num_experts": [3, 4]}), "moe_sparsity_config"),
        ({"quant_method": "gptq"}, "not a valid config: its gptq settings lack 'bits'"),
        ("gptq", "not a valid config"),
    ],
)
def test_another_variant_is_refused_from_the_config_alone(llama, tmp_path, config, message):
    shutil.copy(llama / "config.json", tmp_path)
    edit_config(tmp_path, quantization_config=config)
    assert_refused(vet_config, tmp_path, message)


def test_an_adapter_widens_only_what_it_changes(llama, tmp_path):
    folder, twin = quantise(llama, tmp_path / "model", METHODS["awq"])
    config = peft.LoraConfig(init_lora_weights=False, target_modules=["up_proj"])
    adapted = peft.get_peft_model(load_reference(twin, torch.float32), config)
    adapted.save_pretrained(tmp_path / "adapter")
    checkpoint = Checkpoint(folder, tmp_path / "adapter")
    expected = adapted.merge_and_unload().get_parameter(f"{UP}.weight")
    torch.testing.assert_close(checkpoint.parameter(f"{UP}.weight"), expected)
    torch.testing.assert_close(
        load_reference(folder, torch.float32, tmp_path / "adapter").get_parameter(f"{UP}.weight"), expected
    )
    assert isinstance(checkpoint.parameter("model.layers.1.mlp.gate_proj.weight"), Coded)
    assert "changes 2 of its int4 matrices" in checkpoint.note
