"""The quantiser and the integer kernels, against a NumPy reading of the format and against float64."""

from functools import reduce

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensorlift import Epsilon, ReductionKind, specs
from tensorlift.backends.cpu.kernels.matmul import MatmulKernel
from tensorlift.backends.cpu.kernels.runs import Runs
from tensorlift.backends.cpu.quantiser import Quantiser
from tensorlift.plan.statics import widened
from tensorlift.reference.contract import relative_rms_error
from tensorlift.weights.quantised import GROUP, SIGNS, QuantisedPanels
from tests.backends.guards.standalone import GuardedStandalone, guarded_quantiser
from tests.sketch import Sketch, T, stored
from tests.targets import INTEGER_TARGETS

ROTATION = SIGNS[:, None] * reduce(np.kron, [np.array([[1, 1], [1, -1]])] * 6)
# A uniform error of half a step, with steps of about 2.6 standard deviations / 2^(bits − 1).
RELATIVE_ERROR = {4: 0.1, 6: 0.025, 8: 0.0065}
each_target = pytest.mark.parametrize("target", INTEGER_TARGETS, ids=str)


def signs(panels):
    """Factors that leave each column its size."""
    return np.tile(SIGNS, panels.groups).astype(np.float32)


def with_header(panels, packed):
    return np.concatenate([signs(panels).view(np.uint8), packed.ravel()])


def quantised(target, matrix, bits):
    panels = QuantisedPanels(bits, target.panel_width, matrix.shape[1])
    with guarded_quantiser():
        return panels, np.concatenate(list(Quantiser(target, 3)([matrix], panels, signs(panels))))


def decoded(panels, packed):
    """The weights as [padded outputs, padded depth]."""
    groups = packed.reshape(-1, panels.groups, panels.group_bytes)
    scales = widened(groups[..., : 2 * panels.width].view(np.uint16)).astype(np.float64)
    words = groups[..., 2 * panels.width :].reshape(*groups.shape[:2], -1, panels.bundle_words, panels.width, 4)
    words, spare = words.astype(np.int64), 8 - panels.bits
    last = sum(words[:, :, :, [n]] >> panels.bits << spare * n for n in range(panels.bundle_words))
    steps = np.concatenate([words % 2**panels.bits, last], axis=3) if spare else words
    codes = steps.transpose(0, 4, 1, 2, 3, 5).reshape(len(groups), panels.width, panels.groups, GROUP)
    weights = (codes - panels.zero) * scales.transpose(0, 2, 1)[..., None] @ ROTATION.T
    return weights.reshape(-1, panels.groups * GROUP)


@given(st.sampled_from([4, 6, 8]), st.lists(st.integers(0, 255), min_size=16, max_size=16))
def test_bundles_lose_nothing(bits, values):
    panels = QuantisedPanels(bits, 1, GROUP)
    steps = (np.array(values, np.uint8) >> 8 - bits).view(np.uint32).tolist()[: panels.bundle_steps]
    assert panels.unbundled(panels.bundled(steps)) == steps


@pytest.mark.parametrize(("bits", "dtype"), [(4, "bfloat16"), (6, "float16"), (8, "float32")])
def test_weights_lose_only_their_rounding(target, bits, dtype):
    values = np.random.default_rng(0).standard_normal((70, 3 * GROUP + 21))
    values[:, 5] *= 300
    values[:, GROUP : 2 * GROUP] = 0
    values[:9] *= 1e-2 if dtype == "float16" else 1e-25
    values[9:18] *= 1 if dtype == "float16" else 1e30
    values[18:27, 2 * GROUP :] += 50
    matrix = stored(values, dtype)
    exact, actual = widened(matrix).astype(np.float64), decoded(*quantised(target, matrix, bits))[:70, : 3 * GROUP + 21]
    for rows in np.split(np.arange(70), [9, 18, 27]):
        for columns in np.split(np.arange(matrix.shape[1]), [GROUP, 2 * GROUP]):
            expected, found = exact[np.ix_(rows, columns)], actual[np.ix_(rows, columns)]
            assert (
                relative_rms_error(found, expected) <= 1.1 * RELATIVE_ERROR[bits] if expected.any() else not found.any()
            )


@each_target
@pytest.mark.parametrize("bits", [4, 6, 8])
def test_integer_sums_are_exact_even_at_the_extremes(target, bits):
    """The rows are whole numbers once rotated, so quantising them changes nothing."""
    random, outputs, groups = np.random.default_rng(0), 67, 3
    rotated = random.standard_normal((outputs, groups, GROUP))
    rotated[:4] = 1.0
    rotated[:4, :, 0] = -1.14
    rotated[4:8] = 1.0
    panels, packed = quantised(target, (rotated @ ROTATION.T).reshape(outputs, -1).astype(np.float32), bits)
    codes = random.integers(-63, 64, (23, groups, GROUP))
    codes[..., :2] = 127, -127
    codes[:6] = np.tile([[64, 63], [-64, -63], [127, 0], [0, -127], [127, -127], [-127, 127]], GROUP // 2)[:, None]
    x = (codes @ ROTATION.T).reshape(len(codes), -1).astype(np.float32)
    expected = x.astype(np.float64) @ decoded(panels, packed)[:outputs].T
    emit = MatmulKernel(panels, outputs, Runs(panels.depth, (0,))).emit
    matmul = GuardedStandalone(target, 3, emit, [False, True, True, True])
    for rows in (*range(1, 8), len(x)):
        y = np.full((rows, outputs), np.nan, np.float32)
        matmul(rows, y, with_header(panels, packed), x)
        np.testing.assert_allclose(y, expected[:rows], rtol=1e-6, atol=1e-6 * abs(expected).mean())


def check(sketch, target, bits, matmuls):
    """Each matmul adds the errors of its weights and its rows."""
    model = sketch.compile(target)
    actual = model.sequence().commit(sketch.ids, all_logits=True)
    assert relative_rms_error(actual, sketch.expected()) <= (matmuls + 1) ** 0.5 * np.hypot(RELATIVE_ERROR[bits], 0.008)
    sketch.check_other_passes(model, actual)
    return [call.kernel.partition(".")[0] for call in model.engine.image.calls]


@each_target
@pytest.mark.parametrize("bits", [4, 8])
def test_a_gated_mlp_of_sizes_that_no_group_divides(target, bits):
    sketch = Sketch(207, weights=f"int{bits}")
    scales = np.where(np.arange(101) == 7, 200.0, 1.0) * (np.arange(207) != 3)[:, None]
    x, gain = sketch.rows(101, scale=scales), sketch.weight(101)
    normed = sketch.add(
        lambda y: specs.ReductionSpec(ReductionKind.RMSNORM, x, y, T, 101, Epsilon(1e-6), gain), 1, T, 101
    )
    gate, up = (sketch.linear(normed, 333, "bfloat16") for _ in range(2))
    hidden = sketch.add(lambda y: specs.SwiGluSpec(specs.Tokens(333), gate, up, y), 1, T, 333)
    sketch.linear(sketch.linear(hidden, 45, "float16"), 19, bias=True)
    kernels, wider = check(sketch, target, bits, 4), max(bits, 6)
    assert kernels[-3:] == [f"rms_norm_matmul_int{bits}_map", f"matmul_int{bits}", f"matmul_int{wider}_map"]
    assert f"lookup_int{wider}" in kernels


@pytest.mark.parametrize("bits", [4, 8])
def test_a_small_column_that_meets_a_large_input_keeps_its_precision(target, bits):
    sketch, sizes = Sketch(40, weights=f"int{bits}"), np.where(np.arange(200) == 5, 100.0, 1.0)
    x, gain = sketch.rows(200), sketch.weight(200, values=sizes)
    normed = sketch.add(
        lambda y: specs.ReductionSpec(ReductionKind.RMSNORM, x, y, T, 200, Epsilon(1e-6), gain), 1, T, 200
    )
    matrix = sketch.weight(70, 200, values=np.random.default_rng(0).standard_normal((70, 200)) / sizes)
    sketch.linear(sketch.add(lambda y: specs.LinearSpec(normed, matrix, y), 1, T, 70), 30)
    check(sketch, target, bits, 2)


@pytest.mark.parametrize("bits", [4, 8])
def test_experts_are_quantised_and_their_router_is_not(target, bits):
    sketch = Sketch(150, weights=f"int{bits}")
    # Scores this far apart give the same choice whatever the embedding's error.
    x = sketch.rows(70, values=np.eye(70)[np.arange(150) % 5])
    router = sketch.weight(5, 70, values=np.eye(5, 70) + 0.5 * np.eye(5, 70, 1) + 0.5 * np.eye(5, 70, -4))
    scores = sketch.add(lambda y: specs.LinearSpec(x, router, y), 1, T, 5)
    ids, row = sketch.add(lambda y: specs.TopKSpec(scores, y, 2), 1, T, 2), sketch.reshape(x, 1, T, 1, 1, 70)
    rows, cube = sketch.add(lambda y: specs.ExpandSpec(row, y), 1, T, 2, 1, 70), sketch.weight(5, 77, 70)
    hidden = sketch.add(lambda y: specs.ExpertLinearSpec(rows, ids, cube, y), 1, T, 2, 1, 77)
    sketch.linear(sketch.reshape(hidden, 1, T, 154), 30)
    assert {"matmul_float32", f"expert_matmul_int{bits}"} <= set(check(sketch, target, bits, 2))


def test_a_nan_in_a_row_reaches_its_outputs_and_no_others(target):
    panels, packed = quantised(target, np.ones((5, 130), np.float32), 8)
    x, y = np.ones((130 + 1, 130), np.float32), np.zeros((130 + 1, 5), np.float32)
    np.fill_diagonal(x, np.nan)
    GuardedStandalone(target, 2, MatmulKernel(panels, 5, Runs(130, (0,))).emit, [False, True, True, True])(
        len(x), y, with_header(panels, packed), x
    )
    assert np.isnan(y[:-1]).all() and np.allclose(y[-1], 130, rtol=0.01)
