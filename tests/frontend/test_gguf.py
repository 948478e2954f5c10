import os
import pickle
import struct
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM, LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

import tensorlift
from tensorlift.checkpoint.coded import Coded
from tensorlift.errors import TensorliftError
from tensorlift.frontend.gguf import GgufCheckpoint, load_gguf_reference
from tensorlift.frontend.gguf.blocks import BLOCK_TYPES, FLOAT_TYPES
from tensorlift.frontend.gguf.config import read_config
from tensorlift.frontend.gguf.header import GgufTensor, read_header
from tensorlift.frontend.gguf.moves import find_move, read_floats, read_moved
from tensorlift.frontend.gguf.tokenizer import generation_fields, read_tokenizer
from tensorlift.reference.contract import FLOAT32_LIMIT, kl_divergences, relative_rms_error
from tests.gguf_files import (
    ATTENTION,
    EXPERTS,
    HEAD_DIM,
    HEADS,
    LLAMA,
    VOCABULARY,
    WIDTH,
    byte_level_metadata,
    stored,
    write_gguf,
)
from tests.support import eager_logits, random_ids

IDS = random_ids(40, VOCABULARY)
QUERY = "model.layers.0.self_attn.q_proj.weight"
MOE = dict(
    architecture="qwen3moe",
    keys={"expert_count": EXPERTS, "expert_used_count": 2, "expert_feed_forward_length": 512},
    shapes=ATTENTION
    | {f"blk.0.attn_{name}_norm.weight": (HEAD_DIM,) for name in "qk"}
    | {f"blk.0.ffn_{name}_exps.weight": (EXPERTS, 512, WIDTH) for name in ("gate", "up")}
    | {"blk.0.ffn_down_exps.weight": (EXPERTS, WIDTH, 512), "blk.0.ffn_gate_inp.weight": (EXPERTS, WIDTH)},
    kinds={"blk.0.ffn_gate_inp.weight": "F32"},
)
MOE["keys"]["attention.key_length"] = HEAD_DIM
SSM = dict(conv_kernel=4, state_size=32, group_count=2, time_step_rank=4, inner_size=128)
HYBRID = dict(
    architecture="qwen35",
    keys={f"ssm.{key}": x for key, x in SSM.items()}
    | {"attention.key_length": HEAD_DIM, "full_attention_interval": 2, "rope.dimension_sections": [11, 11, 10, 0]}
    | {"block_count": 2, "attention.recurrent_layers": [True, False]},
    shapes={
        name.replace("blk.0", f"blk.{layer}").replace("ffn_norm", "post_attention_norm"): shape
        for layer in (0, 1)
        for name, shape in LLAMA.items()
        if layer or "attn" not in name or "norm" in name
    }
    | {"blk.1.attn_q.weight": (2 * WIDTH, WIDTH)}
    | {f"blk.1.attn_{name}_norm.weight": (HEAD_DIM,) for name in "qk"}
    | {"blk.0.attn_qkv_gate.weight": (384, WIDTH), "blk.0.ssm_beta_alpha.weight": (8, WIDTH)}
    | {"blk.0.ssm_conv1d.weight": (256, 4), "blk.0.ssm_out.weight": (WIDTH, 128)}
    | {"blk.0.ssm_norm.weight": (32,), "blk.0.ssm_dt.bias": (4,)},
    kinds={"blk.0.ssm_conv1d.weight": "F32"},
    values={"blk.0.ssm_a": [-0.1, -0.2, -0.3, -0.4]},
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


def floats(parameter):
    return parameter.values() if isinstance(parameter, Coded) else parameter.float().numpy()


def lone_tensor(path, data, shape, kind):
    path.write_bytes(data.tobytes())
    return GgufTensor(path, "lone", shape, kind, 0)


@pytest.mark.parametrize("kind", [*BLOCK_TYPES, *FLOAT_TYPES])
def test_values_are_the_gguf_librarys(path, kind):
    data = stored((2, 5, 512), kind, np.random.default_rng(1))
    expected = gguf.dequantize(data, gguf.GGMLQuantizationType[kind])
    np.testing.assert_array_equal(read_floats(lone_tensor(path, data, (2, 5, 512), kind)), expected)


@settings(max_examples=40)
@given(st.sampled_from(["Q4_K", "Q5_0", "BF16"]), st.booleans(), st.booleans(), st.integers(0, 1000))
def test_probing_finds_any_move_of_rows_and_columns(tmp_path_factory, kind, moves_columns, transposes, seed):
    rng = np.random.default_rng(seed)
    rows, columns = rng.permutation(6), rng.permutation(256)
    source = lone_tensor(tmp_path_factory.getbasetemp() / "lone", stored((6, 256), kind, rng), (6, 256), kind)

    def convert(arrays):
        moved = arrays["lone"][rows][:, columns if moves_columns else slice(None)]
        return moved.T if transposes else moved

    moved = read_moved([source], find_move([source], convert))
    actual = moved.values() if isinstance(moved, Coded) else moved.astype(np.float32)
    np.testing.assert_array_equal(actual, convert({"lone": read_floats(source)}))


@pytest.mark.parametrize("change", [lambda x: x - 1, lambda x: np.log(-x), lambda x: x[[0, 0, 1, 2]], np.zeros_like])
def test_arithmetic_is_no_move(path, change):
    assert find_move([GgufTensor(path, "lone", (4, 32), "Q8_0", 0)], lambda x: change(x["lone"])) is None


@pytest.mark.parametrize("layout", [{}, MOE], ids=["llama", "experts"])
def test_weights_are_those_of_transformers_loader(path, layout):
    checkpoint = GgufCheckpoint(write_gguf(path, "Q4_K", **layout))
    expected = AutoModelForCausalLM.from_pretrained(path.parent, gguf_file=path.name, config=checkpoint.model.config)
    assert checkpoint.parameter(QUERY).format.name == "Q4_K"
    for name, parameter in expected.state_dict().items():
        np.testing.assert_array_equal(floats(checkpoint.parameter(name)), parameter.numpy())
        assert torch.equal(checkpoint.dequantised(name), parameter)


def test_hybrid_keeps_its_blocks_through_joined_tensors_and_moved_columns(path):
    checkpoint = GgufCheckpoint(write_gguf(path, "Q8_0", **HYBRID))
    for name, _ in checkpoint.model.named_parameters():
        parameter = checkpoint.parameter(name)
        np.testing.assert_array_equal(floats(parameter), checkpoint.dequantised(name).numpy())
        assert checkpoint.format_of(name) == getattr(parameter, "format", None)
    mixer = "model.layers.0.linear_attn"
    assert checkpoint.format_of(f"{mixer}.out_proj.weight").has_order
    # The value heads are stored tiled, and the model has them grouped.
    joined = read_floats(checkpoint.header.tensors["blk.0.ssm_beta_alpha.weight"])
    np.testing.assert_array_equal(floats(checkpoint.parameter(f"{mixer}.in_proj_a.weight")), joined[[4, 6, 5, 7]])


def test_a_prediction_head_is_left_out_with_a_note(path):
    plain = GgufCheckpoint(write_gguf(path.with_stem("plain"), **HYBRID))
    keys = {"block_count": 3, "nextn_predict_layers": 1, "attention.recurrent_layers": [True, False, False]}
    head = {name.replace("blk.1", "blk.2"): shape for name, shape in HYBRID["shapes"].items() if "blk.1" in name}
    head |= {f"blk.2.nextn.{name}.weight": (WIDTH,) for name in ("enorm", "hnorm", "shared_head_norm")}
    head["blk.2.nextn.eh_proj.weight"] = WIDTH, 2 * WIDTH
    layout = HYBRID | dict(keys=HYBRID["keys"] | keys, shapes=HYBRID["shapes"] | head)
    headed = GgufCheckpoint(write_gguf(path, **layout))
    assert plain.note is None and "prediction head, which makes no drafts" in headed.note
    assert headed.fields == plain.fields
    for name, _ in headed.model.named_parameters():
        assert torch.equal(headed.parameter(name), plain.parameter(name))


def test_heads_of_keys_and_values_need_not_be_stated(path):
    shapes = LLAMA | {f"blk.0.attn_{name}.weight": (WIDTH, WIDTH) for name in "kv"}
    stated, unstated = (
        GgufCheckpoint(write_gguf(path, shapes=shapes, keys={"attention.head_count_kv": x})).parameter(QUERY)
        for x in (HEADS, None)
    )
    assert torch.equal(unstated, stated)


def test_biases_are_read_in_the_order_of_their_rows(path):
    matrices = {name: shape for name, shape in LLAMA.items() if name.startswith("blk") and len(shape) > 1}
    biases = {name.replace("weight", "bias"): np.arange(rows) for name, (rows, _) in matrices.items()}
    checkpoint = GgufCheckpoint(write_gguf(path, values=biases))
    assert checkpoint.parameter(QUERY.replace("weight", "bias"))[:3].tolist() == [0, 2, 4]
    assert checkpoint.parameter("model.layers.0.mlp.down_proj.bias")[:3].tolist() == [0, 1, 2]


@pytest.mark.parametrize(("architecture", "layers"), [("gemma2", 46), ("gemma3", 62)])
def test_attentions_scale_is_known_by_depth_or_refused(path, architecture, layers):
    keys = {"attention.key_length": 32, "rope.dimension_count": None, "attention.sliding_window": 16}

    def config_at(depth):
        write_gguf(path, architecture=architecture, keys=keys | {"block_count": depth})
        return read_config(read_header(path))[1]

    assert config_at(layers).query_pre_attn_scalar == WIDTH // HEADS
    with pytest.raises(TensorliftError, match="how attention's scores are scaled"):
        config_at(layers + 1)


def test_split_file_is_one_model(path, tmp_path):
    whole = GgufCheckpoint(write_gguf(path, "Q8_0", shapes=LLAMA | {"output.weight": (VOCABULARY, WIDTH)}))
    write_gguf(path, "Q8_0", shapes=LLAMA | {"output.weight": (VOCABULARY, WIDTH)}, split_max_tensors=5)
    split = GgufCheckpoint(tmp_path / "model-00001-of-00003.gguf")
    assert split.fields == whole.fields and not split.fields["tie_word_embeddings"]
    np.testing.assert_array_equal(*(floats(x.parameter("lm_head.weight")) for x in (split, whole)))
    (tmp_path / "model-00001-of-00003.gguf").replace(path)
    with pytest.raises(TensorliftError, match="must keep their names"):
        GgufCheckpoint(path)


@pytest.mark.parametrize(
    ("keys", "rope"),
    [
        ({"rope.scaling.factor": 4.0}, dict(rope_type="linear", factor=4.0)),
        ({"rope.scaling.type": "none", "rope.scaling.factor": 4.0}, dict(rope_type="default")),
        (
            {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 32},
            dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=32),
        ),
    ],
)
def test_rope_scaling_is_kept(path, keys, rope):
    config = LlamaConfig(head_dim=HEAD_DIM, max_position_embeddings=128, rope_parameters=rope | {"rope_theta": 500.0})
    actual, expected = GgufCheckpoint(write_gguf(path, keys=keys)).model.model.rotary_emb, LlamaRotaryEmbedding(config)
    assert torch.equal(actual.inv_freq, expected.inv_freq) and actual.attention_scaling == expected.attention_scaling


def test_rope_divisors_are_kept(path):
    divisors = torch.linspace(1, 8, HEAD_DIM // 2)
    plain = GgufCheckpoint(write_gguf(path)).model.model.rotary_emb.inv_freq
    scaled = GgufCheckpoint(write_gguf(path, values={"rope_freqs.weight": divisors})).model.model.rotary_emb.inv_freq
    assert torch.equal(scaled, plain / divisors)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(keys={"attention.sliding_window": 16}), "llama.attention.sliding_window to 16"),
        (dict(keys={"final_logit_softcapping": 30.0}), "llama.final_logit_softcapping to 30"),
        (dict(keys={"embedding_scale": 12.0}), "llama.embedding_scale to 12"),
        (dict(keys={"expert_count": 8}), "llama.expert_count to 8"),
        (dict(keys={"attention.causal": False}), "llama.attention.causal to False"),
        (dict(keys={"rope.scaling.type": "other"}), "llama.rope.scaling.type to 'other'"),
        (dict(keys={"rope.scaling.type": "yarn", "rope.scaling.yarn_log_multiplier": 0.1}), "yarn_log_multiplier"),
        (dict(keys={"attention.key_length": HEAD_DIM, "rope.dimension_count": 16}), "rope.dimension_count to 16"),
        (dict(keys={"attention.layer_norm_rms_epsilon": None}), "lacks.*layer_norm_rms_epsilon"),
        (dict(keys={"block_count": 1 << 30}), "block_count to 1073741824, but it must be from 1"),
        (dict(keys={"block_count": 2}), "no tensor for model.layers.1"),
        (dict(keys={"embedding_length": 1 << 30}), "hidden_size to 1073741824"),
        (dict(keys={"rope.freq_base": float("nan")}), "rope_theta to nan"),
        (dict(keys={"feed_forward_length": 512}), r"ffn_gate.weight has the shape \[256, 256\]"),
        (dict(shapes=LLAMA | {"blk.0.attn_norm.bias": (WIDTH,)}), "attn_norm.bias, which .* would drop"),
        (dict(shapes=LLAMA | {"blk.0.attn_q.bias": (WIDTH,)}), "no tensor for .*k_proj.bias"),
        (dict(values={"rope_freqs.weight": np.ones(3)}), "one entry for each RoPE frequency"),
        (dict(values={"rope_freqs.weight": np.zeros(HEAD_DIM // 2)}), "positive and finite"),
        (dict(metadata={"prism.hadamard.version": 1}), "rotated weights"),
        (dict(architecture="novel"), "architecture 'novel'"),
        (dict(metadata={"general.type": "adapter"}), "'adapter', and is not a model"),
        (dict(endianess=gguf.GGUFEndian.BIG), "big-endian"),
        (MOE | dict(kinds={"blk.0.ffn_up_exps.weight": "Q8_0"}), "must have one type"),
    ],
)
def test_what_would_be_misread_is_refused(path, change, message):
    with pytest.raises(TensorliftError, match=message):
        GgufCheckpoint(write_gguf(path, **change))


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    path = tmp_path_factory.mktemp("gguf") / "sound.gguf"
    return write_gguf(path, "Q4_0", metadata=byte_level_metadata())


def patched(sound, path, after, skip, code, value):
    """A copy with a number replaced, `skip` bytes after the first occurrence of some text."""
    data = bytearray(sound.read_bytes())
    struct.pack_into(f"<{code}", data, data.index(after) + len(after) + skip, value)
    path.write_bytes(data)
    return path


@pytest.mark.parametrize(
    ("patch", "message"),
    [
        ((b"", 0, "I", 0), "not a GGUF file"),
        ((b"GGUF", 0, "I", 1), "version 1"),
        ((b"GGUF", 4, "Q", 1 << 60), "claims .* tensors"),
        ((b"GGUF", 12, "Q", 1 << 60), "claims .* keys"),
        ((b"GGUF", 20, "Q", 1 << 60), "header goes on"),
        ((b"ggml.tokens", 8, "Q", 1 << 40), "items in tokenizer.ggml.tokens"),
        ((b"ggml.tokens", 0, "I", 99), "values of the type 99"),
        ((b"token_embd.weight", 0, "I", 1 << 30), "axes"),
        ((b"token_embd.weight", 4, "Q", 250), "which Q4_0 cannot have"),
        ((b"token_embd.weight", 12, "Q", 1 << 62), "token_embd.weight ends at"),
        ((b"token_embd.weight", 20, "I", gguf.GGMLQuantizationType.IQ2_XS), "token_embd.weight in the type IQ2_XS"),
        ((b"token_embd.weight", 20, "I", 999), "type number 999"),
        ((b"token_embd.weight", 24, "Q", 64), "overlaps"),
    ],
)
def test_sizes_and_counts_out_of_range(sound, path, patch, message):
    with pytest.raises(TensorliftError, match=message):
        read_header(patched(sound, path, *patch))


@given(st.floats(0, 1, exclude_max=True), st.booleans())
def test_truncation_anywhere_is_named(sound, share, is_in_header):
    data, cut = sound.read_bytes(), sound.with_name("cut.gguf")
    cut.write_bytes(data[: int(share * (4000 if is_in_header else len(data)))])
    with pytest.raises(TensorliftError, match="truncated"):
        read_header(cut)


@settings(max_examples=80)
@given(st.integers(0, 1 << 20), st.integers(0, 255))
def test_a_changed_header_gives_a_model_or_a_message(sound, place, byte):
    data, changed = bytearray(sound.read_bytes()), sound.with_name("changed.gguf")
    vocabulary, rest = data.index(b"ggml.tokens") + 60, data.index(b"ggml.merges")
    places = [*range(vocabulary), *range(rest, read_header(sound).tensors["token_embd.weight"].offset)]
    data[places[place % len(places)]] = byte
    changed.write_bytes(data)
    with suppress(TensorliftError):
        checkpoint = GgufCheckpoint(changed)
        assert checkpoint.parameter(QUERY).shape == checkpoint.model.get_parameter(QUERY).shape
        read_tokenizer(checkpoint.header)


@pytest.mark.parametrize(("kind", "at", "bad"), [("Q4_0", 0, b"\0\x7e"), ("Q4_K", 2, b"\0\x7c"), ("MXFP4", 0, b"\xff")])
def test_nan_scale_is_named(path, kind, at, bad):
    with write_gguf(path, kind).open("r+b") as file:
        file.seek(read_header(path).tensors["blk.0.attn_q.weight"].offset + at)
        file.write(bad)
    with pytest.raises(TensorliftError, match=r"blk\.0\.attn_q\.weight has a NaN or infinite scale"):
        GgufCheckpoint(path).parameter(QUERY)


def tokenizer_of(path, metadata):
    return read_tokenizer(read_header(write_gguf(path, shapes={}, metadata=metadata)))


@pytest.mark.parametrize(
    ("pre", "text", "pieces"),
    [
        ("gpt-2", "12abc", ["12", "ab", "c"]),
        ("smollm", "12abc", ["1", "2", "ab", "c"]),
        ("llama-bpe", "12abc", ["<s>", "12", "abc"]),
        ("qwen2", "e\u0301", ["Ã", "©"]),
        ("gpt-2", "a<｜User｜>b", ["a", "<｜User｜>", "b"]),
        ("gpt-2", "<|endoftext|>", list("<|endoftext|>")),
    ],
)
def test_byte_level_tokenizers_split_as_the_originals_do(path, pre, text, pieces):
    metadata = byte_level_metadata(pre, words=["abc"], controls=["<s>", "<｜User｜>", "<e>"])
    ids = tokenizer_of(path, metadata).encode(text)
    assert [metadata["tokenizer.ggml.tokens"][x] for x in ids] == pieces


@pytest.mark.parametrize(
    ("stated", "ids"),
    [
        ({}, [1, 5, 2, 4]),
        ({"add_space_prefix": False}, [1, 4, 2, 4]),
        ({"metaspace.prepend_scheme": "always"}, [1, 5, 2, 5]),
    ],
)
def test_sentencepiece_adds_a_space_where_the_file_says(path, stated, ids):
    fields = dict(model="llama", tokens=["<unk>", "<s>", "</s>", "▁", "a", "▁a"], token_type=[2, 3, 3, 1, 1, 1])
    fields |= dict(scores=[0.0] * 6, bos_token_id=1) | stated
    tokenizer = tokenizer_of(path, {f"tokenizer.ggml.{key}": x for key, x in fields.items()})
    assert tokenizer.encode("a</s>a") == ids and tokenizer.decode(ids[1:2]) == "a"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tokenizer.ggml.pre": "deepseek-llm"}, "pre-tokenizer 'deepseek-llm'"),
        ({"tokenizer.ggml.pre": None}, "pre-tokenizer 'default'"),
        ({"tokenizer.ggml.normalizer.lowercase": True}, "normalizer.lowercase"),
        ({"tokenizer.ggml.model": "rwkv"}, "rwkv"),
        ({"tokenizer.ggml.eos_token_id": 9999}, "eos_token_id to 9999"),
        ({"tokenizer.ggml.token_type": [1]}, "entries in tokenizer.ggml.token_type"),
    ],
)
def test_unsure_tokenizers_are_refused(path, change, message):
    with pytest.raises(TensorliftError, match=message):
        tokenizer_of(path, byte_level_metadata() | change)


def test_templates_stop_tokens_and_sampling_come_from_the_file(path):
    extra = {
        "tokenizer.chat_template.tool_use": "tools",
        "tokenizer.ggml.eot_token_id": 7,
        "general.sampling.temp": 0.6,
    }
    assert tokenizer_of(path, byte_level_metadata() | extra).chat_template["tool_use"] == "tools"
    assert generation_fields(read_header(path)) == dict(
        eos_token_id=[260, 7, 259], suppress_tokens=None, temperature=0.6
    )


@pytest.mark.parametrize(
    ("others", "stop_ids"), [(["<a>", "<eos>"], {258, 260}), (["<|call|>", "<|return|>"], {259, 260})]
)
def test_a_reply_goes_on_after_harmonys_reasoning(path, others, stop_ids):
    write_gguf(path, shapes={}, metadata=byte_level_metadata(controls=["<|end|>", *others]))
    assert set(generation_fields(read_header(path))["eos_token_id"]) == stop_ids


@pytest.mark.parametrize("layout", ["llama", "experts", "hybrid"])
def test_mixed_types_run_at_their_own_size(path, layout):
    options = {"llama": dict(shapes=LLAMA), "experts": MOE, "hybrid": HYBRID}[layout]
    # Each matrix of the Llama has another type.
    matrices = [name for name, shape in LLAMA.items() if len(shape) > 1 and layout == "llama"]
    kinds = dict(zip(matrices, ["Q6_K", "Q4_K", "Q5_0", "Q8_0", "IQ4_XS", "Q2_K", "Q3_K", "MXFP4"], strict=False))
    write_gguf(path, "Q4_0" if layout == "hybrid" else "Q4_K", **{"kinds": kinds} | options)
    model = tensorlift.load(path, threads=1)
    logits = model.sequence().commit(IDS, all_logits=True)
    assert np.median(kl_divergences(logits, eager_logits(load_gguf_reference(path, torch.float32), IDS))) < 1e-3
    packed = max(Path(os.environ["TENSORLIFT_CACHE"]).glob("*/matrices.bin"), key=os.path.getmtime)
    assert packed.stat().st_size < 1.15 * path.stat().st_size


def test_float_file_runs_pickles_and_starts_without_the_frontend(path):
    model = tensorlift.load(write_gguf(path, metadata=byte_level_metadata()), threads=1)
    logits = model.sequence().commit(IDS, all_logits=True)
    assert relative_rms_error(logits, eager_logits(load_gguf_reference(path, torch.float32), IDS)) <= FLOAT32_LIMIT
    assert model.tokenizer.render([{"role": "user", "content": "Hi"}]) == "<|im_start|>Hi<|im_end|>"
    assert set(model.stop_ids) == {259, 260}
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).sequence().commit(IDS, all_logits=True), logits)
    # A copy under another name is the same model.
    copy = path.with_name("copy.gguf")
    copy.write_bytes(path.read_bytes())
    script = f"import sys, tensorlift; tensorlift.load({str(copy)!r}, threads=1); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "transformers", "gguf"} & set(modules)
