"""Each seed idiom is found however it is spelled, and no near miss is taken for it."""

import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorlift import Epsilon
from tests.support import checked_lift, randn, titled

one_of = st.sampled_from

squares = one_of(
    [lambda x: x * x, lambda x: x**2, torch.square, lambda x: x.abs().pow(2.0), lambda x: x.clone().mul_(x)]
)
sums = one_of(
    [
        lambda x, axis: x.sum(axis, keepdim=True),
        lambda x, axis: x.sum(axis).unsqueeze(axis),
        lambda x, axis: torch.sum(x, [axis % x.dim()], True),
    ]
)
means = one_of(
    [
        lambda total, x, axis: x.mean(axis, keepdim=True),
        lambda total, x, axis: total(x, axis) / x.shape[axis],
        lambda total, x, axis: (1 / x.shape[axis]) * total(x, axis),
        lambda total, x, axis: total(x / x.shape[axis], axis),
    ]
)
additions = one_of(
    [lambda a, b: a + b, lambda a, b: b + a, lambda a, b: a - -b, lambda a, b: a + torch.tensor(b, dtype=torch.float64)]
)
over_roots = one_of(
    [
        lambda x, s: x * torch.rsqrt(s),
        lambda x, s: s.rsqrt() * x,
        lambda x, s: x / s.sqrt(),
        lambda x, s: x * s**-0.5,
        lambda x, s: x / s.pow(0.5).expand_as(x),
        lambda x, s: x * (1 / torch.sqrt(s)),
        lambda x, s: x * s.reciprocal().sqrt(),
        lambda x, s: x.clone().div_(s.sqrt_()),
    ]
)
sigmoids = one_of([torch.sigmoid, lambda g: 1 / (1 + torch.exp(-g)), lambda g: ((g * -1).exp() + 1).reciprocal()])
products = one_of(
    [
        lambda a, b, c: a * b * c,
        lambda a, b, c: a * (b * c),
        lambda a, b, c: c * a * b,
        lambda a, b, c: (b * a).mul_(c),
    ]
)
shapes = one_of([(7,), (3, 10), (2, 5, 33)])
axes = one_of([-1, -1, 0])
epsilons = one_of([1e-5, 1e-6, 1e-12, 0.25])


@settings(max_examples=25)
@given(sigmoids, products, shapes, st.booleans())
def test_swiglu(sigmoid, product, shape, in_bfloat16):
    def function(gate, up):
        return product(gate.float(), sigmoid(gate.float()), up).to(gate.dtype)

    inputs = [randn(*shape, seed=seed).to(torch.bfloat16 if in_bfloat16 else torch.float32) for seed in (0, 1)]
    program = checked_lift(function, *inputs, tolerance=1e-2 if in_bfloat16 else 1e-5)
    (spec,) = program.specs
    assert (spec.title, spec.total, spec.gate, spec.up) == ("SwiGlu", inputs[0].numel(), *program.inputs)
    assert program[spec.y].dtype == program[spec.gate].dtype
    assert not program.refusals


@settings(max_examples=40)
@given(squares, sums, additions, over_roots, shapes, axes, epsilons)
def test_l2_norm(square, total, add, over_root, shape, axis, eps):
    x = randn(*shape)
    program = checked_lift(lambda x: over_root(x, add(total(square(x), axis), eps)), x)
    (spec,) = titled(program, "L2Norm")
    assert (spec.rows, spec.cols, spec.eps) == (x.numel() // shape[axis], shape[axis], Epsilon(eps))
    assert not program.refusals and not titled(program, "Map")


@settings(max_examples=40)
@given(squares, sums, means, additions, over_roots, shapes, epsilons, one_of([None, 0, 1]))
def test_rms_norm(square, total, mean, add, over_root, shape, eps, offset):
    def function(x, weight):
        y = over_root(x, add(mean(total, square(x), -1), eps))
        return y if offset is None else (offset + weight) * y

    program = checked_lift(function, randn(*shape), randn(shape[-1], seed=1))
    (spec,) = program.specs
    assert (spec.title, spec.cols, spec.eps, spec.offset) == ("RmsNorm", shape[-1], Epsilon(eps), offset or 0)
    assert spec.weight == (None if offset is None else program.inputs[1])


def _by_hand(peak, divide):
    def softmax(total, x, axis):
        weights = torch.exp(x - peak(x, axis))
        return divide(weights, total(weights, axis))

    return softmax


softmaxes = one_of(
    [
        lambda total, x, axis: F.softmax(x, dim=axis, dtype=torch.float32),
        lambda total, x, axis: x.log_softmax(axis).exp(),
        lambda total, x, axis: (x - x.logsumexp(axis, keepdim=True)).exp(),
        lambda total, x, axis: x.exp() / total(x.exp(), axis),
    ]
) | st.builds(
    _by_hand,
    one_of([lambda x, axis: x.amax(axis, True), lambda x, axis: x.max(axis)[0].unsqueeze(axis).detach()]),
    one_of([torch.div, lambda a, b: b.reciprocal() * a, lambda a, b: a.div_(b)]),
)


@settings(max_examples=30)
@given(softmaxes, sums, shapes, axes)
def test_softmax(softmax, total, shape, axis):
    program = checked_lift(lambda x: softmax(total, x, axis), randn(*shape))
    (spec,) = titled(program, "Softmax")
    assert (spec.cols, spec.eps) == (shape[axis], None)
    assert not titled(program, "Map")


# Each takes a number near 1, at which some of them would be the idiom.
MUTANTS = {
    "SwiGlu": [
        lambda x, y, c: x * torch.sigmoid(c * x) * y,
        lambda x, y, c: x / (c + torch.exp(-x)) * y,
        lambda x, y, c: x / (1 + c * torch.exp(-x)) * y,
        lambda x, y, c: x * torch.sigmoid(x + (c - 1)) * y,
        lambda x, y, c: x * torch.sigmoid(-x) * y,
        lambda x, y, c: x * torch.sigmoid(x.flip(-1)) * y,
        lambda x, y, c: x * torch.sigmoid(x.T) * y,
        lambda x, y, c: x * torch.tanh(x) * y,
        lambda x, y, c: F.silu(x) + y,
        lambda x, y, c: F.silu(x) * c,
    ],
    "L2Norm": [
        lambda x, y, c: F.normalize(x, dim=-1),
        lambda x, y, c: x / (x.norm(dim=-1, keepdim=True) + 1e-6),
        lambda x, y, c: x * ((x * x).sum(-1, True) + 1e-6) ** (-0.5 * c),
        lambda x, y, c: x * torch.rsqrt((x.abs() ** (2 * c)).sum(-1, True) + 1e-6),
        lambda x, y, c: x * torch.rsqrt((x * x).sum(-1, True) * c + 1e-6),
        lambda x, y, c: x * torch.rsqrt((x * x).sum(-1, True) - 1e-6),
        lambda x, y, c: x * torch.rsqrt((x * x + 1e-6).sum(-1, True)),
        lambda x, y, c: x * torch.rsqrt((x * x).mean(-1, True) + 1e-6),
        lambda x, y, c: x * torch.rsqrt((x * x).sum(-1) + 1e-6),
        lambda x, y, c: x * torch.rsqrt((y * y).sum(-1, True) + 1e-6),
        lambda x, y, c: x * torch.rsqrt((x * x)[:, :-1].sum(-1, True) + 1e-6),
    ],
    "RmsNorm": [
        lambda x, y, c: x * torch.rsqrt((x * x).mean(-1, True) * c + 1e-6),
        lambda x, y, c: x * torch.rsqrt((x * x).sum(-1, True) / 5 + 1e-6),
        lambda x, y, c: x * torch.rsqrt(((x * x).sum(-1, True) + 1e-6) / 6),
        lambda x, y, c: x / ((x * x).mean(-1, True).sqrt() + 1e-6),
        lambda x, y, c: x * torch.rsqrt(x.var(-1, keepdim=True, correction=0) + 1e-6),
        lambda x, y, c: x * torch.rsqrt(x.mean(-1, True) ** 2 + 1e-6),
        lambda x, y, c: x * torch.rsqrt((x * x).mean(-1) + 1e-6),
        lambda x, y, c: F.layer_norm(x, (6,)),
    ],
    "Softmax": [
        lambda x, y, c: x.exp() / (x.exp().sum(-1, True) + (c - 1)),
        lambda x, y, c: x.exp() / (c * x).exp().sum(-1, True),
        lambda x, y, c: x.exp() / x.exp().sum(-1),
        lambda x, y, c: x.exp() / x.exp().mean(-1, True),
        lambda x, y, c: x.exp() / y.exp().sum(-1, True),
        lambda x, y, c: (x - x.amax(-1, True)).exp() / x.exp().sum(-1, True),
        lambda x, y, c: x.log_softmax(-1),
    ],
}


@settings(max_examples=3)
@given(one_of([1.702, 1.0001, 0.99999, 2.0]))
def test_near_misses_are_not_taken_for_the_idiom(factor):
    for title, mutants in MUTANTS.items():
        for number, mutant in enumerate(mutants):
            program = checked_lift(lambda x, y, mutant=mutant: mutant(x, y, factor), randn(6, 6), randn(6, 6, seed=1))
            assert not titled(program, title), f"{title} mutant {number}"
