"""An encoder's attention, pooling and passes, against the reference."""

import math
import threading
import time

import numpy as np
import pytest

from tensorlift import Mask, specs
from tensorlift.backends.cpu.call_table import StepTable
from tensorlift.backends.cpu.targets import select_target
from tensorlift.errors import BadValueError
from tests.sketch import EncoderSketch, T
from tests.targets import matmul_tolerance

HOST = select_target()
HEADS, KEY_HEADS = 4, 2
BUCKETS = (9, 9, 8, 7, 7, 6, 0, 1, 2, 2, 3, 4, 5)


def attending(sketch, mask, softcap=None, kinds=(), size=5, value_size=5, dtype=None):
    def per_head(heads, width, **options):
        x = sketch.linear(sketch.rows(8), heads * width, dtype) if dtype else sketch.rows(heads * width, **options)
        return sketch.permute(sketch.reshape(x, 1, T, heads, width), 0, 2, 1, 3)

    def padding():
        values = sketch.random.standard_normal((len(sketch.ids), HEADS))
        values[::3] = -math.inf
        return sketch.reshape(per_head(HEADS, 1, values=values), HEADS, 1, T)

    operands = {
        "slopes": lambda: dict(slopes=sketch.weight(HEADS, values=np.linspace(-0.01, 0.5, HEADS))),
        "table": lambda: dict(distance_bias=sketch.weight(HEADS, 1, 10)),
        "queries' tables": lambda: dict(distance_bias=sketch.reshape(per_head(HEADS, 10), HEADS, T, 10)),
        "keys' tables": lambda: dict(key_distance_bias=sketch.reshape(per_head(HEADS, 10), HEADS, T, 10)),
        "buckets": lambda: dict(buckets=BUCKETS),
        "sinks": lambda: dict(sinks=sketch.weight(HEADS)),
        "own sinks": lambda: dict(sinks=sketch.reshape(per_head(HEADS, 1), HEADS, T)),
        "padding": lambda: dict(key_bias=padding()),
    }
    q, k, v = per_head(HEADS, size), per_head(KEY_HEADS, size), per_head(KEY_HEADS, value_size)
    given = {name: x for kind in kinds for name, x in operands[kind]().items()}
    y = sketch.add(lambda y: specs.AttentionSpec(q, k, v, y, 0.4, 2, mask, softcap, **given), 1, HEADS, T, value_size)
    return sketch.reshape(sketch.permute(y, 0, 2, 1, 3), 1, T, HEADS * value_size)


@pytest.mark.parametrize(
    ("mask", "softcap", "kinds"),
    [
        (Mask(), 3.0, ("slopes", "queries' tables", "keys' tables", "buckets", "own sinks")),
        (Mask(window=70, ahead=9), None, ("table", "buckets", "padding")),
    ],
)
def test_attention_with_biases(target, mask, softcap, kinds):
    attending(sketch := EncoderSketch(203), mask, softcap, kinds)
    assert "text_attention" in sketch.check(target)


@pytest.mark.parametrize(
    ("mask", "kinds"), [(Mask(), ()), (Mask(True), ("table", "sinks")), (Mask(chunk=50), ()), (Mask(True, 3), ())]
)
def test_attention_over_a_text_of_several_passes(mask, kinds):
    attending(sketch := EncoderSketch(1100), mask, kinds=kinds, size=33, value_size=18)
    assert "text_attention" in sketch.check(HOST)


def test_attention_in_bfloat16(target):
    attending(sketch := EncoderSketch(131), Mask(), size=35, value_size=35, dtype="bfloat16")
    assert "text_attention" in sketch.check(target, 4 * matmul_tolerance(target, "bfloat16"))


def test_pooling(target):
    sketch = EncoderSketch(520)
    x = sketch.rows(21)
    parts = tuple(sketch.linear(sketch.pool(op, x), 7) for op in ("first", "last", "sum", "mean", "amax"))
    sketch.add(lambda y: specs.ConcatSpec(parts, y, 2), 1, 1, 35)
    assert {"pool_first", "pool_last", "pool_sum", "pool_mean", "pool_amax"} <= set(sketch.check(target))


@pytest.mark.parametrize("op", ["first", "last"])
def test_only_the_pooled_token_goes_through_the_last_layers(op):
    sketch = EncoderSketch(600)
    sketch.pool(op, sketch.linear(attending(sketch, Mask()), 9))
    assert sketch.check(HOST)[-3:] == ["select_rows", "stage_float32", "matmul_float32"]


def marked(tokens):
    sketch = EncoderSketch(tokens)
    weights, types = sketch.reshape(sketch.mark("pooled", 2), 1, T, 1), sketch.mark("token_types", 3)
    table = sketch.weight(3, 6)
    x = sketch.map("add", sketch.rows(6), sketch.add(lambda y: specs.EmbeddingSpec(types, table, y), 1, T, 6))
    sketch.pool("sum", sketch.map("mul", x, weights))
    return sketch


def test_marks():
    assert "pool_sum" in marked(700).check(HOST)


def test_each_text_has_its_own_recurrent_state():
    sketch = EncoderSketch(1030)
    x, taps = sketch.permute(sketch.rows(7), 0, 2, 1), sketch.weight(7, 3)
    sketch.permute(sketch.add(lambda y: specs.CausalConvSpec(x, taps, y), 1, 7, T), 0, 2, 1)
    assert "remember" in sketch.check(HOST)


def test_other_passes_can_run_between_a_long_text_s_steps(monkeypatch):
    attending(sketch := EncoderSketch(1100), Mask())
    engine, long, short, rows, run = sketch.guarded(HOST), sketch.text(1100), sketch.text(9), [], StepTable.run
    expected = engine.encode([1100], **long)

    def run_and_interrupt(steps, team, step, values, first_row):
        run(steps, team, step, values, first_row)
        rows.append(values["tokens"])
        engine.encode([9], **short)

    monkeypatch.setattr(StepTable, "run", run_and_interrupt)
    np.testing.assert_array_equal(engine.encode([1100], **long), expected)
    assert rows == [512, 512, 76] * sum(call.starts_step for call in engine.image.calls)


def test_inputs_are_checked_before_any_pass():
    engine, good = marked(9).guarded(HOST), dict(lengths=[2], ids=[0, 8], pooled=[0, 1], token_types=[2, 0])
    assert engine.encode([], [], pooled=[], token_types=[]).shape == (0, 6)
    for bad, message in [
        (dict(lengths=[0, 2]), "length in tokens must be from 1 to 9, not 0"),
        (dict(lengths=[10]), "from 1 to 9, not 10"),
        (dict(lengths=[3]), "a value for every one"),
        (dict(ids=[0, 9]), "token id must be from 0 to 8, not 9"),
        (dict(ids=[0, 2**32]), "token id must be"),
        (dict(ids=[0.0, 1.0]), "must be an integer"),
        (dict(token_types=[0, 3]), "token_types must be from 0 to 2, not 3"),
        (dict(other=[0, 0]), "this encoder takes"),
    ]:
        with pytest.raises(BadValueError, match=message):
            engine.encode(**good | bad)


def test_solo_passes_stop_for_a_thread_that_waits():
    sketch = marked(300)
    engine, text = sketch.guarded(HOST), sketch.text(200 * 40)
    expected, launch, counts = engine.encode([200] * 40, **text), engine.executable.launch_solo, []

    def take_a_turn():
        with engine.turns:
            counts.append("other")

    def launch_as_another_waits(*given):
        if not counts:
            threading.Thread(target=take_a_turn).start()
            while not engine.turns.is_wanted.value:
                time.sleep(0.001)
        counts.append(launch(*given))
        return counts[-1]

    engine.executable.launch_solo = launch_as_another_waits
    np.testing.assert_array_equal(engine.encode([200] * 40, **text), expected)
    assert counts == [engine.threads, "other", 40 - engine.threads]
