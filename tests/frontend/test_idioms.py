"""Linear layers, embeddings, RoPE, attention and generic lowering, under `lift`."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tensorlift
from tensorlift import Mask, TensorliftError
from tests.support import checked_lift, randn, titled


@pytest.mark.parametrize(
    "linear",
    [
        F.linear,
        lambda x, w, b: x @ w.T + b,
        lambda x, w, b: b + torch.einsum("bti,oi->bto", x, w),
        lambda x, w, b: torch.einsum("...i,oi->...o", x, w) + b[None, None],
        lambda x, w, b: torch.addmm(b, x.view(-1, 40), w.t()).view(2, 3, 50),
    ],
)
def test_linear(linear):
    program = checked_lift(linear, randn(2, 3, 40), randn(50, 40), randn(50))
    (spec,) = titled(program, "Linear")
    assert (spec.weight, spec.bias) == program.inputs[1:]


@pytest.mark.parametrize("lookup", [F.embedding, lambda ids, table: table[ids], lambda i, t: t.index_select(0, i[0])])
def test_embedding(lookup):
    assert len(titled(checked_lift(lookup, torch.tensor([[3, 0, 29]]), randn(30, 5)), "Embedding")) == 1


def test_logsumexp_of_infinite_rows():
    x = torch.tensor([[-math.inf, -math.inf], [-math.inf, 1], [math.inf, 1]])
    checked_lift(lambda x: x.logsumexp(-1).sigmoid(), x)


def test_a_modules_parameters_keep_their_names():
    program = checked_lift(nn.Sequential(nn.LayerNorm(6), nn.Linear(6, 3)), randn(2, 6))
    assert [(spec.title, spec.weight.name) for spec in program.specs] == [
        ("LayerNorm", "0.weight"),
        ("Linear", "1.weight"),
    ]


def rotate_half(x, cos, sin):
    a, b = x.chunk(2, -1)
    return x * torch.cat([cos, cos], -1) + torch.cat([-b, a], -1) * torch.cat([sin, sin], -1)


def halves(x, cos, sin):
    a, b = x[..., :4], x[..., 4:]
    return torch.cat([a * cos - sin * b, a * sin + b * cos], -1)


def rotate_every_two(x, cos, sin):
    turned = torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
    return turned * sin.repeat_interleave(2, -1) + x * cos.repeat_interleave(2, -1)


def pairs(x, cos, sin):
    a, b = x.unflatten(-1, (-1, 2)).unbind(-1)
    return torch.stack([a * cos - b * sin, b * cos + a * sin], -1).flatten(-2)


def complex_numbers(x, cos, sin):
    turns = torch.view_as_complex(torch.stack([cos, sin], -1))
    return torch.view_as_real(torch.view_as_complex(x.reshape(2, 5, -1, 2)) * turns).flatten(-2)


def partial(x, cos, sin):
    return torch.cat([rotate_half(x[..., :4], cos[:, :2], sin[:, :2]), x[..., 4:]], -1)


ROPE_INPUTS = randn(2, 5, 8), randn(5, 4, seed=1), randn(5, 4, seed=2)


@pytest.mark.parametrize("rope", [rotate_half, halves, partial, rotate_every_two, pairs, complex_numbers])
def test_rope(rope):
    (spec,) = titled(checked_lift(rope, *ROPE_INPUTS), "Rope")
    assert spec.interleaved == (rope in (rotate_every_two, pairs, complex_numbers))


def test_a_rotation_with_the_wrong_sign_is_no_rope():
    program = checked_lift(
        lambda x, c, s: x * c + torch.cat([x[..., 2:], x[..., :2]], -1) * s, *[randn(5, 4, seed=n) for n in range(3)]
    )
    assert not titled(program, "Rope")
    assert program.refusals[0].nearest == "RopeSpec"


LATER = torch.ones(9, 9, dtype=torch.bool).triu(1)
AGO = torch.arange(9)[:, None] - torch.arange(9)


def repeated(x):
    return x.repeat_interleave(3, dim=1)


def by_hand(change):
    return lambda q, k, v: change(q @ repeated(k).transpose(2, 3) / math.sqrt(8)).softmax(-1) @ repeated(v)


def grouped_einsum(q, k, v):
    scores = torch.einsum("bhgid,bhjd->bhgij", q.unflatten(1, (2, 3)) * 8**-0.5, k)
    return torch.einsum("bhgij,bhjd->bhgid", scores.masked_fill(LATER, -1e9).softmax(-1), v)


def batched(q, k, v):
    scores = torch.bmm(q.flatten(0, 1), repeated(k).flatten(0, 1).mT).view(2, 6, 9, 9) * 8**-0.5
    return torch.bmm(torch.where(~LATER, scores, -math.inf).softmax(-1).view(12, 9, 9), repeated(v).flatten(0, 1))


ATTENTION_INPUTS = randn(2, 6, 9, 8), randn(2, 2, 9, 8, seed=1), randn(2, 2, 9, 5, seed=2)


@pytest.mark.parametrize(
    ("attention", "mask", "softcap"),
    [
        (lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True), Mask(True), None),
        (lambda q, k, v: F.scaled_dot_product_attention(q, repeated(k), repeated(v), ~LATER), Mask(True), None),
        (grouped_einsum, Mask(True), None),
        (batched, Mask(True), None),
        (by_hand(lambda s: s), Mask(), None),
        (by_hand(lambda s: s + torch.full((9, 9), -math.inf).triu(1)), Mask(True), None),
        (by_hand(lambda s: s.masked_fill_(LATER | (AGO >= 4), torch.finfo().min)), Mask(True, window=4), None),
        (
            by_hand(lambda s: s.masked_fill(LATER | (torch.arange(9)[:, None] % 4 < AGO), -1e9)),
            Mask(True, chunk=4),
            None,
        ),
        (by_hand(lambda s: (2 * torch.tanh(s / 2)).masked_fill(LATER, -math.inf)), Mask(True), 2),
    ],
)
def test_attention(attention, mask, softcap):
    (spec,) = titled(checked_lift(attention, *ATTENTION_INPUTS), "Attention")
    assert (spec.group, spec.mask, spec.softcap) == (3, mask, softcap)
    assert spec.scale == pytest.approx(8**-0.5)


def test_keys_may_be_the_values():
    def attention(q, shared):
        return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, shared, shared)), is_causal=True)

    (spec,) = titled(checked_lift(attention, randn(1, 9, 2, 8), randn(1, 9, 2, 8, seed=1)), "Attention")
    assert spec.k == spec.v


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda s: s - 0.1 * AGO, "adds a bias"),
        (lambda s: s.masked_fill(LATER, 0), "adds a bias"),
        (lambda s: s.masked_fill(LATER, -100), "adds a bias"),
        (lambda s: s.masked_fill(LATER.T, -math.inf), "none of causal"),
        (lambda s: s.masked_fill(AGO <= 0, -1e9), "none of causal"),
        (lambda s: torch.tanh(s.masked_fill(LATER, -math.inf)), "no scale, soft cap or fixed mask"),
        (lambda s: s.relu(), "no scale, soft cap or fixed mask"),
    ],
)
def test_other_scores_are_refused(change, reason):
    program = tensorlift.lift(by_hand(change), *ATTENTION_INPUTS)
    assert not titled(program, "Attention")
    assert any(reason in refusal.reason for refusal in program.refusals)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.gelu(x) + F.gelu(x, approximate="tanh") + F.softplus(3 * x, 2, 4) + F.relu(x) ** 2,
        lambda x: F.elu(x) + F.leaky_relu(x, 0.2) + F.hardtanh(x) + F.mish(x) + F.hardswish(x),
        lambda x: torch.add(x, x.abs().sqrt(), alpha=3) - torch.rsub(x, 2, alpha=0.5) + 2**x,
        lambda x: torch.where((x > 0) & ~(x >= 1) | (x == x.amin()), x.clamp(-0.2, 0.7), x.max(x * 3)),
        lambda x: x.var(1) + x.var(1, unbiased=False) + x.std(1) + x.norm(p=1, dim=1) + x.mean((0, 1)),
        lambda x: F.pad(x, (1, 2, 0, 1), value=3.0).flip(1).roll(2, -1).repeat(1, 2, 1)[:, -5::2].movedim(0, 2),
        lambda x: torch.stack(x.split([1, 1, 2], 1)[:2], 2).squeeze(1)[..., [4, 0, -1]].tril(),
        lambda x: torch.einsum("abc,abc->ab", x, x) + torch.einsum("abc->ba", x).T + x @ x[0, 0],
        lambda x: x + torch.ones_like(x) * 2 + x.new_zeros(5) + torch.linspace(0, 1, 5).type_as(x),
        lambda x: F.glu(x[..., :4]) + x.half().float()[..., :2],
    ],
)
def test_the_rest_is_lowered_generically(function):
    assert not titled(checked_lift(function, randn(3, 4, 5)), "Unlowered")


def test_a_write_through_a_view_reaches_its_base():
    def function(x):
        y = x + 1
        y[:, 1].mul_(3)
        y[0] = x[2]
        return y

    checked_lift(function, randn(3, 4))


@pytest.mark.parametrize(
    ("function", "op"),
    [
        (lambda x: x.cumsum(0) + 1, "cumsum"),
        (lambda x: x.sort().values, "sort"),
        (lambda x: x.max(0).indices, "max"),
        (lambda x: x.view(torch.int32), "view"),
        (lambda x: x.long(), "to"),
        (lambda x: torch.div(x, 2, rounding_mode="floor"), "div"),
        (lambda x: F.dropout(x, 0.5), "dropout"),
        (lambda x: x.nonzero() + 1, "nonzero"),
    ],
)
def test_an_op_without_a_lowering_is_refused_at_its_line(function, op):
    program = tensorlift.lift(function, randn(3, 4))
    (refusal,) = program.refusals
    assert op in refusal.reason and op in titled(program, "Unlowered")[0].op
    assert refusal.location == f"test_idioms.py:{function.__code__.co_firstlineno}"


def test_bad_arguments():
    with pytest.raises(TensorliftError, match="example 0 is list"):
        tensorlift.lift(torch.exp, [1.0])
    with pytest.raises(tensorlift.RefusedError, match=r"test_idioms.py:\d+ .* depend on the values"):
        tensorlift.lift(lambda x: x if x.sum() > 0 else -x, randn(3))
