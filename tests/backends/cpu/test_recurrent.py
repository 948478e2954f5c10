"""The convolution, the delta rule and scans against their float64 references."""

import numpy as np
import pytest

from tensorlift import Epsilon, specs
from tests import scans
from tests.sketch import Sketch, T


def convolution(tokens, channels, taps):
    sketch = Sketch(tokens)
    x, weight = sketch.permute(sketch.rows(channels), 0, 2, 1), sketch.weight(channels, taps)
    y = sketch.add(lambda y: specs.CausalConvSpec(x, weight, y), 1, channels, T)
    sketch.permute(sketch.map("mul", y, sketch.map("sigmoid", y)), 0, 2, 1)
    return sketch


@pytest.mark.parametrize(("channels", "taps"), [(1, 1), (37, 2), (512, 4), (70, 41)])
def test_causal_conv_with_its_activation(target, channels, taps):
    assert convolution(77, channels, taps).check(target)[1:3] == ["causal_conv", "remember"]


def delta_rule(tokens, key_heads, heads, key_size, value_size, decay):
    sketch = Sketch(tokens)

    def per_head(count, size):
        return sketch.reshape(sketch.rows(count * size), 1, T, count, size)

    def normalised(x):
        rows = specs.Tokens(key_heads)
        return sketch.add(lambda y: specs.L2NormSpec(x, y, rows, key_size, Epsilon(1e-6)), *sketch.shape(x))

    q, k = (normalised(per_head(key_heads, key_size)) for _ in range(2))
    v, beta = per_head(heads, value_size), sketch.map("sigmoid", sketch.rows(heads))
    g = sketch.rows(heads, values=np.log(decay) * (1 + sketch.random.random((tokens, heads))))
    sketch.add(lambda y: specs.GatedDeltaSpec(q, k, v, g, beta, y, key_size**-0.5), 1, T, heads, value_size)
    return sketch


@pytest.mark.parametrize("sizes", [(1, 1, 1, 1), (17, 17, 2, 3), (2, 6, 21, 70), (1, 2, 128, 128)])
def test_gated_delta(target, sizes):
    assert "gated_delta" in delta_rule(130, *sizes, decay=0.95).check(target)


def test_a_steep_decay_stays_finite(target):
    sketch = delta_rule(64, 2, 2, 16, 16, decay=1e-12)
    assert np.isfinite(sketch.expected()).all()
    sketch.check(target)


@pytest.mark.parametrize(
    ("make", "sizes", "kernel"),
    [
        (scans.delta_rule, (3, 21, 70), "scan"),
        (scans.running_softmax, (1,), "serial_scan"),
        (scans.running_softmax, (2 * 257,), "scan"),
        (scans.coupled, (37,), "serial_scan"),
    ],
)
def test_scan(target, make, sizes, kernel):
    assert kernel in make(41, *sizes).check(target)
