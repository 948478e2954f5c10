"""A block's kernels against their float64 references."""

import numpy as np
import pytest

from tensorlift import GdnPreviewSpec, GdnPreviewWeights, Mask, ReductionKind, ReductionSpec, specs
from tensorlift.backends.image import MAX_BLOCK_ROWS
from tensorlift.reference import mixers, preview
from tensorlift.reference.rows import softmax
from tests.backends.cpu.test_kernels import attention
from tests.sketch import Sketch, T


def previewed(model, prefix, rows):
    sequence = model.sequence()
    if prefix:
        sequence.commit(np.arange(prefix))
    return sequence.preview(prefix + np.arange(rows))


@pytest.mark.parametrize(
    ("key_heads", "heads", "key_size", "value_size", "taps", "decay_history"),
    [(1, 1, 1, 1, 1, True), (2, 6, 21, 70, 4, True), (1, 2, 128, 128, 3, False)],
)
def test_a_delta_layers_preview(target, key_heads, heads, key_size, value_size, taps, decay_history):
    blocks = (0, 1), (2, 7), (41, 32), (50, 40), (3, MAX_BLOCK_ROWS)
    check_a_delta_layer(target, key_heads, heads, key_size, value_size, taps, decay_history, blocks)


def check_a_delta_layer(target, key_heads, heads, key_size, value_size, taps, decay_history, blocks):
    tokens = max(90, *map(sum, blocks))
    sketch, keys = Sketch(tokens), key_heads * key_size
    channels = 2 * keys + heads * value_size
    x, weight = (
        sketch.permute(sketch.rows(channels), 0, 2, 1),
        sketch.weight(channels, taps, scale=(taps * keys) ** -0.5),
    )
    conv = sketch.add(lambda y: specs.CausalConvSpec(x, weight, y), 1, channels, T)
    mixed = sketch.permute(conv, 0, 2, 1)

    def part(start, count, size):
        run = sketch.add(lambda y: specs.SliceSpec(mixed, y, 2, start, 1), 1, T, count * size)
        return sketch.reshape(run, 1, T, count, size)

    q, k, v = part(0, key_heads, key_size), part(keys, key_heads, key_size), part(2 * keys, heads, value_size)
    g, beta = (sketch.rows(heads, values=sign * sketch.random.random((tokens, heads)) / 4) for sign in (-1, 1))
    y = sketch.add(lambda y: specs.GatedDeltaSpec(q, k, v, g, beta, y, 0.3), 1, T, heads, value_size)
    right = sketch.weight(channels * (taps - 1), scale=(taps * keys) ** -0.5)
    weights = GdnPreviewWeights(right, *(sketch.weight(heads) for _ in range(3)))
    sketch.preview = specs.Preview((GdnPreviewSpec(conv, y, weights, decay_history),))
    model = sketch.compile(target)

    weights = GdnPreviewWeights(*map(sketch.value, vars(weights).values()))
    x, mixed, g, beta = sketch.value(x)[0].T, *(sketch.value(symbol)[0] for symbol in (mixed, g, beta))
    for prefix, rows in blocks:
        block = slice(prefix, prefix + rows)
        u = np.vstack([mixed[:prefix], mixed[block] + preview.right_taps(x[block], weights.conv_right)])
        q, k, v = np.split(u, [keys, 2 * keys], 1)
        q, k = (each.reshape(len(u), key_heads, -1).repeat(heads // key_heads, 1) for each in (q, k))
        v, is_prefix = v.reshape(len(u), heads, -1), (np.arange(len(u)) < prefix)[:, None]
        # With neither decay nor writes, a row only reads the committed state.
        gates = (each[None, : len(u)] * is_prefix for each in (g, beta))
        recalled = 0.3 * mixers.gated_delta(q[None], k[None], v[None], *gates)[0, block]
        recalled = recalled * np.exp(g[block, :, None] * decay_history)
        expected = preview.gdn_preview(q[block], k[block], v[block], recalled, weights).reshape(rows, -1)
        np.testing.assert_allclose(previewed(model, prefix, rows), expected, atol=2e-5 * abs(expected).max())


def test_the_last_row_of_a_block_attends_as_a_committed_one(target):
    sketch = attention(260, "bfloat16", 2, 3, 21, 7, Mask(True), None, False)
    sketch.preview = specs.Preview((), ())
    model = sketch.compile(target)
    committed = model.sequence().commit(sketch.ids, all_logits=True)
    for prefix, rows in (0, 1), (125, 7), (127, 2), (131, MAX_BLOCK_ROWS):
        np.testing.assert_array_equal(previewed(model, prefix, rows)[-1], committed[prefix + rows - 1])


def router(logits, k, top_p):
    sketch = Sketch(len(logits))
    x, experts = sketch.rows(logits.shape[1], values=logits), logits.shape[1]
    y = sketch.add(lambda y: ReductionSpec(ReductionKind.SOFTMAX, x, y, T, experts, None), 1, T, experts)
    sketch.preview = specs.Preview((), (specs.CoresetSpec(y, k, top_p),))
    return sketch


@pytest.mark.parametrize(
    ("rows", "top_p", "kept"),
    [
        *(
            ([[0.5, 0.3, 0.1, 0.1], [0.2, 0.1, 0.6, 0.1]], *case)
            for case in [(0.8, [0, 2]), (0.9, [0, 1, 2]), (0, [0])]
        ),
        ([[0.1, 0.4, 0.1, 0.4]], 0.5, [1]),
        ([[0.1, 0.4, 0.1, 0.4]], 1.0, [1, 3]),
    ],
)
def test_coresets_worked_by_hand(target, rows, top_p, kept):
    sketch = router(np.log(rows), 2, top_p)
    assert np.flatnonzero(previewed(sketch.compile(target), 0, len(rows))[0]).tolist() == kept
    assert np.flatnonzero(softmax(preview.coreset(*sketch.preview.coresets, np.log(rows)))[0]).tolist() == kept


@pytest.mark.parametrize(("experts", "k"), [(37, 3), (256, 8)])
def test_a_coreset_narrows_previews_and_nothing_else(target, experts, k):
    logits = np.random.default_rng(0).standard_normal((40, experts)).astype(np.float32)
    sketch = router(logits, k, 0.9)
    model = sketch.compile(target)
    np.testing.assert_allclose(model.sequence().commit(sketch.ids, all_logits=True), sketch.expected(), rtol=1e-5)
    for rows in 1, 7, 32:
        expected = softmax(preview.coreset(*sketch.preview.coresets, logits[3 : 3 + rows].astype(np.float64)))
        np.testing.assert_allclose(previewed(model, 3, rows), expected, rtol=1e-5)
