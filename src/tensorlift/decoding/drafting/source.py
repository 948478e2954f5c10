"""What the loop asks of a source of drafts."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from itertools import repeat

# A source starts as if it had been right about 2.4 drafts of 3. It drifts back to that, so a bad one is tried again.
_PRIOR_HITS, _PRIOR_TRIALS, _MEMORY_PER_TOKEN = 2.4, 3.0, 0.99


class Source(ABC):
    """`ids` is the decoder's own list of the prompt and the reply so far."""

    model_passes = 0  # of the model itself, for each proposal

    def __init__(self, ids: list[int]) -> None:
        self._ids = ids

    @abstractmethod
    def chances(self) -> Iterable[float]:
        """For each draft that could be made now, the chance that it is accepted if those before it are."""

    @abstractmethod
    def cost(self, width: int) -> float:
        """Of drafting for a pass of this width, in decode steps."""

    @abstractmethod
    def propose(self, count: int) -> list[int]: ...

    @abstractmethod
    def learn(self, hits: int, trials: int) -> None:
        """Called after each round, when `ids` has grown. The counts are zero if another source drafted, or none."""


class NeuralSource(Source):
    """Its drafts cost passes, so its chances are known only from those that were verified."""

    def __init__(self, ids: list[int]) -> None:
        super().__init__(ids)
        self._hits = self._trials = 0.0

    def _steady_chances(self, count: int) -> Iterator[float]:
        return repeat((self._hits + _PRIOR_HITS) / (self._trials + _PRIOR_TRIALS), count)

    def learn(self, hits: int, trials: int) -> None:
        kept = _MEMORY_PER_TOKEN ** (hits + 1)
        self._hits, self._trials = self._hits * kept + hits, self._trials * kept + trials
