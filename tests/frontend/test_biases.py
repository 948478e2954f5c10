"""What attention adds to its scores is computed exactly, or refused."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tensorlift
from tensorlift import Mask, Program, RefusedError, Tokens
from tensorlift.frontend.lift import lift_model
from tests.support import assert_matches_eager, random_ids, titled

pytestmark = pytest.mark.filterwarnings("ignore:The context is")

HEADS, SIZE, PAD = 3, 4, 5
T = Tokens()


class Attending(nn.Module):
    """One layer, whose `attend(module, q, k, v, ids)` is given."""

    def __init__(self, attend):
        super().__init__()
        torch.manual_seed(0)
        self.attend, self.embed, self.head = attend, nn.Embedding(211, 3 * HEADS * SIZE), nn.Linear(HEADS * SIZE, 211)
        self.buckets, self.rates = nn.Embedding(16, HEADS), nn.Parameter(torch.randn(HEADS, 1, 1) - 2)
        self.table, self.profiles = nn.Parameter(torch.randn(HEADS, 199)), nn.Parameter(torch.randn(SIZE, 9))
        self.register_buffer("slopes", 0.7 ** torch.arange(1.0, HEADS + 1).view(HEADS, 1, 1))

    def forward(self, ids):
        q, k, v = self.embed(ids).view(1, -1, 3, HEADS, SIZE).permute(2, 0, 3, 1, 4)
        return self.head(self.attend(self, q, k, v, ids).transpose(1, 2).flatten(2))


def ago(ids):
    return torch.arange(ids.shape[1])[:, None] - torch.arange(ids.shape[1])


def adding(bias, filler=-math.inf, shown=lambda ids: ago(ids) >= 0):
    def attend(m, q, k, v, ids):
        return (q @ k.mT / 2 + bias(m, q, ids)).masked_fill(~shown(ids), filler).softmax(-1) @ v

    return attend


def fused(mask):
    return lambda m, q, k, v, ids: F.scaled_dot_product_attention(q, k, v, mask(m, ids))


def alibi(m, q, ids):
    return -m.slopes * ago(ids).abs()


def t5(m, q, ids):
    distance = torch.max(ago(ids), torch.zeros_like(ago(ids)))
    coarse = 8 + (torch.log(distance.float() / 8) / math.log(100 / 8) * 8).long()
    return m.buckets(torch.where(distance < 8, distance, torch.min(coarse, torch.full_like(coarse, 15)))).permute(
        2, 0, 1
    )[None]


def per_query(m, q, ids):
    return (q @ m.profiles).gather(-1, ago(ids).clamp(0, 8).expand(1, HEADS, -1, -1))


def padded(m, ids):
    return (ago(ids) >= 0) & (ids != PAD)[:, None, None]


def biases_of(program):
    (spec,) = titled(program, "Attention")
    named = {name: getattr(spec, name) for name in ("slopes", "distance_bias", "key_bias")}
    return {name: program.shape(symbol) for name, symbol in named.items() if symbol}


SLOPES, KEYS = {"slopes": (HEADS,)}, {"key_bias": (HEADS, 1, T)}
SPELLINGS = {
    "alibi": (adding(alibi, -1e9), SLOPES),
    "t5": (adding(t5), {"distance_bias": (HEADS, 1, 74)}),
    "padding and alibi": (
        fused(lambda m, ids: torch.where(padded(m, ids), alibi(m, None, ids), -math.inf)),
        SLOPES | KEYS,
    ),
    "by the key's position": (adding(lambda m, q, ids: m.slopes * torch.arange(ids.shape[1])), SLOPES),
    "from the last key": (adding(lambda m, q, ids: m.slopes * torch.arange(1 - ids.shape[1], 1)), SLOPES),
    "learned slopes": (adding(lambda m, q, ids: -ago(ids) * m.rates.exp()), SLOPES),
    "logarithmic": (
        adding(lambda m, q, ids: -m.rates.exp() * ago(ids).abs().log1p()),
        {"distance_bias": (HEADS, 1, 300)},
    ),
    "t5 in chunks": (
        adding(t5, shown=lambda ids: (ago(ids) >= 0) & (ago(ids) <= torch.arange(ids.shape[1])[:, None] % 70)),
        {"distance_bias": (HEADS, 1, 55)},
    ),
    "per query": (adding(per_query), {"distance_bias": (HEADS, T, 9)}),
    "padding": (fused(padded), KEYS),
    "forgetting": (adding(lambda m, q, ids: (c := F.logsigmoid(q[..., :1]).cumsum(2)) - c.mT), KEYS),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_bias_is_exact(spelling):
    attend, expected = SPELLINGS[spelling]
    module, ids = Attending(attend), random_ids(200)
    ids[[0, 1, 9, 130]] = PAD
    model = tensorlift.load(module, context=300)
    assert model.context == 300 and biases_of(model.program) == expected and not model.program.refusals
    assert Program.from_json(model.program.to_json()) == model.program
    assert_matches_eager(model, module, ids)


@pytest.mark.parametrize("bias", [alibi, t5])
def test_a_bias_does_not_limit_the_context(bias):
    program = lift_model(Attending(adding(bias)), 131_072).program
    assert program.context == 131_072 and titled(program, "Attention")[0].mask == Mask(True)


def test_the_context_ends_with_a_table_of_distances():
    module = Attending(adding(lambda m, q, ids: m.table[:, ago(ids) + 99]))
    model = tensorlift.load(module, context=300)
    assert model.context == 100 and "outside its 199 rows" in model.engine.image.context_note
    assert_matches_eager(model, module, random_ids(100))


def test_padding_that_a_finite_number_hides_may_come_anywhere_but_first():
    module, ids = Attending(adding(lambda m, q, ids: 0, -1e9, lambda ids: padded(None, ids))), random_ids(30)
    ids[[1, 2, 29]] = PAD
    model = tensorlift.load(module, context=50)
    assert_matches_eager(model, module, ids)
    with pytest.raises(tensorlift.TensorliftError, match=f"cannot begin with the id {PAD}"):
        model.sequence().commit(ids[1:])


def mildly_padded(m, q, k, v, ids):
    return (q @ k.mT).masked_fill(ids == PAD, -1e4).masked_fill(ago(ids) < 0, -math.inf).softmax(-1) @ v


def test_a_mask_that_large_scores_would_outweigh_says_so():
    module = Attending(adding(alibi, -1e4))
    with pytest.warns(UserWarning, match=r"test_biases.py:\d+  this attention hides keys with a number above -65504"):
        assert_matches_eager(tensorlift.load(module, context=50), module, random_ids(50))
    for attend in mildly_padded, lambda m, q, k, v, ids: (q @ k.mT + (ago(ids) < 0) * -1e4).softmax(-1) @ v:
        (notice,) = lift_model(Attending(attend), 50).program.refusals
        assert "above -65504" in notice.reason


def with_sink(attend):
    def sunk(m, q, k, v, ids):
        scores = (q @ k.mT + attend(m, q, ids)).masked_fill(ago(ids) < 0, -math.inf)
        return torch.cat([q[..., :1], scores], -1).softmax(-1)[..., 1:] @ v

    return sunk


def test_a_sink_is_not_blind_to_what_whole_rows_gain():
    module = Attending(with_sink(lambda m, q, ids: 0.1 * m.slopes * torch.arange(ids.shape[1]) + (ago(ids) < 3)))
    model = tensorlift.load(module, context=50)
    assert biases_of(model.program) == KEYS | {"distance_bias": (HEADS, 1, 4)}
    assert_matches_eager(model, module, random_ids(50))


def position(ids):
    return torch.arange(ids.shape[1])


REFUSED = {
    "absolute": (
        adding(lambda m, q, ids: alibi(m, q, ids) * (position(ids)[:, None] < 250)),
        "neither by the distance",
    ),
    "scaled by the length": (adding(lambda m, q, ids: position(ids) / ids.shape[1]), "total number of tokens"),
    "not causal": (adding(alibi, shown=lambda ids: ago(ids) > -2), "none of causal"),
    "a mild filler": (adding(alibi, -100), "hides a key"),
    "outweighed by its bias": (
        lambda m, q, k, v, ids: (q @ k.mT + 40 * position(ids) + (ago(ids) < 0) * -1e4).softmax(-1) @ v,
        "raises some keys",
    ),
    "a mild window": (adding(lambda m, q, ids: (ago(ids) > 20) * -1e4), "-65504 or less"),
    "a mild floor": (
        lambda m, q, k, v, ids: (q @ k.mT).clamp(min=-1e4).masked_fill(ago(ids) < 0, -math.inf).softmax(-1) @ v,
        "no scale, soft cap",
    ),
    "documents": (fused(lambda m, ids: (ago(ids) >= 0) & (ids == ids.T)), "neither by the distance"),
    "seen from before": (fused(lambda m, ids: (ago(ids) >= 0) | (ids == PAD)), "later ones"),
    "hidden queries": (adding(lambda m, q, ids: (ids.T == PAD) * -1e9), "whole queries"),
    "padding in a window": (adding(alibi, -1e9, lambda ids: padded(None, ids) & (ago(ids) < 9)), "finite number"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_another_bias_is_refused(case):
    attend, reason = REFUSED[case]
    with pytest.raises(RefusedError, match=reason) as raised:
        lift_model(Attending(attend), 300)
    assert raised.value.refusals[0].location.startswith("test_biases.py:")
