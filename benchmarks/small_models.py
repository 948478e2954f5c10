"""Builds a small, randomly perturbed model of any causal or encoder type in transformers, for the survey and the tests.

Sizes are chosen by the names of a config's fields, so a new type needs no entry of its own.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_TEXT_ENCODING_MAPPING,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForTextEncoding,
    PreTrainedConfig,
    PreTrainedModel,
)

VOCABULARY = 211
WINDOW = 24
LAYERS = 4
NOISE = 0.1

_FIELDS_BY_SIZE = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input unpadded_vocab_size encoder_hash_byte_group_vocab",
    512: "max_position_embeddings n_positions n_ctx max_seq_len original_max_position_embeddings context_length "
    "max_target_positions",
    64: "hidden_size d_model n_embd emb_dim embedding_dim embedding_size word_embed_proj_dim lru_width ple_embed_dim "
    "hidden_size_global backbone_hidden_size adapter_in_dim adapter_input_size adapter_out_dim",
    88: "intermediate_size ffn_dim ffn_hidden_size encoder_ffn_dim decoder_ffn_dim dff dim_ff d_inner "
    "intermediate_size_mlp dense_intermediate_size first_dense_intermediate_size mlp_only_intermediate_size",
    40: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size "
    "shared_experts_intermediate_size moe_shared_expert_intermediate_size",
    LAYERS: "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_blocks depth "
    "num_attention_heads n_head n_heads num_heads attention_heads encoder_attention_heads decoder_attention_heads "
    "swa_num_attention_heads linear_num_value_heads linear_num_heads num_kv_heads index_n_heads indexer_n_heads",
    2: "num_key_value_heads swa_num_key_value_heads kv_n_heads linear_num_key_heads max_window_layers topk_group "
    "n_recurrent_layers index_num_heads zero_expert_num",
    16: "head_dim global_head_dim swa_head_dim kv_channels v_head_dim qk_nope_head_dim linear_key_head_dim "
    "linear_head_dim index_head_dim indexer_head_dim hidden_size_per_layer_input laurel_rank hc_lowrank "
    "dim_head d_head",
    8: "qk_rope_head_dim rotary_dim",
    20: "linear_value_head_dim kv_lora_rank q_lora_rank",
    12: "num_experts n_routed_experts num_local_experts moe_num_experts",
    3: "num_experts_per_tok moe_k moe_topk moe_top_k n_group",
    1: "first_k_dense_replace num_dense_layers n_input_layers n_output_layers num_codebooks",
    0: "num_kv_shared_layers",
    WINDOW: "sliding_window sliding_window_size window_size attention_chunk_size attention_window_size local_attention",
}
_SIZES = {name: size for size, names in _FIELDS_BY_SIZE.items() for name in names.split()}
_TOKEN_IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}

# Some configs leave these unset, and their models do not work that way.
_REQUIRED = {
    **{name: _SIZES[name] for name in ("head_dim", "num_key_value_heads", "num_experts_per_tok", "n_routed_experts")},
    **{name: _SIZES[name] for name in ("indexer_n_heads", "indexer_head_dim")},
    "indexer_kv_heads": 1,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
    "n_shared_experts": 1,
}
# Relative positions end within the survey's texts.
_ENCODER_FIELDS = {
    **dict.fromkeys(("vocab_size", "entity_vocab_size"), VOCABULARY),
    **dict.fromkeys(("max_relative_positions", "relative_attention_max_distance"), 40),
    "num_key_value_heads": _SIZES["num_attention_heads"],
    "type_vocab_size": 2,
    "dim": _SIZES["hidden_size"],
    "hidden_dim": _SIZES["intermediate_size"],
}
# Published checkpoints with disentangled attention set these, and the default configs do not.
_DISENTANGLED = {
    "relative_attention": True,
    "pos_att_type": ["p2c", "c2p"],
    "position_buckets": 16,
    "share_att_key": True,
    "norm_rel_ebd": "layer_norm",
}
# The decays of a recurrence follow from the config and from each other. With noise they describe no recurrence.
_DERIVED_BUFFERS = ("decay", "slope_rate")


def small_config(default: PreTrainedConfig, **overrides: Any) -> PreTrainedConfig:
    """A config of the same class, with every kind of layer that the default has."""
    stated = {field.name: vars(default).get(field.name) for field in dataclasses.fields(default)}
    layers, wanted_layers = getattr(default, "num_hidden_layers", None), overrides.get("num_hidden_layers", LAYERS)
    fields: dict[str, Any] = {}
    for name, value in stated.items():
        if isinstance(value, PreTrainedConfig):
            fields[name] = small_config(value)
        elif name in _TOKEN_IDS:
            fields[name] = _TOKEN_IDS[name]
        elif name in _SIZES and type(value) is int and value > 0:
            # A feature that the default leaves off, with a size of 0 or 1, stays off.
            fields[name] = min(value, _SIZES[name]) if value == 1 else _SIZES[name]
        elif name in _REQUIRED and value is None:
            fields[name] = _REQUIRED[name]
        elif isinstance(value, list) and len(value) == layers and not _names_layers(value):
            fields[name] = _in_turn(value, wanted_layers)
    return type(default)(**fields | dict(_dependent_fields(stated, fields | overrides, wanted_layers)) | overrides)


def _names_layers(per_layer: list[Any]) -> bool:
    """Whether each entry is the number of its own layer or of an earlier one, as a config works out for itself."""
    is_earlier = all(type(entry) is int and 0 <= entry <= layer for layer, entry in enumerate(per_layer))
    return is_earlier and max(per_layer) >= len(per_layer) // 2


def _in_turn(per_layer: list[Any], layers: int) -> list[Any]:
    kinds = [kind for position, kind in enumerate(per_layer) if kind not in per_layer[:position]]
    return (kinds * layers)[:layers]


def _dependent_fields(stated: dict[str, Any], small: dict[str, Any], layers: int) -> Iterator[tuple[str, Any]]:
    """Fields that must agree with others, and those that a type needs although its default config lacks them."""
    for switch in ("is_decoder", "causal"):
        if switch in stated:
            yield switch, True
    if "kv_lora_rank" in small:
        yield from _latent_attention(stated, small)
    if "expand" in stated and "num_heads" in small and "head_dim" in small:
        # A state space's heads divide its expanded width between them.
        yield "num_heads", stated["expand"] * small["hidden_size"] // small["head_dim"]
        yield "n_groups", 2
    if stated.get("attention_types"):
        # Pairs of a pattern of layers and its number of repeats.
        yield "attention_types", [[_in_turn(stated["attention_types"][0][0], layers), 1]]
    if "conv_L_cache" in stated and stated.get("layer_types") is None:
        yield "layer_types", _in_turn(["conv", "full_attention"], layers)
    if "layer_types" in small and stated.get("rope_parameters") in ({}, {"rope_type": "default", "rope_theta": None}):
        yield "rope_parameters", {kind: {"rope_type": "default", "rope_theta": 1e4} for kind in small["layer_types"]}
    if "kv_n_heads" in stated:
        yield from {"rope_theta": 1e4, "clip_qkv": 8.0}.items()
    if "axial_pos_embds_dim" in stated:
        yield "axial_pos_embds_dim", (small["hidden_size"] // 2,) * 2
    if "default_language" in stated:
        yield "default_language", stated["languages"][0]


def _latent_attention(stated: dict[str, Any], small: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    heads = _SIZES["num_attention_heads"]
    if "num_key_value_heads" in small:
        yield "num_key_value_heads", heads  # It has a key for every head.
    if "head_dim" in small and stated["head_dim"] == stated.get("qk_rope_head_dim"):
        yield "head_dim", small["qk_rope_head_dim"]
    if "sliding_attention" in small.get("layer_types", ()) and "qk_nope_head_dim" in small:
        # Windowed layers have sizes of their own, which are arguments and not fields.
        yield from {"swa_num_attention_heads": heads, "swa_num_key_value_heads": heads}.items()
        yield "swa_head_dim", small["qk_nope_head_dim"] + small["qk_rope_head_dim"]
        for name in ("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "v_head_dim"):
            yield f"swa_{name}", _SIZES[name]


def small_model(
    model_type: str, seed: int = 0, noise: float = NOISE, most_parameters: float = 50e6, **overrides: Any
) -> PreTrainedModel:
    default = CONFIG_MAPPING[model_type]()
    build = AutoModelForCausalLM.from_config
    if isinstance(decoder := getattr(default, "decoder", None), PreTrainedConfig):
        # The causal class of a model in several parts takes only its decoder's config.
        default, build = decoder, MODEL_FOR_CAUSAL_LM_MAPPING[type(default)]._from_config
    config = small_config(default, **overrides)
    _check_size(build, config, most_parameters)
    torch.manual_seed(seed)
    model = build(config, attn_implementation="eager", experts_implementation="eager")
    return perturbed(model.float().eval(), noise)


def small_encoder(
    model_type: str, auto_class: Any = None, seed: int = 0, noise: float = NOISE, **overrides: Any
) -> PreTrainedModel:
    """Without a head, unless the `auto_class` gives it one."""
    default = CONFIG_MAPPING[model_type]()
    stated = {name: getattr(default, name) for name in ("is_decoder", "causal") if hasattr(default, name)}
    stated |= {name: value for name, value in _ENCODER_FIELDS.items() if hasattr(default, name)}
    stated |= _DISENTANGLED if hasattr(default, "pos_att_type") else {}
    has_own_class = type(default) in MODEL_FOR_TEXT_ENCODING_MAPPING
    stated |= {"is_encoder_decoder": False} if has_own_class and not auto_class else {}
    config = small_config(default, **stated | overrides)
    build = (auto_class or (AutoModelForTextEncoding if has_own_class else AutoModel)).from_config
    _check_size(build, config, 50e6)
    torch.manual_seed(seed)
    return perturbed(build(config, attn_implementation="eager").float().eval(), noise)


def _check_size(build: Any, config: PreTrainedConfig, most_parameters: float) -> None:
    with torch.device("meta"):
        count = build(config).num_parameters()
    if count > most_parameters:
        raise ValueError(f"it still has {count / 1e6:.0f}M parameters")


@torch.no_grad()
def perturbed(model: torch.nn.Module, noise: float = NOISE) -> Any:
    """Biases and buffers start as zeros or ones, and a compiler that ignored them would go unnoticed."""
    derived = {buffer for name, buffer in model.named_buffers() if name.endswith(_DERIVED_BUFFERS)}
    for tensor in dict.fromkeys(model.state_dict(keep_vars=True).values()):
        if tensor.is_floating_point() and tensor not in derived:
            tensor.add_(noise * torch.randn_like(tensor))
    return model
