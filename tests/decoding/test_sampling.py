import math

import numpy as np
import pytest
import torch
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from tensorlift.decoding import distribution
from tensorlift.decoding.filters import top_k_indices, top_p_indices
from tensorlift.decoding.sampling import Sampler, Sampling
from tensorlift.errors import TensorliftError


def random_logits(size, spread=3.0):
    logits = np.random.default_rng(size).normal(0, spread, size).astype(np.float32)
    logits.flags.writeable = False
    return logits


def warp(logits, *warpers):
    scores = torch.tensor(logits, dtype=torch.float64)[None]
    for warper in warpers:
        scores = warper(None, scores)
    return scores[0].softmax(-1).numpy()


def draws(logits, count, **options):
    sampler = Sampler(Sampling(**{"seed": 0, "temperature": 1.0, **options}))
    return [sampler.pick(logits, position) for position in range(count)]


@pytest.mark.parametrize("size", [7, 1025, 50257])
def test_filters_keep_what_transformers_keeps(size):
    logits = random_logits(size)
    for values in (logits, logits.round(), np.sort(logits)):
        for k in (1, 5, size // 3, size - 1):
            assert np.array_equal(top_k_indices(values, k), np.flatnonzero(warp(values, TopKLogitsWarper(k))))
    weights = np.exp(logits - logits.max())
    for p in (0.0, 0.3, 0.9, 0.99):
        kept = top_p_indices(weights, weights.sum(dtype=np.float64), p)
        assert np.array_equal(kept, np.flatnonzero(warp(logits, TopPLogitsWarper(p))))


def test_top_p_keeps_the_first_of_equal_tokens():
    assert set(draws(np.zeros(8, np.float32), 100, top_p=0.5)) == {0, 1, 2, 3}


@pytest.mark.parametrize(
    ("options", "warpers"),
    [
        ({}, []),
        ({"top_k": 5}, [TopKLogitsWarper(5)]),
        ({"top_p": 0.8}, [TopPLogitsWarper(0.8)]),
        ({"min_p": 0.1}, [MinPLogitsWarper(0.1)]),
        (
            {"top_k": 30, "top_p": 0.9, "min_p": 0.08},
            [TopKLogitsWarper(30), TopPLogitsWarper(0.9), MinPLogitsWarper(0.08)],
        ),
    ],
)
@pytest.mark.parametrize("head_depth", [18.0, 3.5, 1.0])
def test_draws_follow_the_filtered_distribution(options, warpers, head_depth, monkeypatch):
    monkeypatch.setattr(distribution, "_HEAD_DEPTH", head_depth)  # a shallow head makes the tail matter
    logits, count = random_logits(700), 5000
    expected = count * warp(logits, TemperatureLogitsWarper(1.3), *warpers)
    observed = np.bincount(draws(logits, count, temperature=1.3, **options), minlength=len(logits))
    assert not observed[expected == 0].any()
    assert np.all(np.abs(observed - expected) < 4.5 * np.sqrt(expected) + 2)


def test_a_draw_depends_only_on_seed_and_position():
    logits = random_logits(1000, spread=1.0)
    sampler = Sampler(Sampling(temperature=1.0, seed=0))
    assert [sampler.pick(logits, position) for position in reversed(range(20))][::-1] == draws(logits, 20)
    assert draws(logits, 20, seed=-1) != draws(logits, 20)
    assert Sampler(Sampling()).seed != Sampler(Sampling()).seed


def test_penalties_apply_in_order():
    penalties = Sampler(Sampling(frequency_penalty=0.5, presence_penalty=1.0, repetition_penalty=2.0))
    for token_id in (0, 0, 1, 2):
        penalties.record(token_id)
    logits = np.array([6, 1, -1, 3], np.float32)
    assert penalties.penalised(logits).tolist() == [2, -1, -5, 3]
    assert logits.tolist() == [6, 1, -1, 3]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("temperature", "expected"), [(0, {299}), (1e-320, {299}), (1e300, {3, 299})])
def test_extreme_temperatures_never_pick_a_forbidden_token(temperature, expected):
    logits = np.full(300, -np.inf, np.float32)
    logits[[3, 299]] = 1, 20
    assert set(draws(logits, 50, temperature=temperature)) == expected


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize(
    ("logits", "cause"), [([9, math.nan, 1], "NaN"), ([0, math.inf], "infinite"), ([-math.inf] * 2, "infinite")]
)
def test_unusable_logits(logits, cause, temperature):
    with pytest.raises(TensorliftError, match=cause):
        draws(np.array(logits, np.float32), 1, temperature=temperature)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *((name, value) for name in Sampling.__struct_fields__ for value in (math.nan, math.inf, "1", True)),
        *[("temperature", -1), ("top_k", -1), ("top_k", 1.5), ("top_p", 1.1), ("min_p", -1), ("repetition_penalty", 0)],
    ],
)
def test_bad_options_are_named(name, value):
    with pytest.raises(TensorliftError, match=f"{name} must be"):
        Sampling(**{name: value})
