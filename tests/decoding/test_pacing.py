"""How drafts are found and how wide a pass becomes, on a scripted model with a clock of its own."""

import numpy as np
import pytest

from tensorlift.decoding.drafting import loop
from tensorlift.decoding.drafting.costs import Costs, Step
from tensorlift.decoding.drafting.lookup import Lookup
from tensorlift.decoding.drafting.source import NeuralSource
from tests.decoding.scripted import ScriptedSequence, generation

TEXT = list(range(10, 410))


class Guesser(NeuralSource):
    """Right about TEXT where `knows` says so, at a tenth of a step per draft."""

    def __init__(self, ids, knows):
        super().__init__(ids)
        self.knows = knows

    def chances(self):
        return self._steady_chances(31)

    def cost(self, width):
        return 0.1 * (width - 1)

    def propose(self, count):
        return [TEXT[n] if self.knows(n) else 3 for n in range(len(self._ids), len(self._ids) + count)]


@pytest.fixture
def widths(monkeypatch):
    def run(prompt, reply, row_cost, source=Lookup):
        sequence, step = ScriptedSequence(prompt + reply, context=1000), Step()
        monkeypatch.setattr(loop, "perf_counter", lambda: sum(1 + row_cost * (len(x) - 1) for x in sequence.passes))

        def decoder(request):
            return loop.Speculator(request, lambda ids: [source(ids)], loop.Policy(), step, Costs(step))

        assert generation(sequence, prompt, max_tokens=len(reply), decoder=decoder).result().token_ids == reply
        return [len(ids) for ids in sequence.passes[1:]]

    return run


def test_a_copy_widens_as_far_as_rows_are_cheap(widths):
    assert max(widths(TEXT, TEXT, 0.02)) == 32
    assert widths(TEXT, TEXT, 1.2)[-100:] == [1] * 100
    assert widths([5], TEXT, 0.02) == [1] * 399


def test_a_source_that_is_wrong_is_dropped_and_found_again(widths):
    wrong = widths(TEXT[:1], TEXT[1:], 0.1, lambda ids: Guesser(ids, lambda n: False))
    assert sum(width > 1 for width in wrong) < 40
    assert max(widths(TEXT[:1], TEXT[1:], 0.1, lambda ids: Guesser(ids, lambda n: n > 100))[100:]) >= 12


def test_one_slow_pass_raises_no_estimate():
    costs = Costs(step := Step())
    step.record(1, 2.0)
    before = costs.by_width
    costs.record(4, 100.0)
    assert all(cost <= before[width] for width, cost in costs.by_width.items())
    costs.record(4, 6.0)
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
    assert Lookup(ids).propose(3) == drafts


@pytest.mark.parametrize(("p", "plausible"), [((0.7, 0.2, 0.1), [0]), ((0.5, 0.3, 0.2, 0), [0, 1]), ((1, 0), [0])])
def test_the_lossy_threshold(p, plausible):
    with np.errstate(divide="ignore"):
        assert [x for x in range(len(p)) if loop.is_plausible(np.log(p), x)] == plausible
