"""Fusions that other compilers have got wrong."""

import itertools
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import tensorlift
from tensorlift import Epsilon, Mask
from tensorlift.frontend import recognise
from tensorlift.frontend.matcher import row_sum, scalars, variables
from tensorlift.frontend.ops import sqrt
from tensorlift.frontend.probe import Prober, _Probe
from tensorlift.frontend.rule import rule
from tests.support import checked_lift, randn, titled


def l2(x, eps=1e-6):
    return x * torch.rsqrt((x * x).sum(-1, keepdim=True) + eps)


class OnRows(torch.nn.Module):
    """Makes a model of a function of rows, so that it runs on native kernels."""

    def __init__(self, function, rows, *parameters):
        super().__init__()
        self.function, self.rows = function, torch.nn.Parameter(rows)
        self.others = torch.nn.ParameterList(parameters)

    def forward(self, ids):
        return self.function(self.rows[ids], *self.others)

    def native(self):
        return tensorlift.load(self, context=16).sequence().commit(range(len(self.rows)), all_logits=True)


@pytest.mark.parametrize("eps", [1e-5, 1e-6])
@pytest.mark.parametrize("norm", [l2, lambda x, eps: F.rms_norm(x, (128,), eps=eps)])
def test_eps_is_kept_where_it_was(norm, eps):
    rows = randn(4, 128) * torch.tensor([1, 1e-3, 1e-4, 0])[:, None]
    (spec,) = checked_lift(lambda x: norm(x, eps), rows).specs
    assert spec.eps == Epsilon(eps)
    np.testing.assert_allclose(OnRows(lambda x: norm(x, eps), rows).native(), norm(rows.double(), eps), rtol=1e-5)


@pytest.mark.parametrize("offset", [0, 1])
def test_the_offset_is_added_in_float32(offset):
    def norm(x, weight):
        return F.rms_norm(x.float(), (2,), eps=1e-6) * (offset + weight.float())

    rows, weight = randn(3, 2).bfloat16(), torch.tensor([0, 0.001]).bfloat16()
    assert titled(checked_lift(norm, rows, weight), "RmsNorm")[0].offset == offset
    np.testing.assert_allclose(OnRows(norm, rows, weight).native(), norm(rows, weight), rtol=1e-6)


def test_a_custom_op_is_not_taken_for_pytorchs_of_the_same_name():
    @torch.library.custom_op("elsewhere::relu", mutates_args=())
    def relu(x: torch.Tensor) -> torch.Tensor:
        return x.clamp(0, 6)

    relu.register_fake(torch.empty_like)
    (refusal,) = tensorlift.lift(lambda x: relu(x), randn(2, 8)).refusals
    assert "elsewhere::relu" in refusal.reason and "test_wrong_fusions.py" in refusal.location


def test_a_strided_slice_is_not_read_as_contiguous():
    (spec,) = titled(checked_lift(lambda x: l2(x[..., 128:256]), randn(2, 5, 384)), "L2Norm")
    assert (spec.rows, spec.cols) == (10, 128)
    for part in (slice(128, 256), slice(1, None, 3)):
        rows = randn(5, 384)
        actual = OnRows(lambda x, part=part: l2(x[..., part]), rows).native()
        np.testing.assert_allclose(actual, l2(rows[:, part]), rtol=1e-5)


def test_l2_norm_across_heads():
    def per_head(x):
        return l2(x.unflatten(-1, (2, 2))).flatten(-2)

    vector = torch.tensor([3.0, 4, 6, 8])
    (spec,) = titled(checked_lift(per_head, vector), "L2Norm")
    assert (spec.rows, spec.cols) == (2, 2)
    np.testing.assert_allclose(OnRows(per_head, vector[None]).native(), [[0.6, 0.8, 0.6, 0.8]], rtol=1e-6)


QKV = [randn(4, 4, 4, 4, seed=seed) for seed in range(3)]


@pytest.mark.parametrize("order", list(itertools.permutations(range(4))))
def test_attention_keeps_the_keys_permutation_and_the_scale(order):
    program = checked_lift(lambda q, k, v: (q @ k.permute(order) * 0.3).softmax(-1) @ v, *QKV)
    (spec,) = titled(program, "Attention")
    assert (spec.scale, spec.mask) == (0.3, Mask())
    assert (spec.k == program.inputs[1]) == (order == (0, 1, 3, 2))


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_a_softmax_over_another_axis_is_not_attention(axis):
    program = tensorlift.lift(lambda q, k, v: (q @ k.mT * 0.3).softmax(axis) @ v, *QKV)
    assert not titled(program, "Attention")
    assert any(r.nearest == "AttentionSpec" and "does not run over the keys" in r.reason for r in program.refusals)


def test_the_gate_is_whichever_input_the_sigmoid_reads():
    program = checked_lift(lambda g, u: g * torch.sigmoid(u) * u, randn(9), randn(9, seed=1))
    (spec,) = program.specs
    assert (spec.up, spec.gate) == program.inputs


@pytest.mark.parametrize(
    ("function", "nearest", "reason"),
    [
        (lambda g, u: g * torch.sigmoid(1.702 * g) * u, "SwiGluSpec", "scaled"),
        (lambda g, u: g / (2 + torch.exp(-g)) * u, "SwiGluSpec", "not 1"),
        (lambda g, u: g / (g.norm(dim=-1, keepdim=True) + 1e-6), "L2NormSpec", "outside the square root"),
        (lambda g, u: F.normalize(g, dim=-1), "L2NormSpec", "F.normalize"),
    ],
)
def test_a_near_miss_is_reported_with_its_line(function, nearest, reason):
    (refusal,) = checked_lift(function, randn(2, 9), randn(2, 9, seed=1)).refusals
    assert refusal.nearest == nearest and reason in refusal.reason
    assert refusal.location == f"test_wrong_fusions.py:{function.__code__.co_firstlineno}"


def test_rope_in_place_on_one_key_head_leaves_its_input_alone():
    def rope(k, cos, sin):
        first, second = k[..., :4].clone(), k[..., 4:].clone()
        k[..., :4], k[..., 4:] = first * cos - second * sin, second * cos + first * sin
        return k

    checked_lift(rope, randn(1, 1, 5, 8), randn(5, 4, seed=1), randn(5, 4, seed=2))


def test_a_value_inside_a_match_stays_available():
    def function(g, u):
        gate = torch.sigmoid(g)
        return g * gate * u, gate

    assert len(titled(checked_lift(function, randn(9), randn(9, seed=1)), "SwiGlu")) == 1


def test_a_narrowing_cast_is_kept():
    program = checked_lift(lambda g, u: g * torch.sigmoid(g).bfloat16().float() * u, randn(99), randn(99, seed=1))
    assert not titled(program, "SwiGlu")


def test_the_probe_stops_a_rule_that_is_wrong(monkeypatch):
    (x,), (eps,) = variables("x"), scalars("eps")

    @rule("L2NormSpec", "an L2 norm", x / (sqrt(row_sum(x * x)) + eps))
    def careless(match):
        return tensorlift.L2NormSpec(*match.row_view(x), match.epsilon(eps))

    monkeypatch.setattr(recognise, "RULES", (careless,))
    program = checked_lift(lambda x: x / (x.norm(dim=-1, keepdim=True) + 1e-12), randn(2, 64))
    assert not titled(program, "L2Norm")
    assert "differs from the spec's reference" in program.refusals[0].reason


def test_equal_layers_cost_one_probe(monkeypatch):
    probers, scales, agrees = [], [], _Probe.agrees
    monkeypatch.setattr(recognise, "Prober", lambda: probers.append(Prober()) or probers[-1])
    monkeypatch.setattr(_Probe, "agrees", lambda self, scale: scales.append(scale) or agrees(self, scale))
    program = tensorlift.lift(lambda x: l2(l2(l2(l2(x)), math.pi)), randn(2, 8))
    assert len(program.specs) == 4
    assert len(probers[0].verdicts) == scales.count(0.0) == 2
