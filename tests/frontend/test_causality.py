"""A loaded model is exact for every length up to its context, or it is refused."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tensorlift
from tensorlift import Mask, RefusedError, TensorliftError
from tensorlift.frontend.lift import lift_model
from tests.support import assert_matches_eager, random_ids, titled


class Wrapped(nn.Module):
    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.function, self.embed, self.head = function, nn.Embedding(211, 8), nn.Linear(8, 211)
        self.places = nn.Parameter(torch.randn(1, 40, 8))
        self.register_buffer("table", torch.randn(50, 8))
        self.register_buffer("allowed", torch.ones(60, 60).tril().view(1, 1, 60, 60))

    def forward(self, ids):
        return self.head(self.function(self, self.embed(ids), ids))


def attend(x, mask):
    return F.scaled_dot_product_attention(x[:, None], x[:, None], x[:, None], mask)[:, 0]


def within(x, start, end):
    return (torch.arange(x.shape[1]) >= start) & (torch.arange(x.shape[1]) < end)


def ago(x):
    return torch.arange(x.shape[1])[:, None] - torch.arange(x.shape[1])


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda m, x, ids: x - x.sum(1, keepdim=True), "reduces over the tokens"),
        (lambda m, x, ids: x.softmax(1), "reduces over the tokens"),
        (lambda m, x, ids: x + x[:, :1], "moves values between tokens"),
        (lambda m, x, ids: torch.cat([x[:, 1:], x[:, :1]], 1), "tokens"),
        (lambda m, x, ids: x.flip(1), "mixes tokens"),
        (lambda m, x, ids: x.mT.reshape(1, -1, 8), "interleaves the tokens"),
        (lambda m, x, ids: x / x.shape[1], "number of tokens"),
        (lambda m, x, ids: x * (torch.arange(x.shape[1]) / x.shape[1])[:, None], "total number of tokens"),
        (lambda m, x, ids: x / (x.abs() + 1e-12 * torch.arange(x.shape[1]).max()), "total number of tokens"),
        (lambda m, x, ids: x if x.shape[1] > 4 else -x, "branches on the number of tokens"),
        (lambda m, x, ids: attend(x, None), "see later ones"),
        (lambda m, x, ids: attend(x, (ago(x) >= 0) & (ago(x) != 1000)), "none of causal"),
        (lambda m, x, ids: attend(x, (ago(x) >= 0) | (ago(x) < -3000)), "none of causal"),
        (lambda m, x, ids: attend(x, (ago(x) >= 0) & (ids == ids.T)), "neither by the distance"),
        (
            lambda m, x, ids: attend(x, (ago(x) >= 0) | (within(x, 1080, 1083) & within(x, 1080, 1083)[:, None])),
            "none of",
        ),
        (lambda m, x, ids: attend(x, (ago(x) == 0) | (ago(x) > 0) & ~within(x, 777, 778)), "none of causal"),
        (lambda m, x, ids: attend(x, (ago(x) >= 0) & (ago(x) != 3977)), "none of causal"),
        (lambda m, x, ids: x * (ids + 2**24 == 2**24 + 1)[..., None], "too large to be exact"),
        (lambda m, x, ids: x * (ids * 1000003 + 1 - ids * 1000003)[..., None], "too large to be exact"),
        (lambda m, x, ids: 2 * x if x.shape[1] == 1 else x, "a single token"),
        (lambda m, x, ids: torch.fft.fft(x).real, "fft"),
        (lambda m, x, ids: x + m.embed(ids + 1), "cannot be checked"),
        (lambda m, x, ids: x + m.embed(ids.where(ids < 100, 211)), "cannot be checked"),
        (lambda m, x, ids: x + m.embed(ids.where(ids < 100, -1)), "cannot be checked"),
        (lambda m, x, ids: x + m.table[ids.where(ids < 50, 0)], "cannot be checked"),
        (lambda m, x, ids: x + x.topk(0).values.prod(-1, keepdim=True), "chooses nothing"),
    ],
)
def test_refused(function, reason):
    with pytest.raises(RefusedError, match=reason) as raised:
        tensorlift.load(Wrapped(function), context=4096)
    assert raised.value.refusals[0].location.startswith("test_causality.py:")


@pytest.mark.parametrize(
    ("function", "context"),
    [
        (lambda m, x, ids: x + m.places[:, : x.shape[1]], 40),
        (lambda m, x, ids: x + m.table[: x.shape[1]], 50),
        (lambda m, x, ids: x + m.table[torch.arange(x.shape[1]) + 3], 47),
        (lambda m, x, ids: x + m.embed(torch.arange(x.shape[1]) + 2), 209),
        (lambda m, x, ids: attend(x, m.allowed[:, :, : x.shape[1], : x.shape[1]] == 1), 60),
        (lambda m, x, ids: x if x.shape[1] < 33 else -x, 32),
        (lambda m, x, ids: x * torch.arange(x.shape[1]).max().clamp(min=900), 901),
        (lambda m, x, ids: x * (3 * ids + 1)[..., None], 131_072),
        (lambda m, x, ids: x * (ids != 5)[..., None], 131_072),
        (lambda m, x, ids: x + m.embed(ids.where(ids < 100, 210)), 131_072),
        (lambda m, x, ids: x + m.table[torch.where(ids > 5, 1, 0)], 131_072),
        (lambda m, x, ids: F.conv1d(x.mT, m.table[:4].T[:, None], padding=3, groups=8).mT[:, : x.shape[1]], 131_072),
    ],
)
def test_the_context_ends_where_the_code_stops_being_the_same(function, context):
    module = Wrapped(function)
    model = tensorlift.load(module)
    assert model.context == context
    assert_matches_eager(model, module, random_ids(min(context, 300)))


def test_a_sum_of_nothing_is_zero():
    module = Wrapped(lambda m, x, ids: x + x[..., :0].sum(-1, keepdim=True) + x[..., :0] @ m.table[:0])
    assert_matches_eager(tensorlift.load(module), module, random_ids(9))


def test_a_window_is_found_far_beyond_the_traced_length():
    def function(m, x, ids):
        return attend(x, torch.zeros(()).where((ago(x) >= 0) & (ago(x) < 70_001), -math.inf))

    assert titled(tensorlift.load(Wrapped(function)).program, "Attention")[0].mask == Mask(True, window=70_001)


def test_a_module_must_return_logits():
    with pytest.raises(TensorliftError, match=r"returns \[1, 211\]"):
        tensorlift.load(Wrapped(lambda m, x, ids: x.amax(1)))


@pytest.mark.parametrize("body", ["-x if ids.shape[1] == 100 else x", "[x, -x][bool(ids.shape[1] == 100)]"])
def test_a_branch_in_code_without_a_file_ends_the_context(body):
    module = torch.nn.Embedding(5, 5)
    module.forward = eval(f"lambda ids: (lambda x: {body})(weight[ids])", {"weight": module.weight})
    assert lift_model(module, 4096).program.context == 99
