"""A loop over tokens is held as the gated delta rule only if it computes one."""

import pytest
import torch

import tensorlift
from tests.support import assert_matches_eager, random_ids, titled


def recurrence(decays_first=True, corrects=True, forgets_at=None, steepest=-1e9):
    def rule(q, k, v, g, beta, scale=6**-0.5):
        state, outputs = q.new_zeros(1, q.shape[2], q.shape[3], v.shape[3]), []
        for t in range(q.shape[1]):
            decay = g[:, t, :, None, None].clamp(min=steepest).exp()
            decay = decay if forgets_at is None else decay * (t != forgets_at)
            state = state * decay if decays_first else state
            error = v[:, t] - corrects * (state * k[:, t, ..., None]).sum(-2)
            state = state + k[:, t, ..., None] * (beta[:, t, :, None] * error)[..., None, :]
            state = state if decays_first else state * decay
            outputs.append((state * q[:, t, ..., None]).sum(-2) * scale)
        return torch.stack(outputs, 1), None

    return rule


class Recurrent(torch.nn.Module):
    def __init__(self, rule, **options):
        super().__init__()
        torch.manual_seed(0)
        self.rule, self.options, self.table = rule, options, torch.nn.Embedding(211, 2 * 20)

    def forward(self, ids):
        q, k, v, g, beta = self.table(ids).unflatten(-1, (2, 20)).split([6, 6, 6, 1, 1], -1)
        return self.rule(q, 0.2 * k, v, -g[..., 0].exp(), beta[..., 0].sigmoid(), **self.options)[0].flatten(2)


def test_a_handwritten_recurrence_is_held_and_put_back():
    module = Recurrent(rule := recurrence())
    model = tensorlift.load(module, context=128)
    assert len(titled(model.program, "GatedDelta")) == 1 and module.rule is rule
    assert_matches_eager(model, module, random_ids(70))


@pytest.mark.parametrize("scale", [0.0, 0.3])
def test_a_scale_is_not_taken_for_the_default(scale):
    model = tensorlift.load(module := Recurrent(recurrence(), scale=scale), context=16)
    assert [spec.scale for spec in titled(model.program, "GatedDelta")] == [scale] * bool(scale)
    assert_matches_eager(model, module, random_ids(16))


@pytest.mark.parametrize("fault", [{"decays_first": False}, {"corrects": False}, {"steepest": -5}])
def test_a_near_miss_is_a_scan_of_its_own_code(fault):
    model = tensorlift.load(module := Recurrent(recurrence(**fault)), context=128)
    assert not titled(model.program, "GatedDelta") and len(titled(model.program, "Scan")) == 1
    assert_matches_eager(model, module, random_ids(70))


def test_a_rule_that_departs_only_late_is_not_held():
    model = tensorlift.load(module := Recurrent(recurrence(forgets_at=2048)), context=4096)
    assert not titled(model.program, "GatedDelta")
    assert_matches_eager(model, module, random_ids(2060))
