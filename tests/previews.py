"""A small model with preview weights, and its preview in plain PyTorch."""

import copy

import torch
import torch.nn.functional as F

from tensorlift.frontend.checkpoint import clover
from tests.pytorch import naive
from tests.support import small_model


@torch.no_grad()
def small_previewer(**overrides):
    sizes = {"head_dim": 24, "layer_types": ["linear_attention", "full_attention", "linear_attention"]}
    model = small_model("qwen3_5_moe_text", **sizes | {"num_hidden_layers": 3} | overrides)
    clover.add_preview_weights(model)
    for name, parameter in model.named_parameters():
        if name.endswith(clover.TENSORS):
            parameter.mul_(0.3).add_(0.3 * torch.randn_like(parameter))
    return model


def _delta_layer(layer, x, start, decay_history):
    qkv, taps = layer.in_proj_qkv(x), layer.conv1d.weight[:, 0]
    g = -layer.A_log.exp() * F.softplus(layer.in_proj_a(x) + layer.dt_bias)
    mixed = naive.causal_conv(qkv.mT, taps, activation="silu").mT[:, :start]
    q, k, v = mixed.split([layer.key_dim, layer.key_dim, layer.value_dim], 2)
    q, k = (part.unflatten(2, (layer.num_k_heads, layer.head_k_dim)) for part in (q, k))
    v, beta = v.unflatten(2, (layer.num_v_heads, layer.head_v_dim)), layer.in_proj_b(x).sigmoid()
    prefix, state = naive.gated_delta(q, k, v, g, beta, output_final_state=True, use_qk_l2norm_in_kernel=True)
    ring = F.pad(qkv.mT, (taps.shape[1] - 1, 0))[..., start : start + taps.shape[1] - 1]
    weights = [layer.get_parameter(name).flatten() for name in clover.TENSORS]
    block = naive.gdn_preview(qkv[:, start:], g[:, start:], taps, ring, state, *weights, decay_history=decay_history)
    y = torch.cat([prefix, block], 1)
    return layer.out_proj(layer.norm(y, layer.in_proj_z(x).view_as(y)).flatten(2))


def _coreset(logits, k, top_p):
    mass = torch.zeros(logits.shape[1], dtype=logits.dtype)
    for row in logits.softmax(1):
        mass[row.topk(k).indices] += row.topk(k).values
    kept, held = [], 0
    for expert in sorted(range(len(mass)), key=lambda expert: -mass[expert]):
        if not kept or held < top_p:
            kept.append(expert)
        held += mass[expert] / mass.sum()
    return kept


def _expert_layer(layer, x, start, top_p):
    logits = F.linear(x, layer.gate.weight)
    if top_p is not None:
        kept = _coreset(logits[start:], layer.gate.top_k, top_p)
        logits[start:, [expert for expert in range(logits.shape[1]) if expert not in kept]] = -torch.inf
    weights, chosen = logits.softmax(1).topk(layer.gate.top_k)
    routed = layer.experts(x, chosen, weights / weights.sum(1, keepdim=True))
    return routed + layer.shared_expert_gate(x).sigmoid() * layer.shared_expert(x)


@torch.no_grad()
def plain_preview(model, prefix, block, top_p=0.9, decay_history=True):
    model, start = copy.deepcopy(model).double(), len(prefix)
    x = model.model.embed_tokens(torch.tensor([[*prefix, *block]]))
    positions = torch.arange(x.shape[1])
    rope = model.model.rotary_emb(x, positions[None, None])
    sees = (positions[:, None] >= positions) | (positions[:, None] >= start)
    for layer in model.model.layers:
        normed = layer.input_layernorm(x)
        if hasattr(layer, "linear_attn"):
            x = x + _delta_layer(layer.linear_attn, normed, start, decay_history)
        else:
            x = x + layer.self_attn(normed, rope, sees.double().log()[None, None])[0]
        x = x + _expert_layer(layer.mlp, layer.post_attention_layernorm(x)[0], start, top_p)
    return model.lm_head(model.model.norm(x))[0, start:].numpy()
