"""RoPE's base, width and scaling, most of which transformers' GGUF loader drops."""

from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from tensorlift.errors import TensorliftError
from tensorlift.frontend.gguf.header import Header
from tensorlift.frontend.gguf.keys import Keys
from tensorlift.frontend.gguf.moves import read_floats

# Each frequency is divided by its entry in these. Llama 3's scaling is stored as the first.
_DIVISORS, _LONG, _SHORT = "rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight"
ROPE_TENSORS = (_DIVISORS, _LONG, _SHORT)

_DEFAULT_BASE = 10_000.0  # llama.cpp's
_YARN_FIELDS = {
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_attn_factor": "attention_factor",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "rope.scaling.yarn_truncate": "truncate",
}


def set_rope(fields: dict[str, Any], kind: type[PreTrainedConfig], header: Header, keys: Keys) -> None:
    if not hasattr(kind, "rope_parameters"):
        return
    fields.pop("rope_theta", None)
    rope = fields.get("rope_parameters", {}) | _scaling(header, keys)
    rope["rope_theta"] = keys.take("rope.freq_base", _DEFAULT_BASE)
    if rotated := keys.take("rope.dimension_count"):
        width = fields.get("head_dim") or fields["hidden_size"] // fields["num_attention_heads"]
        rope["partial_rotary_factor"] = rotated / width
    if hasattr(kind, "original_max_position_embeddings") and "original_max_position_embeddings" in rope:
        fields["original_max_position_embeddings"] = rope["original_max_position_embeddings"]
    if "sliding_attention" in kind().rope_parameters:  # Windowed layers have a RoPE of their own, which is not scaled.
        windowed = {"rope_type": "default", "rope_theta": keys.take("rope.freq_base_swa", _DEFAULT_BASE)}
        rope = {"full_attention": rope, "sliding_attention": windowed}
    elif keys.peek("rope.freq_base_swa") == rope["rope_theta"]:
        keys.take("rope.freq_base_swa")
    fields["rope_parameters"] = rope


def _scaling(header: Header, keys: Keys) -> dict[str, Any]:
    """Takes the keys that it has a use for. As in llama.cpp, a factor without a type is linear."""
    keys.take("rope.scaling.finetuned")
    trained = keys.take("rope.scaling.original_context_length")
    if _LONG in header.tensors or _SHORT in header.tensors:
        if keys.peek("rope.scaling.type") == "longrope":
            keys.take("rope.scaling.type")
        return {
            "rope_type": "longrope",
            "long_factor": _divisors(header, _LONG).tolist(),
            "short_factor": _divisors(header, _SHORT).tolist(),
            "attention_factor": keys.take("rope.scaling.attn_factor", 1.0),
            "original_max_position_embeddings": trained or keys.peek("context_length"),
        }
    if keys.peek("rope.scaling.attn_factor") == 1:
        keys.take("rope.scaling.attn_factor")
    kind = keys.take("rope.scaling.type", "linear")
    factor = keys.take("rope.scaling.factor", keys.take("rope.scale_linear")) or 1.0
    if kind == "yarn":
        stated = {field: keys.take(key) for key, field in _YARN_FIELDS.items() if keys.peek(key) is not None}
        return {"rope_type": "yarn", "factor": factor} | stated
    if kind not in ("none", "linear"):
        raise keys.refusal("rope.scaling.type")
    return {"rope_type": "default"} if kind == "none" or factor == 1 else {"rope_type": "linear", "factor": factor}


def finish_rope(model: PreTrainedModel, header: Header) -> None:
    """Divides the frequencies that the model has computed. Checks their number, since some classes rotate all."""
    frequencies = [x for name, x in model.named_buffers() if name.endswith("inv_freq")]
    counts = {len(x) for x in frequencies}
    keys = Keys(header)
    if (rotated := keys.peek("rope.dimension_count")) and counts != {rotated / 2}:
        raise keys.refusal("rope.dimension_count")
    for name in header.tensors.keys() & ROPE_TENSORS:
        if {header.tensors[name].shape} != {(count,) for count in counts}:
            raise TensorliftError(f"{header.path}: the tensor {name} does not have one entry for each RoPE frequency.")
    if _DIVISORS in header.tensors:
        # LongRoPE computes its frequencies again, and llama.cpp leaves those of windowed layers undivided.
        if model.config.rope_parameters.get("rope_type") not in ("default", "linear"):
            raise TensorliftError(f"{header.path} has {_DIVISORS} beside a RoPE that cannot take it.")
        for buffer in frequencies:
            buffer /= _divisors(header, _DIVISORS)


def _divisors(header: Header, name: str) -> torch.Tensor:
    if name not in header.tensors:
        raise TensorliftError(f"{header.path} lacks the tensor {name}.")
    values = torch.from_numpy(read_floats(header.tensors[name]))
    if not (values.isfinite() & (values > 0)).all():
        raise TensorliftError(f"{header.path} is damaged: its tensor {name} must be positive and finite.")
    return values
