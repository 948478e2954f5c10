"""Builds a small, randomly perturbed model of any causal type in transformers, for the survey and the tests.

Sizes are chosen by the names of a config's fields, so a new type needs no entry of its own.
"""

import dataclasses
from typing import Any

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

VOCABULARY = 211
WINDOW = 24
LAYERS = 4
NOISE = 0.1

_FIELDS_BY_SIZE = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
    512: "max_position_embeddings n_positions n_ctx max_seq_len original_max_position_embeddings context_length "
    "max_target_positions",
    64: "hidden_size d_model n_embd emb_dim embedding_dim embedding_size word_embed_proj_dim attention_hidden_size "
    "lru_width ple_embed_dim",
    88: "intermediate_size ffn_dim ffn_hidden_size encoder_ffn_dim decoder_ffn_dim dff dim_ff d_inner "
    "intermediate_size_mlp dense_intermediate_size first_dense_intermediate_size mlp_only_intermediate_size",
    40: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size "
    "shared_experts_intermediate_size moe_shared_expert_intermediate_size",
    LAYERS: "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_blocks depth "
    "num_attention_heads n_head n_heads num_heads attention_heads encoder_attention_heads decoder_attention_heads "
    "swa_num_attention_heads linear_num_value_heads linear_num_heads num_kv_heads index_n_heads indexer_n_heads",
    2: "num_key_value_heads swa_num_key_value_heads kv_n_heads linear_num_key_heads max_window_layers topk_group "
    "n_recurrent_layers",
    16: "head_dim global_head_dim swa_head_dim kv_channels v_head_dim qk_nope_head_dim linear_key_head_dim "
    "linear_head_dim index_head_dim indexer_head_dim hidden_size_per_layer_input laurel_rank hc_lowrank "
    "dim_head d_head",
    8: "qk_rope_head_dim rotary_dim",
    20: "linear_value_head_dim kv_lora_rank q_lora_rank",
    12: "num_experts n_routed_experts num_local_experts moe_num_experts",
    3: "num_experts_per_tok moe_k moe_topk moe_top_k n_group",
    1: "first_k_dense_replace num_dense_layers n_input_layers n_output_layers",
    0: "num_kv_shared_layers",
    WINDOW: "sliding_window sliding_window_size window_size attention_chunk_size attention_window_size local_attention",
}
_SIZES = {name: size for size, names in _FIELDS_BY_SIZE.items() for name in names.split()}
_TOKEN_IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}

# Some configs leave these unset, and their models do not work that way.
_REQUIRED = ("head_dim", "num_key_value_heads", "num_experts_per_tok", "n_routed_experts")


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
            fields[name] = _SIZES[name]
        elif isinstance(value, list) and len(value) == layers and value != list(range(len(value))):
            kinds = [kind for position, kind in enumerate(value) if kind not in value[:position]]
            fields[name] = (kinds * wanted_layers)[:wanted_layers]
    if "kv_lora_rank" in fields and "num_key_value_heads" in fields:
        fields["num_key_value_heads"] = _SIZES["num_attention_heads"]  # Latent attention has a key for every head.
    if "is_decoder" in stated:
        fields["is_decoder"] = True
    return type(default)(**fields | overrides)


def small_model(
    model_type: str, seed: int = 0, noise: float = NOISE, most_parameters: float = 50e6, **overrides: Any
) -> PreTrainedModel:
    config = small_config(CONFIG_MAPPING[model_type](), **overrides)
    with torch.device("meta"):
        count = AutoModelForCausalLM.from_config(config).num_parameters()
    if count > most_parameters:
        raise ValueError(f"it still has {count / 1e6:.0f}M parameters")
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager", experts_implementation="eager")
    return perturbed(model.float().eval(), noise)


@torch.no_grad()
def perturbed(model: torch.nn.Module, noise: float = NOISE) -> Any:
    """Biases and buffers start as zeros or ones, and a compiler that ignored them would go unnoticed."""
    for tensor in dict.fromkeys(model.state_dict(keep_vars=True).values()):
        if tensor.is_floating_point():
            tensor.add_(noise * torch.randn_like(tensor))
    return model
