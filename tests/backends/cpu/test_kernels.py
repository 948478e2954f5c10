"""Each kernel against its float64 reference, at awkward sizes, on every target."""

import math
from itertools import product

import numpy as np
import pytest

from tensorlift import Epsilon, Mask, ReductionKind, specs
from tensorlift.backends.cpu import system
from tensorlift.backends.cpu.kernels.matmul import MatmulKernel
from tensorlift.backends.cpu.kernels.products import tile_for
from tensorlift.backends.cpu.kernels.runs import Runs
from tensorlift.backends.cpu.kernels.staging import StageKernel
from tensorlift.backends.cpu.standalone import Standalone
from tensorlift.backends.cpu.values import Pointer
from tensorlift.reference.pointwise import MAPS, apply_map
from tensorlift.weights.packing import pack
from tests.sketch import Sketch, T
from tests.targets import ROUNDING, matmul_tolerance

DTYPES = ["float32", "bfloat16", "float16"]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("tokens", "depth", "outputs"), [(1, 1, 1), (13, 33, 65), (307, 130, 17), (29, 1031, 128), (41, 4133, 300)]
)
def test_matmul(target, dtype, tokens, depth, outputs):
    sketch = Sketch(tokens)
    sketch.linear(sketch.rows(depth, dtype=dtype), outputs, dtype, bias=True)
    assert sketch.check(target, matmul_tolerance(target, dtype))[-1] == f"matmul_{dtype}_map"


def test_only_a_large_output_that_starts_on_a_line_is_stored_past_the_caches(target, monkeypatch):
    """Such stores negate their values here, so that they show."""
    threads, least_tokens, depth, outputs, store = 3, 29, 33, 80, Pointer.store_past_caches
    monkeypatch.setattr(type(target), "uncached_output_bytes", 4 * least_tokens * outputs // threads)
    monkeypatch.setattr(Pointer, "store_past_caches", lambda place, vector: store(place, -vector))
    panels, random = target.panels("float32", depth), np.random.default_rng(0)
    weights = random.integers(-9, 9, (outputs, depth)).astype(np.float32)
    packed = np.concatenate([piece.ravel() for piece in pack([weights], panels)])
    stage = Standalone(target, threads, StageKernel(panels, Runs(depth, (0,), depth)).emit)
    matmul = Standalone(target, threads, MatmulKernel(panels, outputs).emit)

    for tokens, offset in product([1, least_tokens - 1, least_tokens], [0, 1, 8]):
        x = random.integers(-9, 9, (tokens, depth)).astype(np.float32)
        staged = np.zeros(tile_for(target, panels).staged_bytes(tokens), np.uint8)
        y = system.zeroed_memory(4 * (offset + tokens * outputs)).view(np.float32)[offset:].reshape(tokens, outputs)
        stage(tokens=tokens, staged=staged, x=x, vectors={}, factors=None)
        matmul(tokens=tokens, y=y, weights=packed, staged=staged, operands={})
        is_uncached = tokens == least_tokens and not offset and panels.width >= 16
        np.testing.assert_array_equal(-y if is_uncached else y, x @ weights.T)


def test_matmul_with_several_rows_per_token(target):
    sketch = Sketch(11)
    sketch.linear(sketch.reshape(sketch.rows(35), 1, T, 5, 7), 9, bias=True)
    sketch.check(target)


def gated_mlp(dtype):
    sketch = Sketch(37)
    x, gain = sketch.rows(45), sketch.weight(45)
    normed = sketch.add(
        lambda y: specs.ReductionSpec(ReductionKind.RMSNORM, x, y, T, 45, Epsilon(1e-6), gain, 1), 1, T, 45
    )
    gate, up = (sketch.linear(normed, 77, dtype) for _ in range(2))
    hidden = sketch.add(lambda y: specs.SwiGluSpec(specs.Tokens(77), gate, up, y), 1, T, 77)
    sketch.map("add", sketch.linear(hidden, 45, dtype), x)
    return sketch


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_gated_mlp_is_two_matmuls(target, dtype):
    kernels = gated_mlp(dtype).check(target, matmul_tolerance(target, dtype))
    assert kernels[2:] == [f"rms_norm_stage_{dtype}", f"matmul_{dtype}_map", f"stage_{dtype}", f"matmul_{dtype}_map"]


@pytest.mark.parametrize("cols", [1, 7, 64, 203])
def test_row_kernels(target, cols):
    sketch, eps, rows = Sketch(5), Epsilon(1e-5), specs.Tokens(3)
    scales = np.array([1, 1e-3, 1e-4, 0, 30])[:, None]
    x = sketch.reshape(sketch.rows(3 * cols, scale=scales), 1, T, 3, cols)
    weight, bias = sketch.weight(cols), sketch.weight(cols)
    normalised = [
        lambda y: specs.L2NormSpec(x, y, rows, cols, eps),
        lambda y: specs.ReductionSpec(ReductionKind.RMSNORM, x, y, rows, cols, eps, weight),
        lambda y: specs.ReductionSpec(ReductionKind.SOFTMAX, x, y, rows, cols, None),
        lambda y: specs.LayerNormSpec(x, y, rows, cols, eps, weight, bias),
    ]
    parts = [sketch.add(make, 1, T, 3, cols) for make in normalised]
    folds = [sketch.add(lambda y, op=op: specs.FoldSpec(op, x, y), 1, T, 3, 1) for op in ("sum", "amax")]
    parts += [sketch.map("mul", fold, 1e-3) for fold in folds]
    sketch.add(lambda y: specs.ConcatSpec(tuple(parts), y, 3), 1, T, 3, 4 * cols + 2)
    sketch.check(target, 2e-6)


SPECIAL = [0, -0.0, 1, -1, 1e-30, -1e-30, 1e-40, 6e-8, 65520, 88.7, 89, -200, 3e38, math.inf, -math.inf, math.nan]


def test_every_map_on_ordinary_and_special_values(target):
    magnitudes = np.geomspace(1e-7, 80, 500)
    x = np.concatenate([SPECIAL, magnitudes, -magnitudes, np.linspace(-5, 5, 333)]).astype(np.float32)
    y = np.roll(x, 3)
    sketch = Sketch(1)
    a, b = (sketch.rows(len(x), values=values[None]) for values in (x, y))
    binary = ("add", "mul", "max", "min", "lt", "le", "eq")
    cases = [(op, (a, b) if op in binary else (a, b, 2.0) if op == "where" else (a,)) for op in MAPS if op != "pow"]
    cases += [("pow", (a, exponent)) for exponent in (2.0, 3.0, -1.0, 0.5, -0.5, 0.0)]
    parts = tuple(sketch.map(op, *operands) for op, operands in cases)
    sketch.add(lambda out: specs.ConcatSpec(parts, out, 2), 1, T, len(parts) * len(x))
    results = sketch.compile(target).sequence().commit([0]).reshape(len(cases), -1)
    for (op, operands), actual in zip(cases, results, strict=True):
        with np.errstate(all="ignore"):
            expected = apply_map(op, *({a: x, b: y}.get(v, v) for v in operands)).astype(np.float32)
        # C's pow has values of its own at −0 and −∞, where PyTorch takes a square root as the kernel does.
        compared = ~(np.signbit(x) & ((x == 0) | np.isinf(x))) if op == "pow" else slice(None)
        exact = op in ("bfloat16", "float16")
        np.testing.assert_allclose(
            actual[compared], expected[compared], 0 if exact else 6e-7, 0 if exact else 1e-37, err_msg=op
        )


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("size", [2, 22, 64])
def test_rope(target, size, interleaved):
    sketch = Sketch(9)
    x = sketch.permute(sketch.reshape(sketch.rows(3 * size), 1, T, 3, size), 0, 2, 1, 3)
    cos, sin = sketch.rows(size), sketch.rows(size)
    turned = sketch.add(lambda y: specs.RopeSpec(x, cos, sin, y, interleaved), 1, 3, T, size)
    sketch.permute(turned, 0, 2, 1, 3)
    assert "map_gathering" not in sketch.check(target) or size == 2


@pytest.mark.parametrize("size", [6, 16, 42])
@pytest.mark.parametrize("pattern", ["even", "odd", "twice"])
def test_interleaved_views_are_shuffled_and_not_gathered(target, pattern, size):
    sketch = Sketch(3)
    if pattern == "twice":
        halves = sketch.reshape(sketch.rows(3 * size // 2), 1, T, 3, size // 2, 1)
        view = sketch.reshape(sketch.add(lambda y: specs.ExpandSpec(halves, y), 1, T, 3, size // 2, 2), 1, T, 3, size)
    else:
        whole = sketch.reshape(sketch.rows(3 * (2 * size + 3)), 1, T, 3, 2 * size + 3)
        view = sketch.add(lambda y: specs.SliceSpec(whole, y, 3, int(pattern == "odd"), 2), 1, T, 3, size)
    sketch.map("mul", view, 3.0)
    assert "map_gathering" not in sketch.check(target)


def attention(tokens, dtype, heads, group, size, value_size, mask, softcap, sinks):
    sketch = Sketch(tokens)
    x = sketch.rows(16, dtype=dtype)

    def projected(count, width):
        return sketch.permute(sketch.reshape(sketch.linear(x, count * width, dtype), 1, T, count, width), 0, 2, 1, 3)

    q, k, v = projected(heads * group, size), projected(heads, size), projected(heads, value_size)
    logits = sketch.weight(heads * group) if sinks else None
    y = sketch.add(
        lambda y: specs.AttentionSpec(q, k, v, y, size**-0.5, group, mask, softcap, logits),
        1,
        heads * group,
        T,
        value_size,
    )
    sketch.permute(y, 0, 2, 1, 3)
    return sketch


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("heads", "group", "size", "value_size", "mask", "softcap", "sinks"),
    [
        (3, 3, 64, 64, Mask(True), None, False),
        (1, 1, 1, 3, Mask(True, window=1), None, False),
        (1, 7, 21, 70, Mask(True, window=131), 3.0, False),
        (2, 2, 10, 6, Mask(True, chunk=100), None, True),
    ],
)
def test_attention(target, dtype, heads, group, size, value_size, mask, softcap, sinks):
    sketch = attention(301, dtype, heads, group, size, value_size, mask, softcap, sinks)
    assert f"attention_{dtype}" in sketch.check(target, ROUNDING[dtype])
