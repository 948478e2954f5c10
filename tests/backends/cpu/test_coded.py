"""The kernels for published formats, against float64 on `Coded.values`."""

import numpy as np
import pytest

from tensorlift import specs
from tensorlift.backends.cpu.kernels.coded_groups import IntegerLevels
from tensorlift.backends.cpu.kernels.lookup import LookupKernel
from tensorlift.backends.cpu.kernels.matmul import MatmulKernel
from tensorlift.backends.cpu.kernels.products import tile_for
from tensorlift.backends.cpu.kernels.runs import Runs
from tensorlift.backends.cpu.kernels.staging import StageKernel
from tensorlift.backends.cpu.targets import select_target
from tensorlift.reference.contract import relative_rms_error
from tensorlift.weights.coded_panels import CodedPanels, pack_coded
from tests.backends.cpu import test_experts as experts
from tests.backends.guards.standalone import GuardedStandalone
from tests.formats import FORMATS, CodedSketch, random_coded
from tests.sketch import T
from tests.targets import INTEGER_TARGETS, ROUNDING

HOST = select_target()
# Between them, these have every field, plane and kind of run.
VARIED = ["q3_k", "q4_k", "iq4_xs", "nvfp4", "int8", "fp8_block"]
CASES = [pytest.param(name, HOST, id=f"{name}-host") for name in FORMATS]
CASES += [pytest.param(name, x, id=f"{name}-{x}") for name in VARIED for x in INTEGER_TARGETS if x != HOST]


def packed(target, matrix):
    matrix.check("w")
    panels = CodedPanels.smallest(matrix.format, target.panels("float32", 1).width, matrix.depth)
    pieces = pack_coded([matrix.rearranged(lambda x: x[None])], panels)
    return panels, np.concatenate([piece.reshape(-1).view(np.uint8) for piece in pieces])


def multiplier(target, matrix):
    """A function from rows to their products."""
    (panels, weights), (outputs, depth) = packed(target, matrix), matrix.shape
    stage = GuardedStandalone(target, 2, StageKernel(panels, Runs(depth, (0,), depth)).emit)
    matmul = GuardedStandalone(target, 2, MatmulKernel(panels, outputs).emit)
    header = dict(factors=weights[: panels.header_bytes] if panels.header_bytes else None)

    def multiply(x):
        staged = np.full(tile_for(target, panels).staged_bytes(len(x)), 0xFF, np.uint8)
        y = np.full((len(x), outputs), np.nan, np.float32)
        stage(tokens=len(x), staged=staged, x=x, vectors={}, **header)
        matmul(tokens=len(x), y=y, weights=weights, staged=staged, operands={})
        return y

    return multiply


@pytest.mark.parametrize(("name", "target"), CASES)
def test_products_are_exact_even_at_the_extremes(name, target):
    """The rows are whole numbers with 127 in every group, so rounding them changes nothing."""
    matrix = random_coded(FORMATS[name], 67, 1237, extreme=True)
    codes = np.random.default_rng(0).integers(-127, 128, (37, matrix.depth))
    codes[:, ::16], codes[0], codes[1] = 127, 127, -127
    x = np.ascontiguousarray(codes if matrix.order is None else codes[:, np.argsort(matrix.order)], np.float32)
    weights, multiply = matrix.values().astype(np.float64), multiplier(target, matrix)
    whole = multiply(x)
    # Integer sums are rounded once for each group, and float32 ones for each column.
    tolerance = 2e-6 if IntegerLevels.of(matrix.format) else ROUNDING["float32"]
    assert (abs(whole - x @ weights.T) <= tolerance * (abs(x) @ abs(weights).T).max(axis=1, keepdims=True)).all()
    for rows in 1, 2, 3, 4, 5, 8, 13, 17:
        np.testing.assert_array_equal(multiply(x[:rows]), whole[:rows])
    x[0, 700] = np.nan
    assert np.isnan(multiply(x[:2])).tolist() == [[True] * 67, [False] * 67]


@pytest.mark.parametrize("name", FORMATS)
def test_a_lookup_gives_the_publishers_values(name):
    matrix = random_coded(FORMATS[name], 37, 301)
    (panels, table), y = packed(HOST, matrix), np.zeros(matrix.shape, np.float32)
    lookup = GuardedStandalone(HOST, 2, LookupKernel(panels, 1, 1).emit)
    lookup(rows=37, y=y, ids=np.arange(37, dtype=np.int32), table=table)
    if matrix.format.has_row_scales and matrix.format.has_offsets:
        # No published format has both, and the kernel multiplies them in another order.
        np.testing.assert_allclose(y, matrix.values(), rtol=0, atol=1e-6 * abs(y).max())
    else:
        np.testing.assert_array_equal(y, matrix.values())


@pytest.mark.parametrize("name", sorted(FORMATS.keys() - {"odd"}))
@pytest.mark.parametrize("depth", [768, 2880, 4096])
def test_packing_adds_little_to_a_formats_own_size(name, depth):
    form = FORMATS[name]
    depth -= depth % form.group if form.block else 0
    scale_bits = 8 * random_coded(form, 1, 1).scales.itemsize
    by_group = scale_bits * (1 + form.has_offsets) + form.bits * form.has_zeros
    by_block = form.multiplier_bits * (1 + form.has_offsets) * depth // (form.block or 1)
    own_bits = depth * form.bits + -(-depth // form.group) * by_group + by_block
    assert 8 * CodedPanels.smallest(form, 1, depth).bytes <= 1.08 * own_bits


@pytest.mark.parametrize(("name", "depth"), [("q4_k", 256), ("q8_0", 1), ("int4", 45), ("int8", 96), ("fp8", 7)])
def test_rounding_the_rows_costs_what_8_bits_do(name, depth):
    matrix = random_coded(FORMATS[name], 5, depth)
    x = np.random.default_rng(0).standard_normal((40, depth), np.float32)
    assert relative_rms_error(multiplier(HOST, matrix)(x), x.astype(np.float64) @ matrix.values().T) < 0.008


def test_an_outlier_in_a_row_costs_only_its_32_columns_their_precision():
    matrix = random_coded(FORMATS["iq4_xs"], 5, 256)
    matrix.multipliers[:, 0] = 0
    x = np.random.default_rng(0).standard_normal((40, 256), np.float32)
    x[:, 0] = 1000
    assert relative_rms_error(multiplier(HOST, matrix)(x), x.astype(np.float64) @ matrix.values().T) < 0.008


@pytest.mark.parametrize("name", ["mxfp4", "nvfp4", "gptq", "fp8_block"])
def test_experts_with_interleaved_gate_and_up(name):
    sketch, count, k = CodedSketch(70), 5, 2
    x, ids = experts.for_each_choice(sketch, sketch.rows(160), k), experts.top_k(sketch, sketch.rows(count), k)
    cube = sketch.coded(random_coded(FORMATS[name], count, 2 * 45, 160))
    both = sketch.add(lambda y: specs.ExpertLinearSpec(x, ids, cube, y), 1, T, k, 1, 2 * 45)
    gate, up = (sketch.add(lambda y, n=n: specs.SliceSpec(both, y, 4, n, 2), 1, T, k, 1, 45) for n in (0, 1))
    sketch.add(lambda y: specs.SwiGluSpec(specs.Tokens(45 * k), gate, up, y), 1, T, k, 1, 45)
    assert sketch.check(HOST, 2e-5 if name == "fp8_block" else 0.01)[-1] == f"expert_matmul_{name}_map"
