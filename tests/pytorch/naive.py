"""The ops as plain PyTorch, and their comparison in float64."""

from itertools import pairwise

import torch
import torch.nn.functional as F

# Of the relative RMS error. A 16-bit result is rounded once.
TOLERANCE = {torch.float32: 1e-5, torch.bfloat16: 2**-8, torch.float16: 2**-11}


def swiglu(gate, up):
    return F.silu(gate) * up


def l2norm(x, eps=1e-6, heads=1):
    parts = x.unflatten(-1, (heads, x.shape[-1] // heads))
    return (parts * torch.rsqrt((parts * parts).sum(-1, keepdim=True) + eps)).flatten(-2)


def rms_norm(x, weight=None, eps=1e-6, offset=0.0):
    y = x * torch.rsqrt((x * x).mean(-1, keepdim=True) + eps)
    return y if weight is None else y * (offset + weight)


def softmax(x):
    return x.softmax(-1)


def linear(x, weight, bias=None):
    return F.linear(x, weight, bias)


def low_rank(base, x, a, b, scale=1.0):
    return base + scale * x @ a.T @ b.T


def attention(query, key, value, mask=None, is_causal=False, scale=None):
    key, value = (x.repeat_interleave(query.shape[1] // key.shape[1], 1) for x in (key, value))
    scores = query @ key.mT * (query.shape[3] ** -0.5 if scale is None else scale)
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    if is_causal:
        scores = scores.masked_fill(torch.ones(scores.shape[2:], dtype=torch.bool).triu(1), -torch.inf)
    blind = scores.isneginf().all(3, keepdim=True)
    return (scores.masked_fill(blind, 0).softmax(3) * ~blind) @ value


def cross_entropy(logits, labels, ignore_index=-100):
    return F.cross_entropy(logits, labels, ignore_index=ignore_index, reduction="none")


def causal_conv(x, weight, bias=None, activation=None, seq_idx=None):
    tokens, y = x.shape[2], 0
    for distance, tap in enumerate(weight.flip(1).T):
        term = F.pad(x, (distance, 0))[..., :tokens] * tap[:, None]
        y = y + (term if seq_idx is None else term * (F.pad(seq_idx, (distance, 0))[:, :tokens] == seq_idx)[:, None])
    y = y if bias is None else y + bias[:, None]
    return F.silu(y) if activation else y


def gated_delta(
    q, k, v, g, beta, scale=None, initial_state=None, output_final_state=False, use_qk_l2norm_in_kernel=False,
    cu_seqlens=None,
):  # fmt: skip
    if use_qk_l2norm_in_kernel:
        q, k = l2norm(q), l2norm(k)
    q = q * (q.shape[-1] ** -0.5 if scale is None else scale)
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k))
    outputs, finals = [v[:, :0]], []
    for number, (start, end) in enumerate(pairwise([0, q.shape[1]] if cu_seqlens is None else cu_seqlens.tolist())):
        state = q.new_zeros(len(q), *q.shape[2:], v.shape[3])
        if initial_state is not None:
            state = initial_state if cu_seqlens is None else initial_state[number : number + 1]
        for t in range(start, end):
            state = state * g[:, t, :, None, None].exp()
            error = v[:, t] - torch.einsum("bhk,bhkv->bhv", k[:, t], state)
            state = state + torch.einsum("bhk,bhv->bhkv", k[:, t], error * beta[:, t, :, None])
            outputs.append(torch.einsum("bhk,bhkv->bhv", q[:, t], state)[:, None])
        finals.append(state)
    return torch.cat(outputs, 1), torch.cat(finals) if output_final_state else None


def gdn_preview(
    qkv, g, conv_weight, conv_state, state, conv_right, logit_scale, history_bias, history_c, valid=None,
    decay_history=True,
):  # fmt: skip
    (batch, tokens, channels), (_, heads, key_size, value_size) = qkv.shape, state.shape
    valid = torch.ones(batch, tokens, dtype=torch.bool) if valid is None else valid
    u, reach, keys = qkv * valid[..., None], conv_state.shape[2], (channels - heads * value_size) // 2
    mixed = causal_conv(torch.cat([conv_state, u.mT], 2), conv_weight)[..., reach:].mT
    for distance, tap in enumerate(conv_right.view(channels, reach).T, 1):
        mixed = mixed + tap * F.pad(u, (0, 0, 0, distance))[:, distance:]
    q, k, v = F.silu(mixed).split([keys, keys, heads * value_size], 2)
    q, k = (l2norm(x.unflatten(2, (-1, key_size))).repeat_interleave(heads * key_size // keys, 2) for x in (q, k))
    scores = torch.einsum("h,bthk,bshk->bths", logit_scale, q, k).masked_fill(~valid[:, None, None], -torch.inf)
    history = history_bias + history_c * (valid.sum(1).clamp(min=1).to(q.dtype) / 32).log()[:, None]
    p = torch.cat([scores, history[:, None, :, None].expand(-1, tokens, -1, 1)], 3).softmax(3)
    recalled = torch.einsum("bthk,bhkv->bthv", q, state) * key_size**-0.5 * (g.exp()[..., None] if decay_history else 1)
    y = torch.einsum("bths,bshv->bthv", p[..., :-1], v.unflatten(2, (heads, value_size))) + p[..., -1:] * recalled
    return y * valid[..., None, None]


def assert_near(actual, expected, tolerance, label=""):
    assert actual.shape == expected.shape, label
    error, size = (actual.double() - expected.double()).norm().item(), expected.double().norm().item()
    assert error <= tolerance * size, f"{label}: an error of {error:.3g} in {size:.3g}"


def check(op, tensors, wanted=None, slack=1, **options):
    """Compares an op's results, and the `wanted` gradients of `tensors`, with its naive form's in float64."""
    wanted = list(tensors) if wanted is None else wanted
    before = {name: x.clone() for name, x in tensors.items()}
    naive, sides = globals()[op.__name__.removesuffix(".default")], []
    for function, widen in ((op, torch.Tensor.detach), (naive, lambda x: x.detach().double())):
        leaves = {name: widen(x).requires_grad_(name in wanted) for name, x in tensors.items()}
        results = function(**leaves, **options)
        results = [y for y in (results if isinstance(results, tuple) else [results]) if y is not None]
        if not sides:
            seeds = [torch.randn_like(y) for y in results]
        total = sum((y * seed.to(y.dtype)).sum() for y, seed in zip(results, seeds, strict=True))
        inputs = [leaves[name] for name in wanted]
        sides.append([*results, *(torch.autograd.grad(total, inputs, materialize_grads=True) if inputs else ())])
    for label, actual, expected in zip([*range(len(seeds)), *wanted], *sides, strict=True):
        assert_near(actual, expected, slack * TOLERANCE[actual.dtype], label)
    assert all(torch.equal(x, before[name]) for name, x in tensors.items())
    return sides[0]


def ops_run_by(function):
    """The names under `tensorlift::` that PyTorch's profiler sees."""
    with torch.profiler.profile() as profile:
        function()
    return {x.name.removeprefix("tensorlift::") for x in profile.events() if x.name.startswith("tensorlift::")}


def received_experts(x, expert_ids, gate, up, down, expert_start=0):
    gate, up, down = (cube[expert_ids - expert_start] for cube in (gate, up, down))
    activated = F.silu(torch.einsum("nh,nih->ni", x, gate)) * torch.einsum("nh,nih->ni", x, up)
    return torch.einsum("ni,nhi->nh", activated, down)


def combine_rows(rows, places, weights=None):
    return (rows[places] if weights is None else rows[places] * weights[..., None]).sum(1)


def spread_rows(x, places):
    return x.repeat_interleave(places.shape[1], 0)[places.flatten().argsort()]
