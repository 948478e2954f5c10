"""What a speculator asks of a source of drafts."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import repeat
from typing import NamedTuple

from tensorlift.decoding.feed import Round
from tensorlift.runtime.engine import Engine

# Until it is measured, a further row is taken to cost this share of a pass of one.
ROW_COST = 0.1
# A reply is taken to last at least this many more rounds.
ROUNDS_AHEAD = 16
# A source's chance drifts back to its prior, so a bad source is tried again.
_MEMORY_PER_TOKEN = 0.99
_PRIOR_TRIALS_OF_CLASS = 6


class Price(NamedTuple):
    """A first guess at what drafting costs, in decode steps. Sources of one price share their measurements."""

    per_round: float = 0.0
    per_draft: float = 0.0


class Grant(NamedTuple):
    """What a source may draft in one round."""

    drafts: int
    # One that knows how sure it is may stop early, or go on to `most`: while a further draft is this likely to stand.
    most: int = 0
    least_survival: float = 0.0
    # The same for drafts by lookup after them, which cost only their rows.
    least_free_survival: float = 1.0
    most_with_free: int = 0
    is_greedy: bool = False  # its likeliest tokens, from the whole vocabulary


class Odds:
    """How often drafts of each class have stood, starting from a guess."""

    def __init__(self, prior: Sequence[float]) -> None:
        self._hits = [chance * _PRIOR_TRIALS_OF_CLASS for chance in prior]
        self._trials = [_PRIOR_TRIALS_OF_CLASS] * len(prior)

    def __getitem__(self, kind: int) -> float:
        return self._hits[kind] / self._trials[kind]

    def record(self, kind: int, has_stood: bool) -> None:
        self._hits[kind] += has_stood
        self._trials[kind] += 1


class DraftSource(ABC):
    """`ids` is the decoder's own list of the prompt and the reply so far."""

    price = Price()
    survival = 0.0  # the chance that all of its latest drafts stand, if it knows

    def __init__(self, ids: list[int]) -> None:
        self._ids = ids

    def catch_up_cost(self) -> float:
        """What the next round would cost beyond the price."""
        return 0.0

    def lose_state(self) -> None:  # noqa: B027
        """The reply is preempted, and gives up the memory that a server's budget counts for it."""

    @abstractmethod
    def chances(self) -> Iterable[float]:
        """For each draft that could be made now, the chance that it is accepted if those before it are."""

    @abstractmethod
    def propose(self, grant: Grant) -> Round: ...

    def extension(self, drafts: list[int]) -> Iterator[tuple[int, float]]:
        """Tokens that could follow another source's drafts for free, each with its chance."""
        return iter(())

    @abstractmethod
    def learn(self, hits: int, trials: int) -> None:
        """Called after each round, when `ids` has grown. The counts are zero if another source drafted, or none."""


Grants = Mapping[DraftSource, Grant]


class NeuralSource(DraftSource):
    """Its drafts cost passes, so its chances are known only from those that were verified."""

    _prior_chance, _prior_trials = 0.8, 3  # That chance counts as so many drafts.
    _hits = _trials = 0.0

    @property
    def _chance(self) -> float:
        return (self._hits + self._prior_chance * self._prior_trials) / (self._trials + self._prior_trials)

    def _steady_chances(self, count: int) -> Iterator[float]:
        return repeat(self._chance, count)

    def learn(self, hits: int, trials: int) -> None:
        kept = _MEMORY_PER_TOKEN ** (hits + 1)
        self._hits, self._trials = self._hits * kept + hits, self._trials * kept + trials


def id_count(engine: Engine) -> int:
    """Of the ids that a model can both read and write."""
    return min(engine.image.id_limit, engine.image.vocabulary)
