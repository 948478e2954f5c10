"""Kernels trust an encoder's Program, so one from an export is checked for all that they assume."""

import pytest
from msgspec import UNSET
from msgspec.structs import replace

from tensorlift import Mask, TensorliftError, specs
from tensorlift.specs.indices import MAX_INDEX, Indices
from tensorlift.specs.operands import loose_statics, runs_on_tokens
from tensorlift.specs.validation import check_indices, check_program
from tests.sketch import EncoderSketch, Sketch, T


def attending(sketch, changes=lambda sketch: {}):
    x = sketch.rows(4)
    fields = dict(distance_bias=sketch.weight(1, 1, 4), key_distance_bias=x, buckets=(3, 0, 1), mask=Mask(ahead=2))
    fields |= changes(sketch)
    sketch.add(lambda y: specs.AttentionSpec(x, x, x, y, 1.0, **{"group": 1} | fields), 1, T, 4)
    return sketch.program()


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        (lambda s: dict(buckets=(4, 0, 1)), "a bucket is outside 0 to 3"),
        (lambda s: dict(buckets=(-1,)), "a bucket is outside 0 to 3"),
        (lambda s: dict(buckets=(0, 1)), "as many for each side"),
        (lambda s: dict(buckets=(), distance_bias=UNSET), "has no buckets"),
        (lambda s: dict(buckets=UNSET, key_distance_bias=UNSET), "needs buckets"),
        (lambda s: dict(distance_bias=UNSET, key_distance_bias=UNSET), "need a table of distances"),
        (lambda s: dict(distance_bias=s.weight(1, 1, 5)), "two of one size"),
        (lambda s: dict(key_distance_bias=s.weight(1, 1, 4)), r"must be \[1, T, 4\]"),
        (lambda s: dict(mask=Mask(ahead=0)), "its reach ahead is 0 tokens"),
        (lambda s: dict(padding=(1,)), "it has no `padding`"),
    ],
)
def test_attention_is_checked(changes, problem):
    check_program(attending(EncoderSketch(3)))
    with pytest.raises(TensorliftError, match=problem):
        check_program(attending(EncoderSketch(3), changes))


@pytest.mark.parametrize("kept", ["mask", "buckets", "key_distance_bias"])
def test_a_language_model_has_no_field_of_an_encoder(kept):
    plain = dict(mask=Mask(True), buckets=UNSET, key_distance_bias=UNSET)
    check_program(attending(Sketch(3), lambda sketch: plain))
    with pytest.raises(TensorliftError, match="only an encoder has"):
        check_program(attending(Sketch(3), lambda sketch: {name: x for name, x in plain.items() if name != kept}))


def test_pooled_values_are_computed_for_each_text():
    sketch = EncoderSketch(3)
    sketch.linear(sketch.reshape(sketch.pool("mean", sketch.rows(4)), 1, 4), 2, bias=True)
    check_program(program := sketch.program())
    assert all(runs_on_tokens(program, spec) for spec in program.specs)
    assert loose_statics(program) == [program.specs[-1].bias]


def as_weight(sketch, x, row):
    sketch.add(lambda y: specs.LinearSpec(row, row, y), 1, 1)


@pytest.mark.parametrize(
    ("finish", "problem"),
    [
        (lambda s, x, row: s.map("add", x, row), "hands a pooled value back"),
        (as_weight, "takes its weights from a pooled value"),
        (lambda s, x, row: s.pool("sum", row), "must have an axis of size T"),
        (lambda s, x, row: s.add(lambda y: specs.PoolSpec("sum", x, y), 1, 4), r"must be \[1, 1, 4\]"),
        (lambda s, x, row: s.map("abs", x), "it pools, so its one output must be"),
        (lambda s, x, row: s.reshape(row, 2, 2), "its one output must be"),
        (lambda s, x, row: s.map("abs", s.weight(1, 4)), "its one output must be"),
    ],
)
def test_pooling_is_checked(finish, problem):
    sketch = EncoderSketch(3)
    finish(sketch, x := sketch.rows(4), sketch.reshape(sketch.pool("first", x), 1, 4))
    with pytest.raises(TensorliftError, match=problem):
        check_program(sketch.program())


def test_a_language_model_has_no_marks_and_no_pool():
    sketch = EncoderSketch(3)
    x = sketch.rows(4)
    sketch.pool("sum", x)
    with pytest.raises(TensorliftError, match="reduces over the tokens"):
        check_program(replace(sketch.program(x), is_encoder=False))
    sketch.mark("pooled", 2)
    with pytest.raises(TensorliftError, match="its one input must be"):
        check_program(replace(sketch.program(x), is_encoder=False))


def test_a_mark_must_fit_every_table_that_it_indexes():
    sketch = EncoderSketch(9)
    types, unused, tables = sketch.mark("token_types", 2), sketch.mark("pooled", 2), map(sketch.weight, (5, 3), (4, 4))
    for table in tables:
        sketch.add(lambda y, table=table: specs.EmbeddingSpec(types, table, y), 1, T, 4)
    assert Indices(sketch.program()).mark_limits == {types: 3, unused: MAX_INDEX}
    check_indices(sketch.program(), sketch._weights.get)
    x, column = sketch.rows(2), sketch.reshape(types, 1, T, 1)
    sketch.add(lambda y: specs.GatherSpec(x, column, y), 1, T, 1)
    with pytest.raises(TensorliftError, match="indices of this GatherSpec may be out of range"):
        check_indices(sketch.program(), sketch._weights.get)
