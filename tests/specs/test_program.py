import json
import math
from pathlib import Path

import pytest
import torch

import tensorlift
from tensorlift import Epsilon, L2NormSpec, Program, ReductionKind, ReductionSpec, SwiGluSpec, Symbol, TensorliftError

X, Y = Symbol("x"), Symbol("y")


def test_specs_are_frozen_hashable_and_equal_by_value():
    spec = L2NormSpec(X, Y, 2, 4, Epsilon(1e-6))
    assert len({spec, L2NormSpec(Symbol("x"), Y, 2, 4, Epsilon(1e-6)), SwiGluSpec(8, X, X, Y)}) == 2
    assert spec != L2NormSpec(X, Y, 2, 4, Epsilon(math.nextafter(1e-6, 1)))
    with pytest.raises(AttributeError):
        spec.rows = 3


@pytest.mark.parametrize("value", [-1e-9, math.inf, math.nan])
def test_an_epsilon_is_finite_and_not_negative(value):
    with pytest.raises(TensorliftError, match="finite"):
        Epsilon(value)
    assert float(Epsilon(0)) == 0.0


def test_reduction_kinds_are_ordered_and_check_their_fields():
    assert sorted({ReductionKind.SOFTMAX, ReductionKind.RMSNORM}) == [ReductionKind.RMSNORM, ReductionKind.SOFTMAX]
    with pytest.raises(TensorliftError, match="no eps"):
        ReductionSpec(ReductionKind.SOFTMAX, X, Y, 1, 2, Epsilon(0.1))
    with pytest.raises(TensorliftError, match="needs an eps"):
        ReductionSpec(ReductionKind.RMSNORM, X, Y, 1, 2, None)


@pytest.fixture(scope="module")
def program():
    def function(x):
        return torch.rms_norm(x, (4,), eps=1e-7).masked_fill(x > 1, -math.inf).softmax(-1).cumprod(0)

    return tensorlift.lift(function, torch.ones(2, 4))


def test_json_round_trip(program):
    text = program.to_json()
    assert Program.from_json(text) == program
    assert hash(Program.from_json(text)) == hash(program)
    assert '"Rmsnorm"' in text and '"Softmax"' in text
    assert json.loads(text)["version"] == 1


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda fields: fields | {"version": 2}, "format 2"),
        (lambda fields: fields | {"specs": fields["specs"][::-1]}, "before it is defined"),
        (lambda fields: fields | {"locations": []}, "locations"),
        (lambda fields: fields | {"specs": [{"spec": "Unknown"}]}, "Unknown"),
        (lambda fields: fields | {"later": 1}, "unknown field `later`"),
        (lambda fields: fields | {"specs": [x | {"later": 1} for x in fields["specs"]]}, "unknown field `later`"),
        (lambda fields: [], "not a Program"),
    ],
)
def test_damaged_json_is_refused(program, damage, message):
    with pytest.raises(TensorliftError, match=message):
        Program.from_json(json.dumps(damage(json.loads(program.to_json()))))


def test_format_1_opens_whole():
    text = Path(__file__).with_name("program_format_1.json").read_text()
    assert json.loads(Program.from_json(text).to_json()) == json.loads(text)
