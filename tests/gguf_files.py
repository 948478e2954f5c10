"""Writes small GGUF files with the gguf package, as llama.cpp's converter would."""

from contextlib import closing

import gguf
import numpy as np
from gguf import GGMLQuantizationType, GGUFValueType

from tensorlift.frontend.gguf.blocks import BLOCK_TYPES, FLOAT_TYPES

VOCABULARY, WIDTH, HEADS, KV_HEADS, EXPERTS = 300, 256, 4, 2, 4
HEAD_DIM = WIDTH // HEADS
KEYS = {
    "block_count": 1,
    "context_length": 128,
    "embedding_length": WIDTH,
    "feed_forward_length": WIDTH,
    "attention.head_count": HEADS,
    "attention.head_count_kv": KV_HEADS,
    "attention.layer_norm_rms_epsilon": 1e-5,
    "rope.freq_base": 500.0,
    "rope.dimension_count": HEAD_DIM,
}
ATTENTION = {
    "token_embd.weight": (VOCABULARY, WIDTH),
    "output_norm.weight": (WIDTH,),
    "blk.0.attn_norm.weight": (WIDTH,),
    "blk.0.attn_q.weight": (WIDTH, WIDTH),
    "blk.0.attn_k.weight": (KV_HEADS * HEAD_DIM, WIDTH),
    "blk.0.attn_v.weight": (KV_HEADS * HEAD_DIM, WIDTH),
    "blk.0.attn_output.weight": (WIDTH, WIDTH),
    "blk.0.ffn_norm.weight": (WIDTH,),
}
LLAMA = ATTENTION | {f"blk.0.ffn_{name}.weight": (WIDTH, WIDTH) for name in ("gate", "up", "down")}


def stored(shape, kind, rng):
    """A tensor's bytes. The gguf package cannot quantise to most types, so their blocks are random bits."""
    if kind in FLOAT_TYPES:
        values = 0.05 * rng.standard_normal(shape) + (len(shape) == 1)
        return values.astype(FLOAT_TYPES[kind]).view(np.uint8)
    number = GGMLQuantizationType[kind]
    data = rng.integers(256, size=gguf.quant_shape_to_byte_shape(shape, number), dtype=np.uint8)
    blocks = data.reshape(-1).view(BLOCK_TYPES[kind].layout)
    if kind == "MXFP4":
        blocks["scale"] = rng.integers(119, 123, size=blocks["scale"].shape)
        return data
    halves = [name for name in blocks.dtype.names if blocks[name].dtype == np.float16]
    for name in halves:
        blocks[name] = rng.uniform(0.5, 1, size=blocks[name].shape) * rng.choice([-1, 1], size=blocks[name].shape)
    spread = gguf.dequantize(data, number).std()
    for name in halves:
        blocks[name] *= 0.05 / spread
    return data


def write_gguf(
    path, kind="F32", architecture="llama", shapes=LLAMA, keys=None, metadata=None, kinds=None, values=None, **options
):
    """`kinds` has the matrices of another type than `kind`, and `values` has float32 tensors. None drops a key."""
    rng = np.random.default_rng(0)
    own = {f"{architecture}.{key}": x for key, x in (KEYS | (keys or {})).items()}
    with closing(gguf.GGUFWriter(path, architecture, **options)) as writer:
        for key, value in (own | (metadata or {})).items():
            if value is not None:
                is_count = type(value) is int  # llama.cpp takes those only as unsigned.
                writer.add_key_value(key, value, GGUFValueType.UINT32 if is_count else GGUFValueType.get_type(value))
        for name, shape in shapes.items():
            own_kind = (kinds or {}).get(name, kind if len(shape) > 1 else "F32")
            writer.add_tensor(name, stored(shape, own_kind, rng), raw_dtype=GGMLQuantizationType[own_kind])
        for name, array in (values or {}).items():
            writer.add_tensor(name, np.asarray(array, np.float32))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    return path


def byte_level_metadata(pre="smollm", words=(), merges=("1 2", "a b"), controls=("<|im_start|>", "<|im_end|>", "<e>")):
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    plain = [*bytes_to_unicode().values(), *(merge.replace(" ", "") for merge in merges), *words]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre,
        "tokenizer.ggml.tokens": [*plain, *controls],
        "tokenizer.ggml.token_type": [1] * len(plain) + [3] * len(controls),
        "tokenizer.ggml.merges": list(merges),
        "tokenizer.ggml.bos_token_id": len(plain),
        "tokenizer.ggml.eos_token_id": len(plain) + len(controls) - 1,
        "tokenizer.chat_template": "{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}",
    }
