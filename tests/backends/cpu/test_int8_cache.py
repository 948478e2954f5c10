"""Attention over keys and values in 8 bits, against the float64 reference."""

import numpy as np
import pytest

from tensorlift import Mask, TensorliftError, specs
from tensorlift.backends.cpu.targets import select_target
from tensorlift.backends.image import PAGE_TOKENS
from tensorlift.checkpoint.coded import hartley
from tests.backends.cpu.test_biases import CASES, biased
from tests.backends.cpu.test_kernels import attention
from tests.backends.cpu.test_preview import previewed
from tests.sketch import Sketch, T

# Rounding to 8 bits moves a value by up to 2⁻⁸ of its head's largest, and a score by as much for each factor.
TOLERANCE = 2**-6


def in_int8(sketch):
    sketch.kv = "int8"
    return sketch


def attending(q, k, v):
    """Of one head, with these rows."""
    sketch, size = in_int8(Sketch(len(q))), q.shape[1]
    q, k, v = (sketch.reshape(sketch.rows(size, values=x), 1, 1, T, size) for x in (q, k, v))
    sketch.add(lambda y: specs.AttentionSpec(q, k, v, y, size**-0.5, 1, Mask(True), None, None), 1, 1, T, size)
    return sketch


@pytest.mark.parametrize(
    ("dtype", "heads", "group", "size", "value_size", "mask", "softcap", "sinks"),
    [
        ("bfloat16", 1, 7, 21, 70, Mask(True, window=131), 3.0, True),
        ("bfloat16", 3, 1, 64, 96, Mask(True), None, False),
        ("float16", 2, 2, 10, 6, Mask(True, chunk=100), None, True),
        ("float32", 1, 1, 1, 3, Mask(True, window=1), None, False),
        ("float32", 1, 2, 512, 80, Mask(True), None, False),
    ],
)
def test_variants(target, dtype, heads, group, size, value_size, mask, softcap, sinks):
    sketch = in_int8(attention(261, dtype, heads, group, size, value_size, mask, softcap, sinks))
    assert f"attention_int8_as_{dtype}" in sketch.check(target, TOLERANCE)


@pytest.mark.parametrize(("mask", "softcap", "kinds"), CASES)
def test_biases(target, mask, softcap, kinds):
    assert "attention_int8_as_float32" in in_int8(biased(301, mask, softcap, kinds)).check(target, TOLERANCE)


def test_heads_that_8_bits_hold_lose_nothing(target):
    """So the tolerance above hides no other error. A head of 48 is three blocks of 16."""
    random, tokens, size = np.random.default_rng(0), 140, 48
    places = np.arange(16)
    rotation = np.kron(hartley(3), (-1.0) ** np.bitwise_count(places[:, None] & places))
    codes = random.integers(-126, 127, (2, tokens, size)).astype(float)
    # A little under, so that no rounding error lifts the least scale past the power of two.
    codes[..., 5] = 127 - 1e-3
    k, v = codes * 2.0 ** random.integers(-6, -2, (2, tokens, 1)) @ rotation / size
    attending(random.standard_normal((tokens, size)), k, v).check(target, 2e-5)


def test_an_outlier_channel_does_not_swamp_the_others():
    q, k, v = np.random.default_rng(0).standard_normal((3, 200, 96))
    q[:, 7], k[:, 7] = 0, 60
    sketch = attending(q, k, v)
    error = sketch.compile(select_target()).sequence().commit(sketch.ids, all_logits=True) - sketch.expected()
    step = 60 / 127
    unrotated = attending(q, np.round(k / step) * step, v).expected() - sketch.expected()
    assert np.linalg.norm(error) < np.linalg.norm(unrotated) / 4


def test_special_values_reach_only_the_tokens_that_see_them(target):
    q, k, v = np.random.default_rng(0).standard_normal((3, 12, 34))
    k[1], v[2], v[3], v[4] = 0, 0, v[3] * 1e-25, v[4] * 1e25
    k[8, 33], k[9, 0], v[10, 33], v[11, 0] = np.nan, np.inf, np.nan, -np.inf
    sequence = attending(q, k, v).compile(target).sequence()
    clean, expected = sequence.commit(range(8), all_logits=True), attending(q[:8], k[:8], v[:8]).expected()
    assert (abs(clean - expected).max(1) <= TOLERANCE * abs(expected).max(1)).all()
    for token in range(8, 12):
        sequence.rewind(6)
        logits = sequence.commit([6, 7, token], all_logits=True)
        assert np.isnan(logits[2]).all()
        np.testing.assert_array_equal(logits[:2], clean[6:])
        sequence.rewind(7)
        np.testing.assert_array_equal(sequence.commit([7]), clean[7])


def test_latent_attention_is_refused():
    sketch = in_int8(Sketch(2))
    k = sketch.reshape(sketch.rows(8), 1, 1, T, 8)
    v = sketch.add(lambda y: specs.SliceSpec(k, y, 3, 0, 1), 1, 1, T, 6)
    sketch.add(lambda y: specs.AttentionSpec(k, k, v, y, 0.3, 1, Mask(True), None, None), 1, 1, T, 6)
    with pytest.raises(TensorliftError, match="kv='int8' does not take latent attention"):
        sketch.compile(select_target())


def test_previews_forks_rewinds_and_threads_change_no_bit(target):
    sketch = in_int8(attention(260, "bfloat16", 2, 3, 64, 64, Mask(True), None, False))
    sketch.preview = specs.Preview((), ())
    model, ids = sketch.compile(target), sketch.ids
    assert model.engine.image.pools[0].page_bytes == PAGE_TOKENS * 2 * (64 + 64 + 4)
    committed = sketch.compile(target, threads=1).sequence().commit(ids, all_logits=True)
    for prefix, rows in (0, 1), (125, 7), (131, 128):
        np.testing.assert_array_equal(previewed(model, prefix, rows)[-1], committed[prefix + rows - 1])
    sequence = model.sequence()
    sequence.commit(ids[:131])
    fork = sequence.fork()
    sequence.rewind(125)
    sequence.commit(ids[::-1][:20])
    np.testing.assert_array_equal(fork.commit(ids[131:], all_logits=True), committed[131:])
    sequence.rewind(125)
    np.testing.assert_array_equal(sequence.commit(ids[125:], all_logits=True), committed[125:])
