"""The Gated DeltaNet preview. It is made of the other ops and of batched matmuls, and has their gradients."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from tensorlift.errors import BadTypeError, BadValueError
from tensorlift.pytorch.ops.checks import expect, given
from tensorlift.pytorch.ops.conv import MOST_TAPS, causal_conv
from tensorlift.pytorch.ops.registry import define_composite
from tensorlift.pytorch.ops.rows import l2norm, softmax
from tensorlift.specs.preview import HISTORY_ROWS, WEIGHT_NAMES, GdnPreviewWeights


def gdn_preview(
    qkv: Tensor,
    g: Tensor,
    conv_weight: Tensor,
    conv_state: Tensor,
    state: Tensor,
    weights: GdnPreviewWeights[Tensor],
    valid: Tensor | None = None,
    decay_history: bool = True,
) -> Tensor:
    """A block's outputs [B, T, Hv, Dv] before the gated norm, in qkv's type. GdnPreviewSpec gives the formula.

    qkv [B, T, C] is from before the convolution, g is [B, T, Hv], conv_weight [C, K], conv_state [B, C, K − 1] with the
    oldest row first, and state [B, Hv, Dk, Dv]. Where the booleans `valid` [B, T] are false, a row is padding.
    """
    if not isinstance(weights, GdnPreviewWeights):
        raise BadTypeError(f"`weights` must be GdnPreviewWeights, not {type(weights).__name__}")
    vectors = {name: getattr(weights, name) for name in WEIGHT_NAMES}
    given(["valid"], qkv=qkv, g=g, conv_weight=conv_weight, conv_state=conv_state, state=state, valid=valid, **vectors)
    return _gdn_preview(
        qkv, g, conv_weight, conv_state, state, **vectors, valid=valid, decay_history=bool(decay_history)
    )


@define_composite
def _gdn_preview(
    qkv: Tensor,
    g: Tensor,
    conv_weight: Tensor,
    conv_state: Tensor,
    state: Tensor,
    conv_right: Tensor,
    logit_scale: Tensor,
    history_bias: Tensor,
    history_c: Tensor,
    valid: Tensor | None,
    decay_history: bool,
) -> Tensor:
    expect("qkv", qkv, "BTC")
    batch, tokens, channels = qkv.shape
    expect("state", state, (batch, "Hv", "Dk", "Dv"), qkv)
    _, heads, key_size, value_size = state.shape
    expect("g", g, (batch, tokens, heads), qkv)
    expect("conv_weight", conv_weight, (channels, "K"), qkv)
    if not 1 <= (taps := conv_weight.shape[1]) <= MOST_TAPS // 2:
        raise BadValueError(f"`conv_weight` must have 1 to {MOST_TAPS // 2} taps, not {taps}")
    expect("conv_state", conv_state, (batch, channels, taps - 1), qkv)
    expect("valid", valid, (batch, tokens), qkv, [torch.bool])
    weights = GdnPreviewWeights(conv_right, logit_scale, history_bias, history_c)
    weights.check(channels * (taps - 1), heads)
    for name in WEIGHT_NAMES:
        expect(name, getattr(weights, name), beside=qkv)
    key_heads = (channels - heads * value_size) // max(1, 2 * key_size)
    if key_heads < 1 or heads % key_heads or channels != 2 * key_heads * key_size + heads * value_size:
        raise BadValueError(
            f"`qkv` must have 2·Hk·{key_size} + {heads}·{value_size} channels, where Hk divides {heads}"
        )

    g, conv_weight, conv_state, state = (x.float() for x in (g, conv_weight, conv_state, state))
    conv_right, logit_scale, history_bias, history_c = (getattr(weights, name).float() for name in WEIGHT_NAMES)
    reach, keys = taps - 1, key_heads * key_size
    valid = qkv.new_ones(batch, tokens, dtype=torch.bool) if valid is None else valid
    padding = ~valid[..., None]

    # Taps on both sides are a causal convolution that is read `reach` rows later.
    rows = torch.cat([conv_state.mT, F.pad(qkv.float().masked_fill(padding, 0), (0, 0, 0, reach))], 1)
    both_sides = torch.cat([conv_weight, conv_right.reshape(channels, reach)], 1)
    mixed = causal_conv(rows.mT, both_sides, activation="silu").mT[:, 2 * reach :]
    q, k, v = mixed.split([keys, keys, channels - 2 * keys], 2)
    q, k = (l2norm(x.unflatten(2, (key_heads, key_size))).transpose(1, 2) for x in (q, k))
    v, group = v.unflatten(2, (heads, value_size)).transpose(1, 2), heads // key_heads

    with torch.autocast("cuda" if qkv.is_cuda else "cpu", enabled=False):
        scores = (q @ k.mT).repeat_interleave(group, 1) * logit_scale[:, None, None]
        history = history_bias + history_c * (valid.sum(1, keepdim=True).clamp(min=1).float() / HISTORY_ROWS).log()
        scores, history = scores.masked_fill(~valid[:, None, None], -math.inf), history[..., None, None]
        p = softmax(torch.cat([scores, history.expand(-1, -1, tokens, 1)], 3))
        recall = p[..., -1:] * key_size**-0.5
        recall = recall * g.masked_fill(padding, 0).exp().mT[..., None] if decay_history else recall
        y = p[..., :-1] @ v + recall * (q.repeat_interleave(group, 1) @ state)
    return y.transpose(1, 2).masked_fill(padding[..., None], 0).to(qkv.dtype).contiguous()
