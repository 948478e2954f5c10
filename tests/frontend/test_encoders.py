"""An encoder's masks, biases and pooling are computed exactly, or refused."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tensorlift import Mask, Program, RefusedError, Tokens
from tensorlift.backends.cpu import system
from tensorlift.backends.cpu.targets import select_target
from tensorlift.compiler.cache import uncached
from tensorlift.compiler.generate import build_image
from tensorlift.compiler.settings import Settings, backend_for
from tensorlift.compiler.traced import write_trace
from tensorlift.frontend.encoder import lift_encoder
from tensorlift.frontend.language_model import lift_language_model
from tensorlift.reference.contract import FLOAT32_LIMIT, relative_rms_error
from tensorlift.runtime.encoding import EncoderEngine
from tensorlift.specs import Symbol
from tensorlift.specs.indices import MAX_INDEX, Indices
from tests.frontend.test_biases import HEADS, PAD, Attending, ago, alibi, fused
from tests.support import titled

CONTEXT, WIDTH, T = 150, 6, Tokens()
MARKS = ("token_types", "pooled")


def assert_exact(module, marks=()):
    """On the kernels, for texts that hold the pad id anywhere. Returns the Program."""
    program, constants, tables, note = lift_encoder(module, CONTEXT, marks, has_weights=True)
    assert note is None and not program.refusals and Program.from_json(program.to_json()) == program
    backend, random = backend_for("cpu", select_target(), 1), np.random.default_rng(0)
    with system.temporary_folder() as directory:
        write_trace(directory, program, constants, tables, note)
        weights = {Symbol(name): x.detach().numpy() for name, x in module.named_parameters()}
        build_image(directory, weights.__getitem__, directory, Settings(backend), uncached(directory))
        engine = EncoderEngine(directory, backend)
    for length in 1, 2, 11, CONTEXT:
        ids, given = random.integers(211, size=length), {name: random.integers(2, size=length) for name in marks}
        ids[length // 2 :: 5] = PAD if length > 1 else 0
        for values in given.values():
            values[-1] = 1
        with torch.no_grad():
            expected = module(*(torch.from_numpy(x)[None] for x in (ids, *given.values()))).flatten(0, -2).numpy()
        assert relative_rms_error(engine.encode([length], ids, **given), expected) <= FLOAT32_LIMIT, length
    return program


def adding(bias=lambda m, q, k, ids: 0, shown=None, filler=-math.inf):
    def attend(m, q, k, v, ids):
        scores = q @ k.mT / 2 + bias(m, q, k, ids)
        return (scores.masked_fill(~shown(ids), filler) if shown else scores).softmax(-1) @ v

    return attend


def positions(ids):
    return torch.arange(ids.shape[1])


def bucketed(m, q, k, ids):
    distance = ago(ids).abs()
    coarse = (4 + (torch.log(distance.float() / 4) / math.log(60 / 4) * 4).long()).clamp(max=7)
    return m.buckets(torch.where(distance < 4, distance, coarse) + 8 * (ago(ids) < 0)).permute(2, 0, 1)


def by_content(x, m, distances, before=3):
    return (x @ m.profiles).gather(-1, (distances + before).clamp(0, 8).expand(1, HEADS, -1, -1)) / 3


def of_query(m, q, k, ids):
    return by_content(q, m, ago(ids))


def of_key(m, q, k, ids):
    return by_content(k, m, ago(ids), before=6).mT


def near(ids):
    return (ago(ids) < 5) & (ago(ids) > -20)


NEAR = Mask(window=5, ahead=20)
SLOPES, KEYS = {"slopes": (HEADS,)}, {"key_bias": (HEADS, 1, T)}
ATTENTIONS = {
    "whole": (fused(lambda m, ids: None), Mask(), {}),
    "a window to both sides": (fused(lambda m, ids: near(ids)), NEAR, {}),
    "a window ahead": (fused(lambda m, ids: ago(ids) > -3), Mask(ahead=3), {}),
    "only later tokens": (fused(lambda m, ids: ago(ids) <= 0), Mask(window=1), {}),
    "chunks": (fused(lambda m, ids: (c := positions(ids) // 7)[:, None] == c), Mask(chunk=7), {}),
    "causal": (adding(bucketed, lambda ids: ago(ids) >= 0), Mask(True), {"distance_bias": (HEADS, 1, 32)}),
    "alibi": (adding(lambda m, q, k, ids: alibi(m, q, ids), near, -1e9), NEAR, SLOPES),
    "learned slopes": (adding(lambda m, q, k, ids: -ago(ids).abs() * m.rates.exp()), Mask(), SLOPES),
    # Neither of these two is ALiBi, although under a causal mask both would be.
    "signed slopes": (adding(lambda m, q, k, ids: -m.slopes * ago(ids), near), NEAR, {"distance_bias": (HEADS, 1, 24)}),
    "by the key's position": (adding(lambda m, q, k, ids: m.slopes * positions(ids) / 8), Mask(), KEYS),
    "buckets": (adding(bucketed), Mask(), {"distance_bias": (HEADS, 1, 15)}),
    "by the key's content": (adding(of_key), Mask(), {"key_distance_bias": (HEADS, T, 9)}),
    "by the key's position and distance": (
        adding(lambda m, q, k, ids: bucketed(m, q, k, ids) * (positions(ids) < 90)),
        Mask(),
        {"key_distance_bias": (HEADS, T, 15)},
    ),
    "by both contents, and buckets": (
        adding(lambda *x: of_query(*x) + of_key(*x) + bucketed(*x), near),
        NEAR,
        {"distance_bias": (HEADS, T, 11), "key_distance_bias": (HEADS, T, 11)},
    ),
    "padding": (fused(lambda m, ids: (ids != PAD)[:, None, None]), Mask(), KEYS),
}


@pytest.mark.parametrize("spelling", ATTENTIONS)
def test_attention_is_exact(spelling):
    attend, mask, biases = ATTENTIONS[spelling]
    program = assert_exact(Attending(attend))
    (spec,) = titled(program, "Attention")
    named = {name: getattr(spec, name) for name in ("slopes", "distance_bias", "key_bias", "key_distance_bias")}
    assert (spec.mask, {name: program.shape(x) for name, x in named.items() if x}) == (mask, biases)


@pytest.mark.parametrize(
    ("attend", "reason"),
    [
        (fused(lambda m, ids: near(ids) | (positions(ids) == 0)), "its mask is none of"),
        (fused(lambda m, ids: near(ids) & (ago(ids) != -11)), "its mask is none of"),
        (fused(lambda m, ids: ago(ids) % 2 == 0), "its mask is none of"),
        (adding(lambda m, q, k, ids: by_content(q, m, ago(ids) + (positions(ids) > 90))), "neither by the distance"),
        (adding(lambda *x: of_query(*x) * of_key(*x)), "neither by the distance"),
        (adding(lambda m, q, k, ids: m.slopes * torch.arange(1 - ids.shape[1], 1)), "total number of tokens"),
        (adding(lambda m, q, k, ids: ago(ids).abs() / ids.shape[1]), "total number of tokens"),
        # A text of only padding would see all its keys.
        (adding(shown=lambda ids: (ids != PAD)[:, None, None], filler=-1e9), "with a finite number"),
    ],
)
def test_other_attention_is_refused(attend, reason):
    with pytest.raises(RefusedError, match=rf"test_\w+.py:\d+ .*{reason}"):
        lift_encoder(Attending(attend), CONTEXT)


@pytest.mark.parametrize("spelling", ["whole", "a window to both sides", "buckets", "by the key's content"])
def test_a_language_model_still_cannot_look_ahead(spelling):
    with pytest.raises(RefusedError, match=r"(?s)(see later ones|its mask is none of).*load_encoder"):
        lift_language_model(Attending(ATTENTIONS[spelling][0]), CONTEXT, has_weights=False)


class Pooling(nn.Module):
    """Its `pool(module, x, ids, weights)` is given."""

    def __init__(self, pool):
        super().__init__()
        torch.manual_seed(0)
        self.pool, self.words, self.types = pool, nn.Embedding(211, WIDTH), nn.Embedding(2, WIDTH)
        self.dense, self.conv = nn.Linear(WIDTH, WIDTH, bias=False), nn.Conv1d(WIDTH, 4, 1, groups=2)

    def forward(self, ids, token_types, pooled):
        return self.pool(self, self.words(ids) + self.types(token_types), ids, pooled[..., None].float())


def weighted(x, weights):
    return (x * weights).sum(1) / weights.sum(1)


def count(ids):
    return torch.ones_like(ids).sum(1, keepdim=True)


POOLS = {
    "first and last": (lambda m, x, ids, w: torch.cat([x[:, 0], x[:, -1:, :][:, 0]], -1), ["first", "last"]),
    "mean, normalised": (lambda m, x, ids, w: F.normalize(x.mean(1)), ["mean"]),
    "mean of everything": (lambda m, x, ids, w: x.mean((1, 2))[:, None], ["mean"]),
    "extremes": (lambda m, x, ids, w: x.mT.max(-1).values - x.amin(1), ["amax", "amax"]),
    "by a mark": (lambda m, x, ids, w: weighted(x, w), ["sum", "sum"]),
    "by position": (lambda m, x, ids, w: weighted(x, positions(ids)[None, :, None] + 1.0), ["sum", "sum"]),
    "by a count": (lambda m, x, ids, w: x.sum(1) / count(ids).sqrt(), ["sum", "sum"]),
    "by the length": (lambda m, x, ids, w: x.sum(1) / (x.shape[1] + 1), ["sum", "sum"]),
    "unless alone": (lambda m, x, ids, w: x[:, 0] + (count(ids) > 1), ["first", "sum"]),
    # A pooled value has the shape of a bias or of a norm's weight, and is neither.
    "a residual": (lambda m, x, ids, w: m.dense(x[:, 0]) + x.mean(1), ["first", "mean"]),
    "a gate": (lambda m, x, ids, w: F.layer_norm(x[:, 0], [WIDTH]) * x[:, -1] + x[:, 0], ["first", "last"]),
    "the last that is no padding": (
        lambda m, x, ids, w: x[torch.arange(1), (positions(ids) * (ids != PAD)).argmax(-1)],
        ["last"],
    ),
    "the first padding": (lambda m, x, ids, w: x[torch.arange(1), (ids == PAD).int().argmax(-1)], ["last"]),
    "none": (lambda m, x, ids, w: m.conv(x.mT).mT, []),
}


@pytest.mark.parametrize("spelling", POOLS)
def test_pooling_is_exact(spelling):
    pool, ops = POOLS[spelling]
    program = assert_exact(Pooling(pool), MARKS)
    assert sorted(spec.op for spec in titled(program, "Pool")) == ops
    assert Indices(program).mark_limits == {Symbol("token_types"): 2, Symbol("pooled"): MAX_INDEX}


@pytest.mark.parametrize(
    ("pool", "reason"),
    [
        (lambda m, x, ids, w: x - x.mean(1, keepdim=True), "hands a pooled value back to the tokens"),
        (lambda m, x, ids, w: (x.softmax(1) * x).sum(1), "reduces over the tokens"),
        (lambda m, x, ids, w: x[:, 1], "it mixes tokens"),
        (lambda m, x, ids, w: x[:, 1:].mean(1), "it mixes tokens"),
        (lambda m, x, ids, w: x * (positions(ids) / ids.shape[1])[:, None], "total number of tokens"),
        (lambda m, x, ids, w: x * ((positions(ids) >= 0) & (count(ids) > 1))[..., None], "total number of tokens"),
        (lambda m, x, ids, w: x[:, 0] @ (x[:, -1].T * x[:, 0]), "neither a linear layer nor"),
        (lambda m, x, ids, w: x[:, 0] * ids.argmax(-1), "it may only pick a token's row"),
        (lambda m, x, ids, w: x[:, 0] * (ids * ids * 9).sum(1), "may grow too large"),
        (lambda m, x, ids, w: m.dense.weight[:1], "an encoder maps token ids"),
        (lambda m, x, ids, w: x[:, 0] if x.shape[1] > 1 else -x[:, 0], "something else for a single one"),
    ],
)
def test_other_pooling_is_refused(pool, reason):
    with pytest.raises(RefusedError, match=rf"test_encoders.py:\d+ .*{reason}"):
        lift_encoder(Pooling(pool), CONTEXT, MARKS, has_weights=True)


def test_the_context_ends_with_the_table_of_positions():
    def shifted(m, x, ids, w):
        return x + m.words((ids != PAD).cumsum(1) + 100)

    program, _, _, note = lift_encoder(Pooling(shifted), CONTEXT, MARKS)
    assert program.context == 110 and note.startswith("The context is 110 tokens, not the 150")
