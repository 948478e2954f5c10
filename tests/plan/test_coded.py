"""Coded matrices on their way from a reader to the packer."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensorlift import TensorliftError, specs
from tensorlift.backends.cpu.targets import select_target
from tensorlift.backends.gpu.layout import in_rows
from tensorlift.checkpoint.coded import CodedReader
from tensorlift.plan import statics
from tensorlift.plan.coded_layouts import keeping_rows
from tensorlift.plan.steps import MatmulStep
from tensorlift.reference.layout import rearrange
from tensorlift.specs import Symbol
from tensorlift.weights.rotated import rotated_format
from tensorlift.weights.store import read_cubes
from tests.formats import FORMATS, CodedSketch, random_coded
from tests.sketch import T

X, Y = Symbol("x"), Symbol("y")
HOST = select_target()


@st.composite
def layouts(draw, shape):
    """A layout spec, the shape of its result, and the axes that it moves elements along."""
    axis, axes = draw(st.integers(0, len(shape) - 1)), tuple(draw(st.permutations(range(len(shape)))))
    indices = tuple(draw(st.lists(st.integers(0, shape[axis] - 1), min_size=1, max_size=4)))

    def resized(size):
        return (*shape[:axis], size, *shape[axis + 1 :])

    choices = [
        (specs.PermuteSpec(X, Y, axes), tuple(shape[n] for n in axes)),
        (specs.ReshapeSpec(X, Y), tuple(shape[n] for n in axes)),
        (specs.ReshapeSpec(X, Y), (shape[0] * shape[1], shape[2])),
        (specs.ReshapeSpec(X, Y), (1, *shape)),
        (specs.ExpandSpec(X, Y), (2, *shape)),
        (specs.SliceSpec(X, Y, axis, 1, 2), resized(shape[axis] // 2)),
        (specs.TakeSpec(X, Y, axis, indices), resized(len(indices))),
        (specs.ConcatSpec((X, X), Y, axis), resized(2 * shape[axis])),
    ]
    return draw(st.sampled_from(choices))


@given(st.data(), st.booleans(), st.sampled_from([(2, 6, 32), (4, 4, 4)]))
def test_a_layout_keeps_the_values_or_gives_up(data, is_transposed, shape):
    matrix = replace(random_coded(FORMATS["odd"], *shape), is_transposed=is_transposed)
    spec, shape = data.draw(layouts(matrix.shape))
    if moved := keeping_rows(spec, [matrix] * len(spec.inputs), shape):
        moved.check("w")
        np.testing.assert_array_equal(moved.values(), rearrange(spec, lambda _: matrix.values(), shape))


def test_transposed_and_interleaved_rows_stay_coded_and_are_not_copied():
    sketch, matrix = CodedSketch(3), replace(random_coded(FORMATS["mxfp4"], 10, 64), is_transposed=True)
    stored = sketch.coded(matrix)
    odd = sketch.add(lambda y: specs.SliceSpec(stored, y, 1, 1, 2), 64, 5)
    sketch.times(sketch.rows(64), sketch.permute(odd, 1, 0))
    planned = sketch.planned()
    (cube,) = read_cubes(planned.statics, planned.stacks[-1].matrices)
    assert np.shares_memory(cube.codes, matrix.codes)
    np.testing.assert_array_equal(cube.values()[0], matrix.values().T[1::2])


def projections(*matrices, weights="auto"):
    sketch = CodedSketch(20, weights=weights)
    x = sketch.rows(matrices[0].depth)
    parts = tuple(sketch.times(x, sketch.coded(matrix)) for matrix in matrices)
    sketch.add(lambda y: specs.ConcatSpec(parts, y, 2), 1, T, sum(len(matrix.codes) for matrix in matrices))
    return sketch


def test_only_matrices_that_stack_share_a_matmul():
    matrices = [random_coded(FORMATS[name], 9, 256, seed=n) for n, name in enumerate(["q4_k", "q6_k", "q4_k", "gptq"])]
    matrices += [matrices[-1], replace(matrices[-1], order=matrices[-1].order[::-1])]
    sketch = projections(*matrices)
    assert [len(x.matrices["x"]) for x in sketch.planned().plan.steps if isinstance(x, MatmulStep)] == [2, 1, 2, 1]
    sketch.check(HOST, 0.01)


def test_planning_reads_no_weights():
    sketch = projections(*(random_coded(FORMATS[name], 9, 256) for name in ("q4_k", "q6_k")))
    format_of = sketch.reader().format_of
    sketch.reader = lambda: CodedReader(pytest.fail, format_of)
    assert len(sketch.planned().stacks) == 3


def test_a_tied_head_is_stored_once_and_never_requantised():
    sketch = CodedSketch(20, weights="int4")
    table = sketch.coded(random_coded(FORMATS["fp8"], 20, 64))
    sketch.times(sketch.add(lambda y: specs.EmbeddingSpec(sketch.input, table, y), 1, T, 64), table)
    assert [stack.bits for stack in sketch.planned().stacks] == [None]
    assert sketch.check(HOST)[-3:] == ["lookup_fp8", "stage_fp8", "matmul_fp8"]


@pytest.mark.parametrize(("bits", "blocks"), [(4, 1), (4, 14), (6, 7), (8, 7)])
def test_a_rotated_matrix_keeps_its_own_groups(bits, blocks):
    form, depth = rotated_format(bits, blocks), 64 * 14
    matrix = random_coded(form, 9, depth)
    multipliers = matrix.multipliers.clip(-15, 15) if form.block else None
    matrix = replace(matrix, depth=depth - 3, multipliers=multipliers, factors=np.full(depth, 0.1, np.float32))
    assert f"matmul_int{bits}" in projections(matrix).check(HOST, 0.02)


@pytest.mark.parametrize("cause", ["groups", "columns"])
def test_a_large_matrix_that_must_be_widened_is_exact_and_gives_a_notice(monkeypatch, cause):
    monkeypatch.setattr(statics, "LARGE_MATRIX", 64 * 64)
    sketch, form = CodedSketch(3, weights="int8"), FORMATS["q4_0"]._replace(group=24 if cause == "groups" else 32)
    weight = stored = sketch.coded(random_coded(form, 64, 64))
    if cause == "columns":
        weight = sketch.permute(stored, 1, 0)
    sketch.times(sketch.add(lambda y: specs.EmbeddingSpec(sketch.input, weight, y), 1, T, 64), weight)
    assert sketch.check(HOST)[-1] == "matmul_float32"
    assert [notice.partition(" had to be widened")[0] for notice in sketch.notices] == [f"{stored.name} (q4_0)"]


def spoilt(values, value):
    values = values.copy()
    values.flat[-1] = value
    return values


@pytest.mark.parametrize(
    ("name", "field", "change", "message"),
    [
        ("q4_0", "scales", lambda x: x[:, :-1], r"`scales` is float16 \[3, 7\], but should be float16 \[3, 8\]"),
        ("q4_0", "scales", np.float32, "`scales` is float32"),
        ("q4_0", "codes", lambda x: spoilt(x, 16), "a code takes more than 4 bits"),
        ("q4_0", "format", lambda x: x._replace(group=0), "in groups of 0"),
        ("awq", "zeros", lambda x: None, "`zeros` is missing"),
        ("q2_k", "minima", lambda x: spoilt(x, 16), "takes more than 4 bits"),
        ("gptq", "order", lambda x: spoilt(x, 256), "does not name each column once"),
        ("fp8", "codes", lambda x: spoilt(x, 0x7F), "a weight is NaN"),
        ("fp8", "codes", lambda x: spoilt(x, 0xFF), "a weight is NaN"),
        *((name, "scales", lambda x: spoilt(x, np.nan), "holds NaN") for name in ("q4_0", "mxfp4", "nvfp4", "fp8")),
    ],
)
def test_a_malformed_matrix_never_reaches_native_code(name, field, change, message):
    matrix = random_coded(FORMATS[name], 3, 256)
    with pytest.raises(TensorliftError, match=message):
        projections(replace(matrix, **{field: change(getattr(matrix, field))})).compile(HOST)


def test_a_gpu_refuses_a_format_by_its_name():
    with pytest.raises(TensorliftError, match="stored in q4_k run only on a CPU"):
        next(in_rows(None, [random_coded(FORMATS["q4_k"], 1, 3, 256)], None, None))
