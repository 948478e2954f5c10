"""What a speculator asks of a source of drafts."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from itertools import repeat
from typing import NamedTuple

from tensorlift.decoding.feed import Round
from tensorlift.runtime.engine import Engine

# Until it is measured, a further row is taken to cost this share of a pass of one.
ROW_COST = 0.1
# A source starts as if it had been right about 2.4 drafts of 3. It drifts back to that, so a bad one is tried again.
_PRIOR_HITS, _PRIOR_TRIALS, _MEMORY_PER_TOKEN = 2.4, 3.0, 0.99


class Price(NamedTuple):
    """A first guess at what drafting costs, in decode steps. Sources of one price share their measurements."""

    per_round: float = 0.0
    per_draft: float = 0.0


class DraftSource(ABC):
    """`ids` is the decoder's own list of the prompt and the reply so far."""

    price = Price()

    def __init__(self, ids: list[int]) -> None:
        self._ids = ids

    def catch_up_cost(self) -> float:
        """What the next round would cost beyond the price."""
        return 0.0

    @abstractmethod
    def chances(self) -> Iterable[float]:
        """For each draft that could be made now, the chance that it is accepted if those before it are."""

    @abstractmethod
    def propose(self, count: int) -> Round: ...

    @abstractmethod
    def learn(self, hits: int, trials: int) -> None:
        """Called after each round, when `ids` has grown. The counts are zero if another source drafted, or none."""


class NeuralSource(DraftSource):
    """Its drafts cost passes, so its chances are known only from those that were verified."""

    _hits = _trials = 0.0

    def _steady_chances(self, count: int) -> Iterator[float]:
        return repeat((self._hits + _PRIOR_HITS) / (self._trials + _PRIOR_TRIALS), count)

    def learn(self, hits: int, trials: int) -> None:
        kept = _MEMORY_PER_TOKEN ** (hits + 1)
        self._hits, self._trials = self._hits * kept + hits, self._trials * kept + trials


def id_count(engine: Engine) -> int:
    """Of the ids that a model can both read and write."""
    return min(engine.image.id_limit, engine.image.vocabulary)
