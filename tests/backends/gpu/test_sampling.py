"""Sampling on the device follows the rules of the host's."""

import math

import numpy as np
import pytest
import torch

from tensorlift import TensorliftError
from tensorlift.backends.gpu.sampling import draw_rows
from tensorlift.decoding.sampling import Sampler, Sampling

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
P = np.array([0.1, 0.3, 0.05, 0.3, 0.1, 0.15])


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({}, range(6)),
        ({"top_k": 4}, [0, 1, 3, 4, 5]),
        ({"top_p": 0.8}, [0, 1, 3, 5]),
        ({"top_p": 0}, [1]),
        ({"top_k": 3, "top_p": 0.79}, [1, 3]),
        ({"min_p": 0.4}, [1, 3, 5]),
    ],
)
def test_evenly_spread_draws_give_the_filtered_distribution(options, kept):
    logits, uniforms = torch.tensor(0.5 * np.log(P), device=DEVICE).float().expand(1000, 6), np.arange(1000) / 1000
    tokens = draw_rows(logits, Sampling(0.5, **options), [], [], uniforms.tolist()).cpu()
    expected = P * np.isin(range(6), kept)
    np.testing.assert_allclose(np.bincount(tokens, minlength=6) / 1000, expected / expected.sum(), atol=1.1e-3)
    assert set(tokens.tolist()) == set(kept)


def test_penalties_count_the_drafts_before_each_row():
    sampling = Sampling(repetition_penalty=1.3, presence_penalty=0.2, frequency_penalty=0.4)
    rows, host, device = (
        np.tile(np.float32([1, 2, -0.1, 2, 0.5]), (12, 1)),
        Sampler(sampling),
        Sampler(sampling, draw_rows),
    )
    expected = []
    for sampler in host, device:
        sampler.record(1)
    for token_id in host.picks(rows, 0):
        host.record(token_id)
        expected.append(token_id)
    assert list(device.picks(torch.tensor(rows, device=DEVICE), 0, expected[:-1])) == expected
    assert set(expected) == {0, 1, 3, 4}


@pytest.mark.parametrize(("value", "cause"), [(math.nan, "NaN"), (math.inf, "infinite")])
def test_logits_that_are_not_finite_are_an_error_only_once_reached(value, cause):
    picks = Sampler(Sampling(1.0), draw_rows).picks(torch.tensor([[-math.inf, 0], [0, value]], device=DEVICE), 7, [1])
    assert next(picks) == 1
    with pytest.raises(TensorliftError, match=f"position 8: its logits are {cause}"):
        next(picks)
