"""Attention with an indexer, with a cache that it writes in place, and through FlexAttention."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import tensorlift
from tensorlift import Mask, RefusedError
from tensorlift.frontend.lift import lift_model
from tests.frontend.test_biases import HEADS, SIZE, SLOPES, Attending, ago, biases_of, fused
from tests.support import assert_matches_eager, eager_logits, random_ids, titled

pytestmark = pytest.mark.filterwarnings("ignore:The context is", "ignore:flex_attention called without")


def indexed(choose):
    def attend(m, q, k, v, ids):
        scores = (q @ v.mT).relu().sum(1).masked_fill(ago(ids) < 0, -math.inf)
        best = choose(scores.topk(min(20, ids.shape[1])).indices)
        chosen = torch.zeros_like(scores, dtype=torch.bool).scatter(-1, best, True)
        return F.scaled_dot_product_attention(q, k, v, chosen & (ago(ids) >= 0))

    return Attending(attend)


def test_sparse_attention_runs_as_far_as_it_is_plain():
    module = indexed(lambda best: best)
    model = tensorlift.load(module)
    assert model.context == 20 and "leaves keys out" in model.engine.image.context_note
    assert_matches_eager(model, module, random_ids(20))


def test_an_indexer_whose_order_counts_is_refused():
    with pytest.raises(RefusedError, match="which keys score highest"):
        lift_model(indexed(lambda best: best[..., :1]), 300)


def caching(attend, keep=torch.nn.Module.register_buffer):
    module = Attending(attend)
    for name in "keys", "values":
        keep(module, name, torch.randn(2, HEADS, 40, SIZE))
    module.register_buffer("causal", torch.ones(40, 40, dtype=torch.bool).tril())
    return module


def up_to_the_last_token(m, q, k, v, ids):
    tokens, m.keys = ids.shape[1], m.keys.to(q)
    m.keys[:1, :, :tokens], m.values[:1, :, :tokens] = k, v
    return F.scaled_dot_product_attention(q, m.keys[:1, :, :tokens], m.values[:1, :, :tokens], is_causal=True)


def over_the_whole_cache(m, q, k, v, ids, ahead=0):
    positions = torch.arange(ids.shape[1])
    m.keys[:1, :, positions] = k
    m.values[:1].index_copy_(2, positions, v)
    return F.scaled_dot_product_attention(q, m.keys[:1], m.values[:1], m.causal[positions + ahead])


@pytest.mark.parametrize("attend", [up_to_the_last_token, over_the_whole_cache])
def test_a_cache_that_is_written_in_place(attend):
    module = caching(attend)
    before = module.keys.clone()
    model = tensorlift.load(module)
    assert model.context == 40 and torch.equal(module.keys, before)
    assert_matches_eager(model, module, random_ids(40))


def test_a_cache_in_a_plain_attribute():
    module = caching(up_to_the_last_token, setattr)
    model = tensorlift.load(module)
    assert model.context == 40
    assert_matches_eager(model, module, random_ids(40))


@pytest.mark.parametrize(
    "attend",
    [
        lambda m, q, k, v, ids: m.values[:1, :, :1] * 2 + up_to_the_last_token(m, q, k, v, ids),
        lambda m, q, k, v, ids: up_to_the_last_token(m, q, k, v, ids) + m.values[1:, :, :1],
    ],
    ids=["before", "after"],
)
def test_what_an_earlier_call_left_in_an_attribute_is_refused(attend):
    with pytest.raises(RefusedError, match="cache"):
        lift_model(caching(attend, setattr), 300)


@pytest.mark.parametrize(
    "attend",
    [
        lambda m, q, k, v, ids: up_to_the_last_token(m, q, k, v, ids) + m.keys[1:, :, :1],
        lambda *arguments: over_the_whole_cache(*arguments, ahead=1),
    ],
    ids=["another sequence's", "an unwritten row"],
)
def test_what_an_earlier_call_left_in_a_cache_is_refused(attend):
    with pytest.raises(RefusedError, match="cache"):
        lift_model(caching(attend), 300)


def test_windows_over_padded_tokens():
    def attend(m, q, k, v, ids):
        padded = F.pad(v.mT, (3, 0))[..., -(ids.shape[1] + 3) :]
        return (padded.unfold(-1, 4, 1).transpose(2, 3) * k[..., None, :]).sum(-1)

    module = Attending(attend)
    assert_matches_eager(tensorlift.load(module, context=50), module, random_ids(50))


@pytest.mark.parametrize(
    "last", [lambda x: x[:, [-1]], lambda x: x[:, -1:], lambda x: x[:, -1]], ids=["list", "slice", "index"]
)
def test_each_token_gets_the_last_logits_of_its_prefix(last):
    module, ids = Attending(fused(lambda m, ids: ago(ids) >= 0)), random_ids(20)
    module.head = torch.nn.Sequential(torch.nn.LayerNorm(HEADS * SIZE), module.head)
    expected = eager_logits(module, ids)
    module.head.register_forward_pre_hook(lambda _, inputs: last(*inputs))
    model = tensorlift.load(module, context=50)
    assert titled(model.program, "LayerNorm")
    np.testing.assert_allclose(model.sequence().commit(ids, all_logits=True), expected, atol=1e-5)


def test_no_token_may_read_the_last():
    module = Attending(lambda m, q, k, v, ids: (q + k[:, :, -1:])[:, :, -1:] + v)
    with pytest.raises(RefusedError, match="moves values between tokens"):
        lift_model(module, 50)


def test_flex_attention():
    compiled = torch.compile(flex_attention, backend="eager")

    def attend(m, q, k, v, ids):
        def score_mod(score, batch, head, query, key):
            return 5 * torch.tanh(score / 5) + m.slopes.flatten()[head] * (key - query)

        def mask_mod(batch, head, query, key):
            return (query >= key) & (query - key < 30)

        mask = create_block_mask(mask_mod, None, None, ids.shape[1], ids.shape[1], device="cpu")
        return compiled(q, k[:, :1], v[:, :1], score_mod, mask, enable_gqa=True)

    module = Attending(attend)
    model = tensorlift.load(module, context=300)
    (spec,) = titled(model.program, "Attention")
    assert (spec.mask, spec.softcap, spec.group) == (Mask(True, window=30), 5, HEADS)
    assert model.context == 300 and biases_of(model.program) == SLOPES
    assert_matches_eager(model, module, random_ids(100))


def test_a_block_mask_for_one_length_is_refused():
    mask = create_block_mask(lambda batch, head, query, key: query >= key, None, None, 7, 7, device="cpu")
    with pytest.raises(RefusedError, match="made beforehand"):
        lift_model(Attending(lambda m, q, k, v, ids: flex_attention(q, k, v, block_mask=mask)), 300)
