"""Routing and expert kernels against their float64 references."""

import math

import numpy as np
import pytest

from tensorlift import specs
from tests.sketch import Sketch, T
from tests.targets import matmul_tolerance


def top_k(sketch, scores, k):
    return sketch.add(lambda y: specs.TopKSpec(scores, y, k), *sketch.shape(scores)[:-1], k)


def experts(sketch, x, ids, count, outputs, dtype):
    *leading, depth = sketch.shape(x)
    cube = sketch.weight(count, outputs, depth, dtype=dtype, scale=depth**-0.5)
    return sketch.add(lambda y: specs.ExpertLinearSpec(x, ids, cube, y), *leading, outputs)


def for_each_choice(sketch, x, k):
    depth = sketch.shape(x)[-1]
    row = sketch.reshape(x, 1, T, 1, 1, depth)
    return sketch.add(lambda y: specs.ExpandSpec(row, y), 1, T, k, 1, depth)


@pytest.mark.parametrize(("count", "k"), [(1, 1), (7, 7), (33, 5), (256, 8)])
def test_top_k_gives_ties_to_the_lower_index(target, count, k):
    sketch = Sketch(40)
    values = sketch.random.choice([-math.inf, -1, 0, 0.5, 2, math.nan], (40, count))
    values[0] = -math.inf
    top_k(sketch, sketch.rows(count, values=values), k)
    sketch.check(target, 0)


def test_gather(target):
    sketch = Sketch(9)
    x, scores = (sketch.reshape(sketch.rows(3 * 13), 1, T, 3, 13) for _ in range(2))
    indices = top_k(sketch, scores, 4)
    sketch.add(lambda y: specs.GatherSpec(x, indices, y), 1, T, 3, 4)
    sketch.check(target, 0)


def gated_experts(tokens, count, k, dtype, width=77):
    sketch = Sketch(tokens)
    x, ids = for_each_choice(sketch, sketch.rows(45), k), top_k(sketch, sketch.rows(count), k)
    gate, up = (experts(sketch, x, ids, count, width, dtype) for _ in range(2))
    hidden = sketch.add(lambda y: specs.SwiGluSpec(specs.Tokens(width * k), gate, up, y), 1, T, k, 1, width)
    experts(sketch, hidden, ids, count, 19, dtype)
    return sketch


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize(("tokens", "count", "k"), [(1, 1, 1), (5, 40, 3), (512, 3, 2)])
def test_a_gated_expert_is_two_matmuls(target, dtype, tokens, count, k):
    kernels = gated_experts(tokens, count, k, dtype).check(target, matmul_tolerance(target, dtype))
    assert kernels[-3:] == [f"expert_matmul_{dtype}_map", f"stage_{dtype}", f"expert_matmul_{dtype}"]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_experts_whose_outputs_are_stored_past_the_caches(target, dtype, monkeypatch):
    """The pass of all tokens is large enough for that, and those of one token are not."""
    monkeypatch.setattr(type(target), "uncached_output_bytes", 4096)
    gated_experts(50, 5, 3, dtype, width=80).check(target, matmul_tolerance(target, dtype))


def test_experts_of_several_slices(target):
    sketch = Sketch(30)
    ids = top_k(sketch, sketch.rows(3), 2)
    experts(sketch, for_each_choice(sketch, sketch.rows(2100), 2), ids, 3, 70, "bfloat16")
    sketch.check(target, matmul_tolerance(target, "bfloat16"))


def test_every_row_may_choose_one_expert(target):
    sketch = Sketch(512)
    ids = top_k(sketch, sketch.rows(9, values=np.tile(np.arange(9) == 5, (512, 1))), 1)
    experts(sketch, for_each_choice(sketch, sketch.rows(20), 1), ids, 9, 11, "float32")
    sketch.check(target)
