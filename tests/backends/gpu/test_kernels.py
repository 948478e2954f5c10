"""Each kernel against its float64 reference, at awkward sizes. Most of the cases are the CPU's."""

import math

import numpy as np
import pytest

from tensorlift import Mask, TensorliftError, specs
from tensorlift.reference.pointwise import MAPS, apply_map
from tests import scans
from tests.backends.cpu import test_experts as experts
from tests.backends.cpu import test_kernels as dense
from tests.backends.cpu import test_preview as previews
from tests.backends.cpu import test_recurrent as recurrent
from tests.sketch import Sketch, T
from tests.targets import ROUNDING, TARGETS

test_matmul_with_several_rows_per_token = dense.test_matmul_with_several_rows_per_token
test_rope = dense.test_rope
test_row_kernels = dense.test_row_kernels
test_top_k_gives_ties_to_the_lower_index = experts.test_top_k_gives_ties_to_the_lower_index
test_gather = experts.test_gather
test_coresets_worked_by_hand = previews.test_coresets_worked_by_hand
test_a_steep_decay_stays_finite = recurrent.test_a_steep_decay_stays_finite


@pytest.mark.parametrize(
    ("tokens", "depth", "outputs", "dtype"),
    [(1, 1, 1, "float32"), (70, 133, 65, "float32"), (131, 300, 17, "bfloat16"), (35, 4100, 3, "float16")],
)
def test_matmul(target, tokens, depth, outputs, dtype):
    sketch = Sketch(tokens)
    sketch.linear(sketch.rows(depth, dtype=dtype), outputs, dtype, bias=True)
    assert sketch.check(target)[-1] == f"matmul_{dtype}_map"


def test_a_gated_mlp_fuses_its_norm_and_its_swiglu(target):
    assert dense.gated_mlp("bfloat16").check(target, ROUNDING["bfloat16"])[2:] == [
        "rms_norm",
        "matmul_bfloat16_map",
        "stage",
        "matmul_bfloat16_map",
    ]


def test_every_map_on_ordinary_and_special_values(target):
    magnitudes = np.geomspace(1e-7, 80, 40)
    x = np.concatenate([[0, 1, -1, 65520, -200, math.inf, -math.inf, math.nan], magnitudes, -magnitudes], dtype="f")
    sketch, y = Sketch(1), np.roll(x, 3)
    a, b = (sketch.rows(len(x), values=values[None]) for values in (x, y))
    # As in a traced Program, an infinity is a tensor, since JSON has none.
    binary, lowest = ("add", "mul", "max", "min", "lt", "le", "eq"), sketch.weight(1, values=[-math.inf])
    cases = [(op, (a, b) if op in binary else (a, b, lowest) if op == "where" else (a,)) for op in MAPS]
    cases = [case for case in cases if case[0] != "pow"] + [("pow", (a, n)) for n in (2.0, 3.0, -1.0, -0.5, 1.7, 0.0)]
    parts = tuple(sketch.map(op, *operands) for op, operands in cases)
    sketch.add(lambda out: specs.ConcatSpec(parts, out, 2), 1, T, len(parts) * len(x))
    results = sketch.compile(target).sequence().commit([0]).reshape(len(cases), -1)
    for (op, operands), actual in zip(cases, results, strict=True):
        with np.errstate(all="ignore"):
            expected = apply_map(op, *({a: x, b: y, lowest: -math.inf}.get(v, v) for v in operands)).astype(np.float32)
        compared = x != -math.inf if op == "pow" else slice(None)
        # A GPU's exp(x) is 2^(x·log₂e), whose error grows with x.
        tolerance = 0 if op in ("bfloat16", "float16") else 1e-5
        np.testing.assert_allclose(actual[compared], expected[compared], tolerance, 1e-37, err_msg=op)


@pytest.mark.parametrize(
    ("tokens", "dtype", "options"),
    [
        (140, "bfloat16", (1, 3, 64, 64, Mask(True), None, False)),
        (35, "float32", (1, 1, 1, 3, Mask(True, window=1), None, False)),
        (301, "float16", (1, 1, 21, 70, Mask(True, window=131), 3.0, False)),
        (103, "float32", (2, 2, 10, 6, Mask(True, chunk=50), None, True)),
        (1, "float32", (2, 17, 130, 3, Mask(True), None, False)),  # a group of two tiles
    ],
)
def test_attention(target, tokens, dtype, options):
    assert f"attention_{dtype}" in dense.attention(tokens, dtype, *options).check(target, ROUNDING[dtype])


@pytest.mark.parametrize(("tokens", "count", "k", "dtype"), [(5, 20, 3, "float32"), (131, 3, 2, "bfloat16")])
def test_experts(target, tokens, count, k, dtype):
    kernels = experts.gated_experts(tokens, count, k, dtype).check(target, ROUNDING[dtype])
    assert kernels[-4:] == [f"expert_matmul_{dtype}_map", "stage", "sort_by_expert", f"expert_matmul_{dtype}"]


@pytest.mark.parametrize(("channels", "taps"), [(1, 1), (137, 4)])
def test_causal_conv(target, channels, taps):
    assert "causal_conv" in recurrent.convolution(45, channels, taps).check(target)


@pytest.mark.parametrize("sizes", [(1, 1, 1, 1), (1, 2, 21, 40)])
def test_gated_delta(target, sizes):
    assert "gated_delta" in recurrent.delta_rule(75, *sizes, decay=0.95).check(target)


def test_a_delta_layers_preview(target):
    previews.check_a_delta_layer(target, 1, 2, 21, 20, 4, False, [(0, 1), (2, 70)])


def test_long_keys_take_smaller_tiles(target):
    previews.check_a_delta_layer(target, 1, 1, 130, 3, 2, True, [(50, 20)])


@pytest.mark.parametrize(("weights", "depth"), [("int8", 70), ("int4", 300)])
def test_quantised_weights_are_the_cpus(target, weights, depth):
    """Both hold the same codes. The CPU rounds each row to 8 bits, and the GPU both factors to bfloat16."""
    sketch = Sketch(35, weights=weights)
    x = sketch.linear(sketch.rows(64), depth)
    sketch.map("add", sketch.linear(sketch.linear(x, 19), depth), x)
    model, exact = sketch.compile(target), sketch.expected()
    errors = [
        np.linalg.norm(each.sequence().commit(sketch.ids, all_logits=True) - exact) / np.linalg.norm(exact)
        for each in (model, sketch.compile(TARGETS["generic"]))
    ]
    assert 0.5 * errors[1] < errors[0] <= 1.05 * errors[1] < {"int8": 0.02, "int4": 0.2}[weights]
    assert f"matmul_{weights}" in {call.kernel for call in model.engine.image.calls}


def test_a_size_past_the_kernels_limit_is_refused(target):
    with pytest.raises(TensorliftError, match="at most 256 elements in a key, and this model has 257"):
        recurrent.delta_rule(2, 1, 1, 257, 1, decay=0.9).compile(target)


@pytest.mark.parametrize(
    ("make", "sizes"), [(scans.delta_rule, (2, 3, 5)), (scans.running_softmax, (3,)), (scans.coupled, (5,))]
)
def test_scan(target, make, sizes):
    assert any("scan" in kernel for kernel in make(6, *sizes).check(target))
