"""Random programs of views, maps, norms and matmuls must survive fusion and buffer reuse."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorlift
from tensorlift import Epsilon, Mask, ReductionKind, TensorliftError, specs
from tensorlift.backends.cpu.targets import select_target
from tests.sketch import Sketch, T
from tests.support import small_model

WIDTH = 12
OPS = [
    "linear",
    "biased",
    "halves",
    "tanh",
    "add",
    "mul",
    "norm",
    "head_norm",
    "shuffle",
    "concat",
    "fold",
    "transpose",
    "softmax",
    "static_norm",
    "ranks",
]


def grow(sketch, op, x, other):
    def part(source, start, count, step=1):
        return sketch.add(lambda y: specs.SliceSpec(source, y, 2, start, step), 1, T, count)

    match op:
        case "linear" | "biased":
            return sketch.linear(x, WIDTH, bias=op == "biased")
        case "halves":
            both = sketch.linear(x, 2 * WIDTH, bias=True)
            return sketch.map("mul", sketch.map("sigmoid", part(both, 0, WIDTH, 2)), part(both, 1, WIDTH, 2))
        case "tanh":
            return sketch.map(op, x)
        case "add" | "mul":
            return sketch.map(op, x, other)
        case "norm" | "head_norm":
            heads = 1 if op == "norm" else 3
            return sketch.add(
                lambda y: specs.L2NormSpec(x, y, specs.Tokens(heads), WIDTH // heads, Epsilon(0.1)), 1, T, WIDTH
            )
        case "shuffle":
            indices = tuple(sketch.random.integers(WIDTH, size=WIDTH).tolist())
            return sketch.add(lambda y: specs.TakeSpec(x, y, 2, indices), 1, T, WIDTH)
        case "concat":
            parts = part(x, 7, 5), part(other, 1, 7)
            return sketch.add(lambda y: specs.ConcatSpec(parts, y, 2), 1, T, WIDTH)
        case "fold":
            return sketch.map("add", other, sketch.add(lambda y: specs.FoldSpec("amax", x, y), 1, T, 1))
        case "softmax":
            return sketch.add(lambda y: specs.ReductionSpec(ReductionKind.SOFTMAX, x, y, T, WIDTH, None), 1, T, WIDTH)
        case "static_norm":
            row, gain = sketch.weight(1, 1, WIDTH), sketch.weight(WIDTH)
            rows = sketch.add(lambda y: specs.ExpandSpec(row, y), 1, T, WIDTH)
            return sketch.add(lambda y: specs.LayerNormSpec(rows, y, T, WIDTH, Epsilon(0.1), gain), 1, T, WIDTH)
        case "ranks":  # integers, for any reader of floats
            scores = sketch.rows(WIDTH)
            return sketch.add(lambda y: specs.TopKSpec(scores, y, WIDTH), 1, T, WIDTH)
    return sketch.reshape(sketch.permute(sketch.reshape(x, 1, T, 3, 4), 0, 1, 3, 2), 1, T, WIDTH)


@settings(max_examples=30)
@given(st.lists(st.tuples(st.sampled_from(OPS), st.integers(1, 3), st.integers(1, 5)), min_size=2, max_size=12))
def test_random_programs(choices):
    sketch = Sketch(9)
    values = [sketch.rows(WIDTH)]
    for op, first, second in choices:
        values.append(grow(sketch, op, values[-min(first, len(values))], values[-min(second, len(values))]))
    sketch.check(select_target())


def test_hidden_states_are_the_rows_of_a_head_in_two_parts():
    sketch = Sketch(9)
    x = sketch.rows(WIDTH)
    hidden = grow(sketch, "softmax", x, x)
    parts = sketch.linear(hidden, 5, bias=True), sketch.linear(hidden, 7)
    sketch.add(lambda y: specs.ConcatSpec(parts, y, 2), 1, T, WIDTH)
    model = sketch.compile(select_target())
    np.testing.assert_allclose(model.hidden_states(sketch.ids.tolist()), sketch.value(hidden)[0], rtol=1e-5)


def test_heads_over_different_rows_give_no_hidden_states():
    sketch = Sketch(2)
    x = sketch.rows(WIDTH)
    sketch.map("add", sketch.linear(x, 5), sketch.linear(grow(sketch, "norm", x, x), 5))
    with pytest.raises(TensorliftError, match="one linear head"):
        sketch.compile(select_target()).hidden_states([0, 1])


def test_values_are_not_rounded_to_the_keys_narrower_type():
    sketch = Sketch(3)
    x = sketch.rows(WIDTH)
    k, v = sketch.linear(x, 4, "float16"), sketch.map("mul", sketch.linear(x, 4), 1e6)
    sketch.add(lambda y: specs.AttentionSpec(k, k, v, y, 0.5, mask=Mask(True)), 1, T, 4)
    assert "attention_float32" in sketch.check(select_target())


@pytest.mark.parametrize("model_type", ["llama", "qwen2"])
def test_a_layer_is_four_matmuls_rope_and_attention_and_layers_share_kernels(model_type):
    calls = tensorlift.load(small_model(model_type, num_hidden_layers=3)).engine.image.calls
    kernels = [call.kernel for call in calls if not call.kernel.startswith(("lookup", "select", "merge"))]
    assert kernels[:12] == kernels[12:24] == kernels[24:36] and len(kernels) == 38
    assert sum("matmul" in kernel for kernel in kernels[:12]) == 4
