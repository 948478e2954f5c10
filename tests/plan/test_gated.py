"""Which matrices are quantised with the sizes that a gated matmul foretells for their inputs."""

import pytest

from tensorlift import Epsilon, ReductionKind, specs
from tensorlift.plan import make_plan
from tensorlift.plan.statics import Statics
from tensorlift.weights.store import stacks_of
from tests.backends.cpu.test_experts import gated_experts
from tests.sketch import Sketch, T


def planned(sketch, weights="int8"):
    statics = Statics(sketch.program(), sketch._weights.__getitem__, {})
    return statics, stacks_of(make_plan(statics.program, statics), weights)


def linked(sketch, weights="int8"):
    return [stack for stack in planned(sketch, weights)[1] if stack.gate_and_up]


def gated(sketch, x):
    gate, up = (sketch.linear(x, 16) for _ in range(2))
    return sketch.add(lambda y: specs.SwiGluSpec(specs.Tokens(16), gate, up, y), 1, T, 16)


BETWEEN = {
    "nothing": lambda sketch, x: x,
    "two rows": lambda sketch, x: sketch.reshape(x, 1, T, 2, 8),
    "a slice": lambda sketch, x: sketch.add(lambda y: specs.SliceSpec(x, y, 2, 0, 1), 1, T, 8),
    "a norm": lambda sketch, x: sketch.add(
        lambda y: specs.ReductionSpec(ReductionKind.RMSNORM, x, y, T, 16, Epsilon(1e-6)), 1, T, 16
    ),
}


@pytest.mark.parametrize("between", BETWEEN)
def test_only_a_matmul_that_reads_the_results_as_they_are_is_linked(between):
    sketch = Sketch(3)
    sketch.linear(BETWEEN[between](sketch, gated(sketch, sketch.rows(5))), 7)
    assert len(linked(sketch)) == (between == "nothing")
    assert not linked(sketch, "auto")


def test_experts_are_linked_and_their_key_depends_on_it():
    statics, (*_, gate_up, down) = planned(gated_experts(3, 4, 2, "float32"))
    assert down.gate_and_up == gate_up.matrices
    assert down.origin(statics) != down._replace(gate_and_up=()).origin(statics)


def test_a_matrix_that_follows_two_gated_matmuls_is_stored_once():
    sketch = Sketch(3)
    x, down = sketch.rows(5), sketch.weight(5, 16)
    for _ in range(2):
        hidden = gated(sketch, x)
        x = sketch.add(lambda y, hidden=hidden: specs.LinearSpec(hidden, down, y), 1, T, 5)
    _, stacks = planned(sketch)
    assert [stack.matrices[0][0].symbol for stack in stacks].count(down) == 1
