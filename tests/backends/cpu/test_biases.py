"""Attention's biases, against the reference."""

import math

import numpy as np
import pytest

from tensorlift import Mask, specs
from tests.sketch import Sketch, T

HEADS, KEY_HEADS, SIZE = 6, 2, 5


def biased(tokens, mask, softcap, kinds):
    sketch = Sketch(tokens)

    def per_head(heads, width, **options):
        return sketch.permute(sketch.reshape(sketch.rows(heads * width, **options), 1, T, heads, width), 0, 2, 1, 3)

    def padding():
        """Hides the first keys, so that their queries see none, and later a whole window of them."""
        values = sketch.random.standard_normal((tokens, HEADS))
        values[:2] = values[tokens // 2 : -2] = values[5::7, 0] = -math.inf
        return sketch.reshape(per_head(HEADS, 1, values=values), HEADS, 1, T)

    operands = {
        "slopes": lambda: dict(slopes=sketch.weight(HEADS, values=np.linspace(-0.01, 0.5, HEADS))),
        "table": lambda: dict(distance_bias=sketch.weight(HEADS, 1, 19)),
        "own tables": lambda: dict(distance_bias=sketch.reshape(per_head(HEADS, 131), HEADS, T, 131)),
        "own sinks": lambda: dict(sinks=sketch.reshape(per_head(HEADS, 1), HEADS, T)),
        "padding": lambda: dict(key_bias=padding()),
    }
    q, k, v = (per_head(heads, SIZE) for heads in (HEADS, KEY_HEADS, KEY_HEADS))
    given = {name: x for kind in kinds for name, x in operands[kind]().items()}
    y = sketch.add(
        lambda y: specs.AttentionSpec(q, k, v, y, 0.4, HEADS // KEY_HEADS, mask, softcap, **given), 1, HEADS, T, SIZE
    )
    sketch.permute(y, 0, 2, 1, 3)
    return sketch


CASES = [
    (Mask(True), 3.0, ("slopes", "own tables", "own sinks", "padding")),
    (Mask(True, window=140), None, ("table", "padding")),
]


@pytest.mark.parametrize(("mask", "softcap", "kinds"), CASES)
def test_biases(target, mask, softcap, kinds):
    assert "attention_float32" in biased(301, mask, softcap, kinds).check(target)
