"""The quantiser and the integer kernels, against a NumPy reading of the format and against float64."""

from functools import reduce
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensorlift import Epsilon, ReductionKind, specs
from tensorlift.arithmetic import round_up
from tensorlift.backends.cpu.kernels.matmul import MatmulKernel
from tensorlift.backends.cpu.kernels.products import tile_for
from tensorlift.backends.cpu.kernels.runs import Runs
from tensorlift.backends.cpu.kernels.staging import StageKernel
from tensorlift.backends.cpu.quantiser import Quantiser
from tensorlift.backends.cpu.targets import Target
from tensorlift.plan.statics import widened
from tensorlift.reference.contract import relative_rms_error
from tensorlift.weights import store
from tensorlift.weights.quantised import BLOCK, SIGNS, QuantisedPanels, gated_sizes, row_lengths
from tests.backends.guards.standalone import GuardedStandalone, guarded_quantiser
from tests.sketch import Sketch, T, stored
from tests.targets import INTEGER_TARGETS

HADAMARD = reduce(np.kron, [np.array([[1, 1], [1, -1]])] * 6)
# A uniform error of half a step, with steps of about 2.6 standard deviations / 2^(bits − 1).
RELATIVE_ERROR = {4: 0.1, 6: 0.025, 8: 0.0065}
each_target = pytest.mark.parametrize("target", INTEGER_TARGETS, ids=str)


def signs(panels):
    """Factors that leave each column its size."""
    return np.tile(SIGNS[: panels.group_depth], panels.groups).astype(np.float32)


def unrotated(panels, groups):
    """From [rows, groups, a group's depth] to whole rows."""
    spectra = np.fft.fft(np.eye(panels.blocks))
    rotation = np.kron(spectra.real - spectra.imag, HADAMARD)
    return (groups @ rotation).reshape(len(groups), -1) * signs(panels)


def quantised(target, matrix, bits):
    panels = target.quantised_panels(bits, matrix.shape[1])
    with guarded_quantiser():
        return panels, np.concatenate(list(Quantiser(target, 3)([matrix], panels, signs(panels))))


def decoded(panels, packed):
    """The weights as [padded outputs, padded depth]."""
    groups, width = packed.reshape(-1, panels.groups, panels.group_bytes), panels.width
    scales = widened(groups[..., : 2 * width].view(np.uint16)).astype(np.float64)
    words = groups[..., panels.codes_offset :].reshape(*groups.shape[:2], -1, panels.bundle_words, width, 4)
    words, spare = words.astype(np.int64), 8 - panels.bits
    last = sum(words[:, :, :, [n]] >> panels.bits << spare * n for n in range(panels.bundle_words))
    steps = np.concatenate([words % 2**panels.bits, last], axis=3) if spare else words
    codes = steps.transpose(0, 4, 1, 2, 3, 5).reshape(len(groups), width, panels.groups, panels.blocks, BLOCK)
    levels = codes - panels.zero
    if panels.has_multipliers:
        multipliers = groups[..., 2 * width :][..., : panels.blocks * width].view(np.int8)
        levels *= multipliers.reshape(*groups.shape[:2], -1, width).transpose(0, 3, 1, 2)[..., None]
    weights = levels * scales.transpose(0, 2, 1)[..., None, None]
    return unrotated(panels, weights.reshape(-1, panels.groups, panels.group_depth))


def multiplier(target, panels, packed, outputs):
    """A function from rows to their products."""
    weights = np.concatenate([signs(panels).view(np.uint8), packed.ravel()])
    stage = GuardedStandalone(target, 3, StageKernel(panels, Runs(panels.depth, (0,), panels.depth)).emit)
    matmul = GuardedStandalone(target, 3, MatmulKernel(panels, outputs).emit)

    def multiply(x):
        staged = np.zeros(tile_for(target, panels).staged_bytes(len(x)), np.uint8)
        y = np.full((len(x), outputs), np.nan, np.float32)
        stage(tokens=len(x), staged=staged, x=x, vectors={}, factors=signs(panels))
        matmul(tokens=len(x), y=y, weights=weights, staged=staged, operands={})
        return y

    return multiply


@given(st.sampled_from([4, 6, 8]), st.lists(st.integers(0, 255), min_size=16, max_size=16))
def test_bundles_lose_nothing(bits, values):
    panels = QuantisedPanels(bits, 1, BLOCK, 1)
    steps = (np.array(values, np.uint8) >> 8 - bits).view(np.uint32).tolist()[: panels.bundle_steps]
    assert panels.unbundled(panels.bundled(steps)) == steps


@given(st.integers(1, 30_000))
def test_no_depth_takes_more_bytes_than_in_llama_cpps_q8_0_and_q4_0(depth):
    for bits in 4, 8:
        panels = Target().quantised_panels(bits, depth)
        assert panels.groups * panels.group_depth == round_up(depth, BLOCK)
        assert 8 * panels.bytes / (panels.width * round_up(depth, BLOCK)) <= bits + 0.5


@pytest.mark.parametrize(("bits", "dtype"), [(4, "bfloat16"), (6, "float16"), (8, "float32")])
def test_weights_lose_only_their_rounding(target, bits, dtype):
    group = 3 * BLOCK
    values = np.random.default_rng(0).standard_normal((70, 3 * group - 43))
    values[:, 5] *= 300
    values[:, group : 2 * group] = 0
    values[:9] *= 1e-2 if dtype == "float16" else 1e-25
    values[9:18] *= 1 if dtype == "float16" else 1e30
    values[18:27, 2 * group :] += 50
    matrix = stored(values, dtype)
    panels, packed = quantised(target, matrix, bits)
    assert panels.group_depth == group
    exact, actual = widened(matrix).astype(np.float64), decoded(panels, packed)[:70, : panels.depth]
    for rows in np.split(np.arange(70), [9, 18, 27]):
        for columns in np.split(np.arange(matrix.shape[1]), [group, 2 * group]):
            expected, found = exact[np.ix_(rows, columns)], actual[np.ix_(rows, columns)]
            assert (
                relative_rms_error(found, expected) <= 1.1 * RELATIVE_ERROR[bits] if expected.any() else not found.any()
            )


@each_target
@pytest.mark.parametrize(("bits", "blocks"), [(4, 7), (4, 72), (6, 27), (8, 70)])
def test_integer_sums_are_exact_even_at_the_extremes(target, bits, blocks):
    """The rows are whole numbers once rotated, so quantising them changes nothing."""
    random, outputs, panels = np.random.default_rng(0), 67, target.quantised_panels(bits, blocks * BLOCK)
    shape = panels.groups, panels.group_depth
    rotated = random.standard_normal((outputs, *shape))
    rotated[:4] = 1.0
    rotated[:4, :, ::BLOCK] = -1.14
    rotated[4:8] = 1.0
    rotated[8:12, :, :BLOCK] = np.array([0, 1e-3, 1, -1])[:, None, None] * rotated[:4, :, :BLOCK] * 4
    _, packed = quantised(target, unrotated(panels, rotated).astype(np.float32), bits)
    codes = random.integers(-63, 64, (37, *shape))
    codes[..., :2] = 127, -127
    pairs = [[64, 63], [-64, -63], [127, 0], [0, -127], [127, -127], [-127, 127]]
    if not target.vector_unit(panels.dtype).adds_pairs:
        pairs[:2] = [127, 127], [-127, -127]
    codes[:6] = np.tile(pairs, panels.group_depth // 2)[:, None]
    x = unrotated(panels, codes).astype(np.float32)
    expected = x.astype(np.float64) @ decoded(panels, packed)[:outputs].T
    multiply = multiplier(target, panels, packed, outputs)
    whole = multiply(x)
    np.testing.assert_allclose(whole, expected, rtol=1e-6, atol=1e-6 * abs(expected).mean())
    for rows in range(1, 18):
        np.testing.assert_array_equal(multiply(x[:rows]), whole[:rows])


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
    assert kernels[-5::2] == [f"matmul_int{bits}_map", f"matmul_int{bits}", f"matmul_int{wider}_map"]
    assert kernels[-6] == f"rms_norm_stage_int{bits}"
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
def test_a_neuron_with_long_rows_does_not_swamp_the_others(target, bits):
    """Its results are 900 times the others', and its column of the down matrix is zero but for one output."""
    sketch, lengths = Sketch(40, weights=f"int{bits}"), np.where(np.arange(256) == 5, 30.0, 1.0)[:, None]
    x = sketch.rows(64)
    matrices = [sketch.weight(256, 64, values=sketch.random.standard_normal((256, 64)) * lengths / 8) for _ in range(2)]
    gate, up = (sketch.add(lambda y, w=w: specs.LinearSpec(x, w, y), 1, T, 256) for w in matrices)
    hidden = sketch.add(lambda y: specs.SwiGluSpec(specs.Tokens(256), gate, up, y), 1, T, 256)
    values = sketch.random.standard_normal((30, 256))
    values[:, 5] = np.eye(30)[0] * 30**0.5
    down = sketch.weight(30, 256, values=values)
    sketch.map("mul", sketch.add(lambda y: specs.LinearSpec(hidden, down, y), 1, T, 30), 1.0)

    def error():
        actual = sketch.compile(target).sequence().commit(sketch.ids, all_logits=True)
        return np.linalg.norm((actual - sketch.expected())[:, 1:])

    foreseen = error()
    with patch.object(store, "gated_sizes", return_value=1.0):
        assert foreseen < error() / 3


def test_gated_sizes_are_bounded_and_finite():
    lengths = np.array([0, 0.5, 1, 1, 1, 3, 1e30], np.float32)
    found = row_lengths(lengths[None, :, None] * np.ones((2, 1, 3), np.float32))
    np.testing.assert_allclose(gated_sizes(found, found), [1, 1, 1, 1, 1, 9, 64])
    np.testing.assert_array_equal(gated_sizes(found * 0, found), 1)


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
    x = np.ones((130 + 1, 130), np.float32)
    np.fill_diagonal(x, np.nan)
    y = multiplier(target, panels, packed, 5)(x)
    assert np.isnan(y[:-1]).all() and np.allclose(y[-1], 130, rtol=0.01)
