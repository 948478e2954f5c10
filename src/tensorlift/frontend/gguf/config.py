"""A transformers config from a GGUF file's metadata.

transformers' loader makes it, but passes over the keys that it has no entry for, and the class's defaults then stand
in. Here every key of the architecture must reach the config, or be known to change nothing. Any other is refused.
"""

import dataclasses
import tempfile
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGUFValueType, GGUFWriter
from transformers import CONFIG_MAPPING, PreTrainedConfig
from transformers.integrations import GGUF_CONFIG_MAPPING
from transformers.integrations.gguf import GGUF_CONFIG_ARCHS, get_gguf_config
from transformers.modeling_gguf_pytorch_utils import load_gguf_checkpoint

from tensorlift.errors import TensorliftError
from tensorlift.frontend.checkpoint.config import model_class
from tensorlift.frontend.checkpoint.limits import MOST_LAYERS, check_numbers
from tensorlift.frontend.checkpoint.quiet import quietly
from tensorlift.frontend.gguf.header import EMBEDDING, HEAD, Header
from tensorlift.frontend.gguf.keys import Keys
from tensorlift.frontend.gguf.rope import set_rope

# The only keys outside its architecture's that change what a model computes.
_ROTATION = "prism.hadamard."
_EPS_FIELDS = ("rms_norm_eps", "norm_eps", "layer_norm_eps", "layer_norm_epsilon", "norm_epsilon")
# Keys that mean the same in every architecture, and the fields that config classes have for them.
_FIELDS = {
    "attention.layer_norm_rms_epsilon": _EPS_FIELDS,
    "attention.layer_norm_epsilon": _EPS_FIELDS,
    "attention.sliding_window": ("sliding_window",),
    "attn_logit_softcapping": ("attn_logit_softcapping",),
    "final_logit_softcapping": ("final_logit_softcapping",),
    "context_length": ("max_position_embeddings", "n_positions"),
    "feed_forward_length": ("intermediate_size", "n_inner"),
    "expert_feed_forward_length": ("moe_intermediate_size",),
    "expert_shared_feed_forward_length": ("shared_expert_intermediate_size",),
    "expert_weights_norm": ("norm_topk_prob",),
}
# No key states these fields. The first layer's tensors show them.
_BIASES = {"attention_bias": "blk.0.attn_q.bias", "mlp_bias": "blk.0.ffn_up.bias"}
# No key states attention's scale. In files of these depths, llama.cpp takes it from the model's width and not a head's.
_SCALED_BY_WIDTH = {("gemma2", 46), ("gemma3", 62)}
_NEEDED = (("attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon"), ("attention.head_count",))
# The tensors' names and shapes show these, and are checked. A model that has no field for its context has no limit.
_HARMLESS = (
    "vocab_size", "feed_forward_length", "expert_feed_forward_length", "attention.head_count_kv",
    "ssm.inner_size", "use_parallel_residual", "context_length",
)  # fmt: skip
# With these values, a key turns its feature off.
_NEUTRAL = {
    "attention.causal": (True,),
    "attention.head_count": (0,),
    "attention.sliding_window": (0,),
    "attn_logit_softcapping": (0,),
    "final_logit_softcapping": (0,),
    "expert_count": (0,),
    "expert_used_count": (0,),
    "expert_shared_feed_forward_length": (0,),
    "expert_group_count": (0, 1),
    "expert_group_used_count": (0, 1),
    "expert_weights_scale": (0, 1),
    "nextn_predict_layers": (0,),
    "ssm.dt_b_c_rms": (False,),
}


def read_config(header: Header) -> tuple[dict[str, Any], PreTrainedConfig]:
    """The fields, as a config.json would have them, and the config."""
    keys = Keys(header)
    if EMBEDDING not in header.tensors:
        raise TensorliftError(f"{header.path} lacks the tensor {EMBEDDING}, so it is not a language model.")
    if rotated := [key for key in header.metadata if key.startswith(_ROTATION)]:
        raise TensorliftError(f"{header.path} has rotated weights ({rotated[0]:.100}), which tensorlift cannot read.")
    if type(layers := keys.peek("block_count")) is not int or not 1 <= layers <= MOST_LAYERS:
        raise keys.refusal("block_count", f"but it must be from 1 to {MOST_LAYERS:,}")
    with quietly(f"transformers cannot make a config of {header.path}"):
        fields = _loader_fields(header, keys)
        kind = CONFIG_MAPPING[fields["model_type"]]
        model_class(header.path, kind())  # Refuses an encoder as such, and not by one of its keys.
        known = {x.name for x in dataclasses.fields(kind)}
        _complete(fields, known, header, keys)
        check_numbers(header.path, fields)  # The next steps divide by some.
        _add_unstated(fields, known, header)
        set_rope(fields, kind, header, keys)
        check_numbers(header.path, fields)
        config = kind(**{name: x for name, x in fields.items() if name != "model_type"})
        _check_layer_types(config, keys)
        keys.refuse_unread()
        _check_defaults(config, fields, keys)
    return fields, config


def _loader_fields(header: Header, keys: Keys) -> dict[str, Any]:
    """Marks the keys that the loader reads."""
    if header.architecture in GGUF_CONFIG_ARCHS:
        metadata = keys.watched({"general.architecture": header.architecture, "tokenizer.ggml.tokens": 1})
        return get_gguf_config(metadata, tuple(header.tensors))
    with tempfile.TemporaryDirectory(prefix="tensorlift-", ignore_cleanup_errors=True) as scratch:
        _write_outline(header, keys, outline := Path(scratch, "outline.gguf"))
        try:
            fields = load_gguf_checkpoint(outline)["config"]
        except ValueError as error:
            raise _unknown_architecture(header) from error
    if fields["model_type"] not in CONFIG_MAPPING:
        raise _unknown_architecture(header)
    kind = CONFIG_MAPPING[fields["model_type"]]
    known = {x.name for x in dataclasses.fields(kind)} | kind.attribute_map.keys()
    for key, field in (GGUF_CONFIG_MAPPING.get(header.architecture) or GGUF_CONFIG_MAPPING[kind.model_type]).items():
        if field in known:
            keys.take(key)
    return fields


def _write_outline(header: Header, keys: Keys, path: Path) -> None:
    """One small file with the keys and all parts' tensor names. The loader would take seconds over the vocabulary."""
    types = {bool: GGUFValueType.BOOL, int: GGUFValueType.INT64, float: GGUFValueType.FLOAT64}
    with closing(GGUFWriter(path, header.architecture)) as writer:
        for key, value in keys.values.items():
            # It misreads RoPE's scaling, and the writer takes nothing empty.
            if not key.startswith("rope.scaling.") and value not in ([], ""):
                kind = types.get(type(value)) or GGUFValueType.get_type(value)
                writer.add_key_value(f"{header.architecture}.{key}", value, kind)
        for name in header.tensors:
            writer.add_tensor(name, np.zeros(1, np.float32))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()


def _unknown_architecture(header: Header) -> TensorliftError:
    return TensorliftError(
        f"{header.path} has the architecture {header.architecture!r:.100}, which transformers' GGUF loader does not "
        "map to a model. Use the safetensors checkpoint."
    )


def _complete(fields: dict[str, Any], known: set[str], header: Header, keys: Keys) -> None:
    """`known` has the fields of the config's class."""
    fields |= dict(vocab_size=header.tensors[EMBEDDING].shape[0], tie_word_embeddings=HEAD not in header.tensors)
    fields |= dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"])  # The tokenizer has them.
    for key, names in _FIELDS.items():
        field = next((name for name in names if name in known), None)
        if field and keys.peek(key) is not None and (key not in _HARMLESS or keys.peek(key)):
            value = keys.take(key)
            fields[field] = None if value in _NEUTRAL.get(key, ()) else value
    if (width := keys.take("attention.key_length")) is not None:
        fields["head_dim"] = width
    if keys.peek("attention.value_length") == width:
        keys.take("attention.value_length")
    if fields.get("scoring_func") == "sigmoid":  # The loader sets this only for a class that always computes it.
        keys.take("expert_gating_func")
    for key in keys.values:
        if key in _HARMLESS or keys.peek(key) in _NEUTRAL.get(key, ()):
            keys.take(key)


def _add_unstated(fields: dict[str, Any], known: set[str], header: Header) -> None:
    """What llama.cpp infers where a file has no key."""
    fields |= {field: True for field, name in _BIASES.items() if field in known and name in header.tensors}
    heads = fields.get("num_attention_heads")
    if "num_key_value_heads" in known:  # Without it, the loader would leave Llama's queries and keys permuted.
        fields.setdefault("num_key_value_heads", heads)
    if heads and (header.architecture, fields.get("num_hidden_layers")) in _SCALED_BY_WIDTH:
        fields["query_pre_attn_scalar"] = fields["hidden_size"] // heads


def _check_layer_types(config: PreTrainedConfig, keys: Keys) -> None:
    """Takes a list with a flag for each layer, if the class has come to the same."""
    types = getattr(config, "layer_types", None) or ()
    flags = [kind != "full_attention" for kind in types]
    for key in "attention.recurrent_layers", "attention.sliding_window_pattern":
        if flags and isinstance(stated := keys.peek(key), list) and stated[: len(flags)] == flags:
            keys.take(key)


def _check_defaults(config: PreTrainedConfig, fields: dict[str, Any], keys: Keys) -> None:
    """A class may overrule what the file says, and fills in what it does not say."""
    # No tensor's shape would show that these are missing.
    for needed in _NEEDED:
        if all(keys.peek(key) is None for key in needed):
            raise TensorliftError(f"{keys.path} lacks the key {' or '.join(needed)}.")
    if hasattr(config, "num_experts_per_tok") and not keys.peek("expert_used_count"):
        raise TensorliftError(f"{keys.path} lacks the key expert_used_count.")
    window = keys.peek("attention.sliding_window")
    if window and config.sliding_window != window:
        raise keys.refusal("attention.sliding_window")
    if not window and "sliding_attention" in (getattr(config, "layer_types", None) or ()):
        raise TensorliftError(f"{keys.path} has no sliding window, and its architecture needs one.")
    # llama.cpp would take a head's width, which the original need not have done.
    scalar = getattr(config, "query_pre_attn_scalar", None)
    if scalar and "query_pre_attn_scalar" not in fields and scalar != config.head_dim:
        raise TensorliftError(
            f"{keys.path} does not say how attention's scores are scaled, and transformers' default is for heads of "
            f"{scalar}, not {config.head_dim}. Use the safetensors checkpoint."
        )
