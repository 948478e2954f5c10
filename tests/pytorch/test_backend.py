"""The torch.compile backend on small functions: what it takes, what it refuses, and that either way nothing changes."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import tensorlift
from tensorlift.frontend.rules import norms
from tensorlift.pytorch.backend import idioms
from tests.pytorch.naive import assert_near

pytestmark = pytest.mark.usefixtures("fresh_dynamo")


def rms(x, eps=1e-6):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)


def outcome(function, inputs):
    leaves = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    results = function(*(x.clone() for x in leaves))
    results = results if isinstance(results, tuple) else (results,)
    total = sum((y * torch.arange(y.numel()).view(y.shape).sin()).sum() for y in results)
    return results, torch.autograd.grad(total, [x for x in leaves if x.requires_grad], materialize_grads=True)


def compare(function, *calls, tolerance=1e-5, **options):
    """Returns the ops that were recognised, and the reasons for refusals."""
    compiled = torch.compile(function, backend="tensorlift", fullgraph=True, **options)
    for inputs in calls:
        (results, gradients), (expected, expected_gradients) = outcome(compiled, inputs), outcome(function, inputs)
        assert [(y.dtype, y.stride()) for y in results] == [(y.dtype, y.stride()) for y in expected]
        for actual, wanted in zip((*results, *gradients), (*expected, *expected_gradients), strict=True):
            assert_near(actual, wanted, tolerance)
    report = tensorlift.report()
    ops = sorted(what for _, what in report.replaced.elements() if what != "linear")
    return ops, " ".join(what for _, what in report.refused)


def tensors(*shapes, dtype=torch.float32):
    return [torch.randn(shape).to(dtype) for shape in shapes]


def conv(x, weight, bias=None, padding=3):
    return F.conv1d(x, weight, bias, padding=padding, groups=x.shape[1])


def by_hand(x):
    weights = (x - x.max(1, keepdim=True).values.detach()).exp()
    return weights / weights.sum(1, keepdim=True)


def with_its_parts(x, up):
    activated = F.silu(x)
    return activated * up, activated.cos()


def under_autocast(x, weight):
    with torch.autocast("cpu"):
        return F.silu(F.linear(x, weight)) * F.linear(x, -weight)


ROWS, CHANNELS = (2, 5, 24), (2, 6, 11)
IDIOMS = {
    "rms": (rms, [ROWS], ["rms_norm"]),
    "weighted": (lambda x, w: w * rms(x, 1e-2), [ROWS, (24,)], ["rms_norm"]),
    "offset": (lambda x, w: rms(x.float()) * (1 + w.float()), [ROWS, (24,)], ["rms_norm"]),
    "functional": (lambda x, w: F.rms_norm(x, [24], w, 1e-3), [ROWS, (24,)], ["rms_norm"]),
    "channels": (lambda x, w: x / (x * x).mean(1, True).add(0.1).sqrt() * w[:, None], [CHANNELS, (6,)], ["rms_norm"]),
    "a weight per row": (lambda x, w: rms(x) * w[:, None], [ROWS, (5,)], ["rms_norm"]),
    "a strided slice": (lambda x: rms(x[..., 8:16]), [ROWS], ["rms_norm"]),
    "transposed": (lambda x: rms(x.transpose(0, 1)).transpose(0, 1).view(-1), [ROWS], ["rms_norm"]),
    "l2": (lambda x: x * torch.rsqrt((x * x).sum(-1, keepdim=True) + 0.5), [ROWS], ["l2norm"]),
    "softmax": (lambda x: x.mT.softmax(-1).view(-1), [ROWS], ["softmax"]),
    "softmax by hand": (by_hand, [ROWS], ["softmax"]),
    "swiglu": (lambda g, u: g * g.sigmoid() * u, [ROWS, ROWS], ["swiglu"]),
    "gate and up swapped": (lambda g, u: g * u.sigmoid() * u, [ROWS, ROWS], ["swiglu"]),
    "chunks": (lambda x: F.silu(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1], [ROWS], ["swiglu"]),
    "a part is read too": (with_its_parts, [ROWS, ROWS], ["swiglu"]),
    "gated norm": (lambda x, z: rms(x) * F.silu(z), [ROWS, ROWS], ["rms_norm", "swiglu"]),
    "conv": (lambda x, w: conv(x, w)[..., : x.shape[2]] * 2, [CHANNELS, (6, 1, 4)], ["causal_conv"]),
    "padded conv": (lambda x, w: conv(F.pad(x, (3, 0)), w[:, None], padding=0), [CHANNELS, (6, 4)], ["causal_conv"]),
    "activated conv": (lambda *x: F.silu(conv(*x))[..., :-3] * 2, [CHANNELS, (6, 1, 4), (6,)], ["causal_conv"]),
    "checkpoint": (lambda x: checkpoint(rms, x, use_reentrant=False), [ROWS], ["rms_norm"]),
    "layer norm": (lambda x: F.layer_norm(x, [24]), [ROWS], []),
    "log softmax": (lambda x: x.log_softmax(-1), [ROWS], []),
}


@pytest.mark.parametrize("name", IDIOMS)
def test_an_idiom_becomes_its_op(name):
    function, shapes, expected = IDIOMS[name]
    assert compare(function, tensors(*shapes)) == (expected, "")


def test_a_spec_without_an_op_stays_with_pytorch(monkeypatch):
    monkeypatch.setattr(idioms, "_ROW_RULES", [norms.layer_norm])
    assert compare(lambda x: F.layer_norm(x, [24]), tensors(ROWS)) == ([], "")


@pytest.mark.parametrize("dtypes", [("bfloat16", "bfloat16"), ("bfloat16", "float32"), ("float32", "bfloat16")])
def test_types_are_kept(dtypes):
    x, weight = (y.to(getattr(torch, dtype)) for y, dtype in zip(tensors(ROWS, (24,)), dtypes, strict=True))
    assert compare(lambda x, w: w * rms(x.float()).type_as(w), [x, weight], tolerance=2**-7) == (["rms_norm"], "")


def test_a_wide_result_is_not_rounded():
    x = tensors(ROWS, dtype=torch.bfloat16)[0]
    assert_near(torch.compile(lambda x: rms(x.float()), backend="tensorlift")(x), rms(x.double()), 1e-6)


def test_autocast():
    assert compare(under_autocast, tensors(ROWS, (40, 24)), tolerance=2**-6) == (["swiglu"], "")


def scaled_in_between(x):
    scale = torch.rsqrt(x.pow(2).mean(-1, keepdim=True).detach() + 1e-6)
    return x.mul_(2) * scale


def changed_through_a_view(x):
    squares = (x + 0).square()
    squares[0].zero_()
    return (x + 0) * torch.rsqrt(squares.mean(-1, keepdim=True) + 1e-2)


def without_gradient(x):
    with torch.no_grad():
        scale = torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)
    return x * scale


def changed_later(x):
    weights = x.exp()
    return (weights / weights.sum(-1, keepdim=True)).add_(1)


def hooked(g, u):
    activated = F.silu(g)
    y = activated * u
    activated.register_hook(lambda gradient: 3 * gradient)
    return y


LOOKALIKES = {
    "eps outside": (lambda x: x / (x.pow(2).mean(-1, keepdim=True).sqrt() + 0.1), "outside the square root"),
    "normalize": (lambda x: F.normalize(x, dim=-1), "a floor on the norm"),
    "quick gelu": (lambda x: x * (1.702 * x).sigmoid() * x.cos(), "argument is scaled"),
    "detached": (lambda x: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6).detach(), ""),
    "detached by .data": (lambda x: x * torch.rsqrt(x.data.pow(2).mean(-1, keepdim=True) + 1e-6), ""),
    "no_grad": (without_gradient, ""),
    "written in between": (scaled_in_between, ""),
    "written through a view": (changed_through_a_view, ""),
    "written later": (changed_later, "changed in place"),
    "hooked": (lambda x: hooked(x, x.cos()), "handed on"),
    "float64": (lambda x: rms(x.double()).float(), "float64"),
    "rounded": (lambda x: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True).bfloat16().float() + 1e-6), "rounds"),
    "a conv that looks ahead": (lambda x: conv(x, x[0, :, None, :4])[..., 1:25] * 2, ""),
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_a_lookalike_stays_with_pytorch(name):
    function, reason = LOOKALIKES[name]
    ops, reasons = compare(function, tensors(ROWS), tolerance=1e-7)
    assert ops == []
    assert reason in reasons


RESIZED = {
    "a divisor that fits one width": lambda x: x * torch.rsqrt(x.pow(2).sum(-1, keepdim=True) / 24 + 1e-6),
    "a divisor that is another size": lambda x: x * torch.rsqrt(x.pow(2).sum(-1, keepdim=True) / x.shape[0] + 1e-6),
    "a slice that is whole at one width": lambda x: x.exp() / x[:, :24].exp().sum(-1, keepdim=True),
}


@pytest.mark.parametrize("name", RESIZED)
def test_a_match_is_not_reused_at_sizes_where_it_fails(name):
    ops, _ = compare(RESIZED[name], tensors((24, 24)), tensors((24, 40)), tensors((30, 24)), dynamic=True)
    assert ops


def test_a_changing_eps_is_followed():
    compiled, x = torch.compile(rms, backend="tensorlift", dynamic=True), torch.randn(ROWS)
    for eps in (1e-6, 0.5, 2.0):
        assert_near(compiled(x, eps), rms(x, eps), 1e-6)


def test_lengths_share_one_graph():
    def mixer(x, weight):
        return rms(F.silu(conv(x.mT, weight)[..., : x.shape[1]]).mT).softmax(1)

    calls = [tensors((2, tokens, 6), (6, 1, 4)) for tokens in (11, 12, 70)]
    assert compare(mixer, *calls, dynamic=True)[0] == ["causal_conv", "rms_norm", "softmax"]


def test_the_report_names_lines_and_what_is_left():
    def block(x):
        y = F.normalize(x.tanh(), dim=-1)
        return y.softmax(-1)

    torch.compile(block, backend="tensorlift")(torch.randn(ROWS))
    line = block.__code__.co_firstlineno
    assert str(tensorlift.report(clear=True)).splitlines() == [
        "On tensorlift's kernels:",
        f"  test_backend.py:{line + 2}  softmax  ×1",
        "Left to PyTorch:",
        f"  test_backend.py:{line + 1}  not an L2 norm: eps is a floor on the norm, as in F.normalize.  ×1",
        "  tanh ×1, normalize ×1",
    ]
    assert not any(tensorlift.report())
