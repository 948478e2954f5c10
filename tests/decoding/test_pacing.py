"""How drafts are found and how wide a pass becomes, on a scripted model with a clock of its own."""

from functools import cache

import numpy as np
import pytest

from tensorlift import Sequence
from tensorlift.decoding.decoder import Reply
from tensorlift.decoding.drafting import pacer
from tensorlift.decoding.drafting.lookup import Lookup
from tensorlift.decoding.drafting.source import Grant, NeuralSource, Price
from tensorlift.decoding.drafting.speculator import Speculator, is_plausible
from tensorlift.decoding.sampling import Sampler, Sampling
from tensorlift.decoding.scheduler import Scheduler
from tensorlift.decoding.transcript import Transcript
from tests.decoding.scripted import ScriptedEngine

TEXT = list(range(10, 410))


class Guesser(NeuralSource):
    """Right about TEXT where `knows` says so, at a tenth of a step per draft."""

    price = Price(per_draft=0.1)

    def __init__(self, ids, knows):
        super().__init__(ids)
        self.knows = knows

    def chances(self):
        return self._steady_chances(31)

    def propose(self, grant):
        yield from ()
        return [TEXT[n] if self.knows(n) else 3 for n in range(len(self._ids), len(self._ids) + grant.drafts)]


@pytest.fixture
def widths(monkeypatch):
    def run(prompt, reply, row_cost, *sources):
        """The rows of each pass after the prompts, with one reply for each source."""
        engine, sources, decoders = ScriptedEngine(prompt + reply, 1000, vocabulary=500), sources or [Lookup], []
        draft_cost = 0 if Lookup in sources else 0.1

        def clock():
            return sum(1 + row_cost * (len(x) - 1) + draft_cost * max(len(x) - len(sources), 0) for x in engine.passes)

        monkeypatch.setattr(pacer, "perf_counter", clock)
        for source in sources:
            transcript = Transcript(None, prompt, len(reply), (), ())
            asked = Reply(Sequence(engine), prompt, Sampler(Sampling()), transcript)
            decoders.append(Speculator(asked, lambda ids, source=source: [source(ids)]))
        scheduler = Scheduler(engine, cache(pacer.Pacer), len(decoders))
        scheduler.add(*decoders)
        while any(decoder.is_reading for decoder in decoders):
            scheduler.step()
        first = len(engine.passes)
        while scheduler.running:
            scheduler.step()
        assert all(decoder.transcript.token_ids == reply for decoder in decoders)
        run.decoders = decoders
        return [len(ids) for ids in engine.passes[first:]]

    return run


def test_a_copy_widens_as_far_as_rows_are_cheap(widths):
    assert max(widths(TEXT, TEXT, 0.02)) == 32
    assert widths(TEXT, TEXT, 1.2)[-100:] == [1] * 100
    assert widths([5], TEXT, 0.02) == [1] * 399


def test_a_source_that_is_wrong_is_dropped_and_found_again(widths):
    wrong = widths(TEXT[:1], TEXT[1:], 0.1, lambda ids: Guesser(ids, lambda n: False))
    assert sum(width > 1 for width in wrong) < 40
    assert max(widths(TEXT[:1], TEXT[1:], 0.1, lambda ids: Guesser(ids, lambda n: n > 100))[100:]) >= 12


@pytest.mark.parametrize("row_cost", [0.02, 0.1, 0.5, 3])
def test_a_batch_drafts_only_as_far_as_its_whole_pass_gains(widths, row_cost):
    """Drafts are right half of the time, which pays for one reply long after it has stopped paying for eight."""

    def gain(replies):
        coin = np.random.default_rng(0)
        rows = widths(
            TEXT[:1], TEXT[1:], row_cost, *[lambda ids: Guesser(ids, lambda n: coin.random() < 0.5)] * replies
        )
        seconds = sum(1 + row_cost * (x - 1) + 0.1 * max(x - replies, 0) for x in rows)
        return len(TEXT[2:]) * (1 + row_cost * (replies - 1)) / seconds

    assert gain(8) > 0.99
    assert row_cost > 0.1 or gain(1) > 1.15


def test_a_batch_does_not_try_its_rows_on_weak_drafts():
    """Fair odds are worth a row for one reply, and never for eight that are bound by arithmetic."""

    def allotted(replies):
        sources = [Guesser([], None) for _ in range(replies)]
        for source in sources:
            source.price, source.chances = Price(), lambda: [0.6] * 31
        return pacer.Pacer(replies).allot(dict.fromkeys(sources, 31), always=False).sources

    assert allotted(1) and not allotted(8)


def test_lookup_extends_another_source_s_drafts():
    tokens, chances = zip(*Lookup([1, 2, 3, 4, 5, 9, 3, 8, 1]).extension([2, 3]), strict=True)
    assert tokens[:3] == (4, 5, 9) and 0.3 < chances[0] < chances[-1]
    assert not list(Lookup([1, 2]).extension([7]))


def test_lookup_promises_less_after_a_miss_until_a_draft_stands():
    lookup = Lookup([1, 2, 3, 4, 5, 9, 1, 2, 3, 4])
    first = next(lookup.chances())
    lookup.learn(hits=0, trials=1)
    assert next(lookup.chances()) < first
    lookup.learn(hits=1, trials=1)
    assert next(lookup.chances()) == first


def test_a_batch_gives_its_rows_to_the_replies_that_can_use_them(widths):
    right, wrong = (lambda ids: Guesser(ids, lambda n: True)), (lambda ids: Guesser(ids, lambda n: False))
    widths(TEXT[:1], TEXT[1:], 0.02, wrong, right, wrong)
    assert widths.decoders[1].accepted > 300 and widths.decoders[0].drafted < 60
    assert max(widths(TEXT[:50], TEXT[:50] * 4, 0.02, *[Lookup] * 8)) == 8 + 31


def test_one_slow_pass_raises_no_estimate():
    costs = pacer.Costs(1.0, 0.1)
    before = costs.by_width
    costs.record(4, 50.0)
    assert all(cost <= before[width] for width, cost in costs.by_width.items())
    costs.record(4, 3.0)
    assert costs.by_width[4] == 3 < costs.by_width[6]


@pytest.mark.parametrize(
    ("ids", "drafts"),
    [
        ([1, 2, 3, 4, 5, 9, 2, 7, 1, 2], [3, 4, 5]),
        ([9, 1, 2, 1], [2, 1, 2]),
        ([*range(100), 10, 11, 12], [13, 14, 15]),
        ([*range(20), 98, 5, 9, 0, 1, 2, 3, 99, 5], [6, 7, 8]),
        ([7] * 5000, [7, 7, 7]),
    ],
)
def test_lookup_continues_the_strongest_match(ids, drafts):
    with pytest.raises(StopIteration) as end:
        next(Lookup(ids).propose(Grant(3)))
    assert end.value.value == drafts


@pytest.mark.parametrize(("p", "plausible"), [((0.7, 0.2, 0.1), [0]), ((0.5, 0.3, 0.2, 0), [0, 1]), ((1, 0), [0])])
def test_the_lossy_threshold(p, plausible):
    with np.errstate(divide="ignore"):
        assert [x for x in range(len(p)) if is_plausible(np.log(p), x)] == plausible
