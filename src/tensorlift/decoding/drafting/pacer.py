"""How many drafts a pass takes, and whose, by what whole rounds have cost on this machine."""

from collections import Counter
from heapq import merge
from itertools import accumulate, islice, repeat
from operator import attrgetter, itemgetter, mul
from statistics import median_low
from time import perf_counter
from typing import NamedTuple

from tensorlift.decoding.drafting.source import ROW_COST, DraftSource, Grant, Grants, Price

# A round's width is one more than all its drafts. Costs are learnt at these only, so that a few rounds cover them all.
WIDTHS = (2, 3, 4, 6, 8, 12, 16, 24, 32)
MAX_WIDTH = WIDTHS[-1]
_SAMPLES = 4
# Rows beyond the measured widths are guessed to cost this share of those before, so that they get tried.
_OPTIMISM = 0.7
# Chances and costs are estimates, so drafts must promise this much more than a plain step.
_MARGIN = 1.05
# A step grows dearer with depth and with the machine's load, so it is timed again after this many wider rounds.
_ROUNDS_PER_STEP = 32
# Old samples expire, or a busy moment could rule a width out for good.
_ROUNDS_PER_EXPIRY = 512


class Costs:
    """By width, in plain steps. A guess votes beside the samples, so that one slow round rules nothing out."""

    def __init__(self, first_row: float, further_row: float) -> None:
        self._guess = first_row, further_row
        self._estimate({width: [] for width in WIDTHS})

    def record(self, width: int, steps: float) -> None:
        if width in WIDTHS:
            self._estimate(self._samples | {width: [*self._samples[width][1 - _SAMPLES :], steps]})

    def per_draft(self, width: int) -> float:
        return (self.by_width[width] - 1) / (width - 1)

    def expire(self) -> None:
        self._estimate({width: samples[1:] for width, samples in self._samples.items()})

    def _estimate(self, by_width: dict[int, list[float]]) -> None:
        (first_row, further_row), costs = self._guess, {}
        narrower, cost = 1, first_row
        for width, samples in by_width.items():
            cost = costs[width] = max(median_low([cost + further_row * (width - narrower), *samples]), first_row)
            if samples:
                further_row = _OPTIMISM * (cost - first_row) / (width - 1)
            narrower = width
        self._samples, self.by_width = by_width, costs


class Allotment(NamedTuple):
    pacer: "Pacer"
    started: float
    sources: list[DraftSource]  # each once for every draft that it is to make
    costs: Costs | None  # of which the round is a fair sample
    # How likely to stand a further draft must be to pay: one of these sources', and one that costs only its row.
    least_survival: float = 0.0
    least_free_survival: float = 1.0

    def grants(self, offers: dict[DraftSource, int]) -> Grants:
        """A reply that is alone may draft further while it is sure. In a batch, all would wait for it."""
        is_alone = self.pacer.replies == 1

        def grant(source: DraftSource, count: int) -> Grant:
            most = sum(1 for _ in islice(source.chances(), min(2 * count, offers[source]))) if is_alone else count
            least_free = self.least_free_survival if is_alone else 1.0
            return Grant(count, most, self.least_survival, least_free, offers[source])

        return {source: grant(source, count) for source, count in Counter(self.sources).items()}


class Pacer:
    """For passes of so many replies. Its lists and tables are replaced and never changed, so threads may share it."""

    def __init__(self, replies: int) -> None:
        self.replies = replies
        self._step_seconds: list[float] = []  # of the latest rounds without drafts
        self._costs: dict[Price, Costs] = {}
        self._rounds, self._rounds_until_step = 0, 4

    def allot(self, offers: dict[DraftSource, int], always: bool) -> Allotment:
        """The drafts, all of one price, that promise the most tokens per second. The likeliest to stand go first."""
        best, best_rate = Allotment(self, perf_counter(), [], None), 0 if always else _MARGIN
        for price in dict.fromkeys(map(attrgetter("price"), offers)) if self._rounds_until_step > 0 else ():
            costs, catch_up, survivals = self._costs_at(price), 0.0, []
            for source, most in offers.items():
                if source.price == price:
                    catch_up += source.catch_up_cost()
                    survivals.append(zip(accumulate(islice(source.chances(), most), mul), repeat(source)))
            drafts = merge(*survivals, key=itemgetter(0), reverse=True)
            taken: list[DraftSource] = []
            tokens = float(self.replies)
            for width, cost in costs.by_width.items():
                for survival, source in islice(drafts, width - 1 - len(taken)):
                    taken.append(source)
                    tokens += survival
                if taken and (rate := tokens / self.replies / (cost + catch_up)) > best_rate:
                    # A draft pays if its tokens for its cost are as many as the round's.
                    least = (self.replies * rate * x.per_draft(width) for x in (costs, self._costs_at(Price())))
                    best = Allotment(self, best.started, taken.copy(), None if catch_up else costs, *least)
                    best_rate = rate
                if len(taken) < width - 1 or survival < 0.05:
                    break
        return best

    def record(self, allotment: Allotment, drafts: int) -> None:
        """The round has just ended, and verified so many."""
        seconds = perf_counter() - allotment.started
        self._rounds, self._rounds_until_step = self._rounds + 1, self._rounds_until_step - 1
        if not (allotment.sources or drafts):
            self._step_seconds, self._rounds_until_step = [*self._step_seconds[-_SAMPLES:], seconds], _ROUNDS_PER_STEP
        elif allotment.costs and self._step_seconds:
            allotment.costs.record(1 + drafts, seconds / median_low(self._step_seconds))
        if self._rounds % _ROUNDS_PER_EXPIRY == 0:
            for costs in self._costs.values():
                costs.expire()

    def _costs_at(self, price: Price) -> Costs:
        if not (costs := self._costs.get(price)):
            step = 1 + ROW_COST * (self.replies - 1)
            # A large batch is often bound by arithmetic, and a draft then costs as much as a reply's own row.
            row = min(ROW_COST, _OPTIMISM / self.replies)
            costs = Costs(1 + price.per_round / step, row + price.per_draft / step)
            self._costs = self._costs | {price: costs}
        return costs
