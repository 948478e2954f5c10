"""Rounding with error feedback, and the budget, on made-up matrices."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tensorlift.backends.cpu.quantiser import Quantiser
from tensorlift.backends.cpu.targets import select_target
from tensorlift.calibration.budget import Budget, Size
from tensorlift.calibration.rounding import Inputs, Rounder
from tensorlift.errors import BadValueError, TensorliftError
from tensorlift.weights.quantised import column_factors
from tensorlift.weights.rotated import from_panels
from tests.support import randn

TARGET = select_target()
ROUND, QUANTISE = Rounder(TARGET, 1), Quantiser(TARGET, 1)
DEPTH = 256


def rounded(cube, inputs, bits=4):
    (coded,) = ROUND([cube.numpy()], inputs, TARGET.quantised_panels(bits, cube.shape[-1]))
    coded.check("the result")
    return torch.from_numpy(coded.values())


def plainly_rounded(cube, bits=4):
    panels, factors = TARGET.quantised_panels(bits, cube.shape[-1]), column_factors([cube.numpy()])
    packed = np.stack([np.concatenate(list(QUANTISE([x], panels, factors)))[:, 0] for x in cube.numpy()])
    return torch.from_numpy(from_panels(packed, panels, factors, cube.shape[1]).values())


def correlated(count, depth=DEPTH, kind=0, seed=0):
    """Rows of one kind have one covariance, with a few strong directions and uneven columns."""
    directions, sizes = randn(8, depth, seed=100 + kind), (randn(depth, seed=200 + kind) / 3).exp()
    return (randn(count, 8, seed=seed) @ directions + randn(count, depth, seed=seed + 50)) * sizes


def error(matrix, exact, rows):
    return float((rows @ (matrix - exact).T).square().mean())


@pytest.mark.parametrize(("bits", "depth"), [(4, 512), (4, 54), (4, 170), (6, 256), (8, 256)])
def test_the_error_on_new_rows_is_far_below_plain_roundings(bits, depth):
    cube, new = randn(1, 37, depth, seed=9), correlated(500, depth, seed=1)
    ours = rounded(cube, Inputs([(correlated(2000, depth), None)]), bits)
    assert error(ours[0], cube[0], new) < 0.4 * error(plainly_rounded(cube, bits)[0], cube[0], new)


def test_rare_experts_are_no_worse_than_uncalibrated():
    """Each has inputs of its own kind, so the others' rows could only mislead."""
    counts = torch.tensor([3000, 0, 1, 3, 10, 30, 100, 300])
    cube, ids = randn(len(counts), 128, DEPTH, seed=9), torch.arange(len(counts)).repeat_interleave(counts)
    rows = torch.cat([correlated(int(count), kind=kind) for kind, count in enumerate(counts)])
    ours, plain = rounded(cube, Inputs([(rows, ids.float())])), plainly_rounded(cube)
    new = [correlated(1000, kind=kind, seed=1) for kind in range(len(counts))]
    ratios = [error(ours[n], cube[n], x) / error(plain[n], cube[n], x) for n, x in enumerate(new)]
    assert max(ratios) <= 1.03, ratios  # The two round differently, and chance moves a ratio by that much.
    assert ratios[0] < 0.3 and ratios[-1] < 0.6, ratios


def test_a_tied_head_stays_a_good_embedding():
    """As a head alone, it would move its errors into the columns that its inputs hardly use."""
    cube, batches = randn(1, 64, DEPTH, seed=9), [(correlated(2000) * torch.logspace(0, -3, DEPTH), None)]
    head, tied = (rounded(cube, Inputs(batches, costs)) for costs in (None, torch.ones(DEPTH) / DEPTH))
    plain, head, tied = ((x - cube).square().mean() for x in (plainly_rounded(cube), head, tied))
    assert tied < 1.5 * plain and head > 5 * plain


@pytest.mark.parametrize("size", [0, 1e-12, 1e12])
def test_weights_of_any_size_with_dead_rows_and_columns(size):
    cube, rows = size * randn(1, 20, DEPTH), correlated(300)
    cube[:, 3], cube[..., :70], rows[:, 60:200] = 0, 0, 0
    for batches in [(rows, None)], [(0 * rows, None)], []:
        ours = rounded(cube, Inputs(batches))
        assert (rows @ (ours - cube)[0].T).norm() <= 0.2 * (rows @ cube[0].T).norm() + 1e-20


def test_activations_that_are_not_finite_are_an_error():
    with pytest.raises(TensorliftError, match="activations are not finite"):
        rounded(randn(1, 4, DEPTH), Inputs([(correlated(9) / 0, None)]))


sizes = st.builds(Size, st.integers(1, 4), st.sampled_from([96, 480, 960]), st.sampled_from([256, 576, 1024]))


@given(st.lists(st.tuples(sizes, st.floats(0.01, 9)), min_size=1, max_size=5), st.floats(4.8, 8))
def test_a_budget_is_kept_and_no_choice_within_it_is_better(stacks, bits):
    def cost(choice):
        return sum(size.stored_bits(TARGET, n) for (size, _), n in zip(stacks, choice, strict=True))

    def divergence(choice):
        return sum(effect * 4.0**-n for (_, effect), n in zip(stacks, choice, strict=True))

    by_number, effects = (dict(enumerate(x)) for x in zip(*stacks, strict=True))
    chosen = Budget(by_number, TARGET, "int4", bits).spend(effects)
    ours, total = [chosen[n] for n in by_number], bits * sum(size.weights for size, _ in stacks)
    assert cost(ours) <= total
    # Prices are rounded up to whole units, so a choice that only just fits may be missed.
    fitting = [x for x in itertools.product((4, 6, 8), repeat=len(stacks)) if cost(x) <= 0.9999 * total]
    assert divergence(ours) <= min(map(divergence, fitting)) * (1 + 1e-9)


def test_bits_go_to_the_stacks_whose_errors_matter():
    alike = dict.fromkeys("abcd", Size(1, 960, 1024))
    chosen = Budget(alike, TARGET, "int4", 5.7).spend(dict(a=1, b=1000, c=5, d=1))
    assert chosen == dict(a=4, b=8, c=6, d=4)
    assert set(Budget(alike, TARGET, "int8", None).spend(dict.fromkeys(alike, 0)).values()) == {8}
    with pytest.raises(BadValueError, match=r"from 4\.2\d? to 8\.1\d? for this model, not 4\b"):
        Budget(alike, TARGET, "int4", 4)
