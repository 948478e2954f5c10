"""optimize() on single modules: what it takes, what it refuses, and that either way nothing changes."""

import copy
import pickle
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tensorlift
from benchmarks.small_models import perturbed
from tensorlift.pytorch import linear
from tests.pytorch.naive import assert_near, gated_delta, ops_run_by

pytestmark = pytest.mark.usefixtures("fresh_dynamo")
WIDTH = 24


class Norm(nn.Module):
    def __init__(self, eps=1e-2):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(WIDTH)), eps

    def scale(self, x):
        return torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps)

    def forward(self, x):
        return self.weight * (x.float() * self.scale(x.float())).to(x.dtype)


class GateFirst(Norm):
    def forward(self, x, gate=None):
        return super().forward(x if gate is None else x * F.silu(gate))


class L2(nn.Module):
    def forward(self, x):
        return x * torch.rsqrt((x * x).sum(-1, keepdim=True) + 0.1)


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.both, self.act, self.down = nn.Linear(WIDTH, 80), nn.SiLU(), nn.Linear(40, WIDTH)

    def forward(self, x):
        up, gate = self.both(x).chunk(2, -1)
        return self.down(up * self.act(gate))


class Detached(Norm):
    def scale(self, x):
        return super().scale(x).detach()


class EpsOutside(Norm):
    def scale(self, x):
        return 1 / (x.pow(2).mean(-1, keepdim=True).sqrt() + self.eps)


class OtherWhenLong(Norm):
    def forward(self, x):
        return super().forward(x) if x.shape[-2] < 9 else x * self.weight


class OtherInTraining(Norm):
    def forward(self, x):
        return super().forward(x) * (2 if self.training else 1)


class Remembers(Norm):
    def forward(self, x):
        self.seen = x
        return super().forward(x)


class Collects(Norm):
    def __init__(self):
        super().__init__()
        self.seen = []

    def forward(self, x):
        self.seen.append(len(self.seen))
        return super().forward(x)


class ClampsInTraining(Norm):
    def forward(self, x):
        return super().forward(x.clamp(-50, 50) if self.training else x)


class Wide(Norm):
    def forward(self, x):
        return self.weight * (x * self.scale(x.double())).float()


class InPlace(Norm):
    def forward(self, x):
        return self.weight * x.mul_(self.scale(x.clone()))


class SkipsItsProjection(Mlp):
    def forward(self, x):
        up, gate = F.linear(x, self.both.weight).chunk(2, -1)
        return self.down(up * self.act(gate))


class ThirdAxis(Norm):
    def scale(self, x):
        return torch.rsqrt(x.pow(2).mean(2, keepdim=True) + self.eps)


def compare(module, *inputs, optimised=None, tolerance=1e-5):
    """Returns the ops that ran."""
    sides = []

    def run(side):
        leaves = [x.detach().requires_grad_() for x in inputs]
        y = side(*(x.clone() for x in leaves))
        total = (y * torch.arange(y.numel()).view(y.shape).sin()).sum()
        sides.append([y, *torch.autograd.grad(total, [*leaves, *side.parameters()], materialize_grads=True)])

    optimised = optimised or tensorlift.optimize(copy.deepcopy(perturbed(module)))
    ops = ops_run_by(lambda: run(optimised))
    run(module)
    for actual, expected in zip(*sides, strict=True):
        assert actual.dtype == expected.dtype
        assert_near(actual, expected, tolerance)
    return {op for op in ops if not op.endswith("backward")} - {"linear"}


@pytest.mark.parametrize("shape", [(7, WIDTH), (2, 9, WIDTH), (2, 3, 0, WIDTH)])
@pytest.mark.parametrize(
    ("make", "inputs", "expected"),
    [
        (Norm, 1, {"rms_norm"}),
        (lambda: nn.RMSNorm(WIDTH, 0.1), 1, {"rms_norm"}),
        (GateFirst, 2, {"rms_norm", "swiglu"}),
        (L2, 1, {"l2norm"}),
        (Mlp, 1, {"swiglu"}),
    ],
)
def test_a_small_module_runs_on_ops(make, inputs, expected, shape):
    assert compare(make(), *torch.randn(inputs, *shape)) == expected


@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_result_types_are_the_modules(weights, dtype):
    assert compare(Norm().to(weights), torch.randn(9, WIDTH, dtype=dtype), tolerance=2**-7) == {"rms_norm"}


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        (Detached, "gradients"),
        (EpsOutside, "outside the square root"),
        (OtherWhenLong, "branches"),
        (OtherInTraining, "in training"),
        (Remembers, "its own attributes"),
        (Collects, "its own attributes"),
        (ClampsInTraining, "in training"),
        (Wide, "float64"),
        (InPlace, "gradients or inputs"),
        (SkipsItsProjection, "a projection's weight"),
    ],
)
def test_a_lookalike_is_refused_with_its_reason(kind, reason):
    assert compare(kind(), torch.randn(2, 9, WIDTH)) == set()
    ((location, what),) = tensorlift.report().refused
    assert location.startswith("test_optimize_modules.py:")
    assert reason in what


@pytest.mark.parametrize(
    ("kind", "change", "shape", "reason"),
    [
        (Norm, lambda x: setattr(x, "eps", 3.0), (5, WIDTH), "`eps` has changed"),
        (Norm, lambda x: x.double(), (5, WIDTH), "mix of types"),
        (Norm, lambda x: x, (5, 1), "shapes"),
        (ThirdAxis, lambda x: x, (2, 3, 5, WIDTH), "shapes"),
        (GateFirst, lambda x: x, (5, WIDTH), "2 positional tensors"),
        (Mlp, lambda x: setattr(x, "act", nn.GELU()), (5, WIDTH), "`act` was replaced"),
        (Mlp, lambda x: x.act.register_forward_hook(lambda *call: -call[2]), (5, WIDTH), "has hooks"),
    ],
)
def test_what_a_rewrite_does_not_cover_goes_to_pytorch_aloud(kind, change, shape, reason):
    module = kind()
    optimised = tensorlift.optimize(copy.deepcopy(module))
    change(module), change(optimised)
    with pytest.warns(UserWarning, match=reason):
        assert compare(module, torch.randn(shape), optimised=optimised) == set()


def test_a_spec_without_an_op_stays_with_pytorch():
    assert compare(nn.LayerNorm(WIDTH, bias=False), torch.randn(5, WIDTH)) == set()
    assert not tensorlift.report().refused


def test_a_function_that_is_swapped_later_is_seen():
    module = Mlp()
    del module.act
    module.act = F.silu
    optimised = tensorlift.optimize(copy.deepcopy(module))
    module.act = optimised.act = F.gelu
    with pytest.warns(UserWarning, match="`act` has changed"):
        assert compare(module, torch.randn(5, WIDTH), optimised=optimised) == set()


def test_odd_modules_are_left_as_they_are():
    class Tupled(Norm):
        def forward(self, x):
            return (super().forward(x),)

    model = tensorlift.optimize(nn.Sequential(nn.LazyLinear(WIDTH), Collects(), Tupled()))
    assert model[1].seen == []
    assert type(model(torch.ones(2, 3))) is tuple


def test_torch_func_goes_to_pytorch_aloud():
    module, x = Norm(), torch.randn(5, WIDTH)
    optimised = tensorlift.optimize(copy.deepcopy(module))
    with pytest.warns(UserWarning, match=r"torch\.func"):
        assert torch.equal(*(torch.func.grad(lambda x, side=side: side(x).sum())(x) for side in (module, optimised)))
    with pytest.raises(tensorlift.TensorliftError, match=r"`x` is inside a torch\.func transform"):
        torch.func.grad(lambda x: tensorlift.ops.rms_norm(x).sum())(x)


def test_lift_sees_the_original_code():
    module, x = nn.Sequential(Norm(), Mlp()), torch.randn(5, WIDTH)
    assert tensorlift.lift(tensorlift.optimize(copy.deepcopy(module)), x).specs == tensorlift.lift(module, x).specs


def test_modules_of_one_class_keep_their_own_settings():
    assert compare(nn.Sequential(Norm(1.0), nn.Tanh(), Norm(1e-3)), torch.randn(5, WIDTH)) == {"rms_norm"}


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_has_its_own_weights(duplicate):
    first = tensorlift.optimize(nn.Sequential(Norm(), Mlp()))
    second, plain = perturbed(duplicate(first)), nn.Sequential(Norm(), Mlp())
    plain.load_state_dict(second.state_dict())
    assert compare(plain, torch.randn(5, WIDTH), optimised=second) == {"rms_norm", "swiglu"}


def test_modules_that_the_first_release_pickled_still_run_on_ops():
    """The file is a `torch.save` of Norm, GateFirst, L2 and Mlp after that release's `optimize`."""
    stored = torch.load(Path(__file__).with_name("released_optimized.pt"), weights_only=False)
    expected = [(1, {"rms_norm"}), (2, {"rms_norm", "swiglu"}), (1, {"l2norm"}), (1, {"swiglu"})]
    for optimised, (inputs, ops) in zip(stored, expected, strict=True):
        plain = type(optimised)()
        plain.load_state_dict(optimised.state_dict())
        assert compare(plain, *torch.randn(inputs, 5, WIDTH), optimised=optimised) == ops


def test_the_callers_modes_and_random_numbers_are_left_alone():
    module, before = Mlp(), torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
        assert tensorlift.optimize(tensorlift.optimize(module)) is module
    assert torch.equal(torch.get_rng_state(), before)
    assert [what for _, what in tensorlift.report().replaced.elements() if what != "linear"] == ["swiglu"]


@pytest.mark.parametrize("autocast", [False, True])
def test_linear_layers_run_on_our_kernel_in_the_types_where_pytorch_is_slow(monkeypatch, autocast):
    layer, x = nn.Linear(70, 90), torch.randn(33, 70)
    for slow, expected in (({torch.float16}, set()), ({torch.bfloat16, torch.float32}, {"linear"})):
        monkeypatch.setattr(linear, "SLOW_TYPES", slow)
        optimised = tensorlift.optimize(copy.deepcopy(layer))
        with torch.autocast("cpu", enabled=autocast):
            compare(layer, x, optimised=optimised, tolerance=2**-7 if autocast else 1e-5)
            assert ops_run_by(lambda: optimised(x)) == expected  # noqa: B023


def own_rule(q, k, v, g, beta, output_final_state=False):
    return gated_delta(q, k, v, g, beta)


def test_a_delta_rule_without_a_seam_is_pointed_out():
    class Layer(nn.Module):
        def forward(self, *inputs):
            return own_rule(*inputs)

    with pytest.warns(UserWarning, match=r"call tensorlift\.ops\.gated_delta"):
        tensorlift.optimize(Layer())


def test_only_a_module_is_taken():
    with pytest.raises(tensorlift.TensorliftError, match=r"`model` must be a torch\.nn\.Module, not str"):
        tensorlift.optimize("gpt2")
