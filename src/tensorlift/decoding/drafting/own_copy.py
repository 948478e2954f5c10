"""Drafts from a 4-bit copy of the model itself."""

from collections.abc import Iterator

from tensorlift.decoding.drafting.source import Price
from tensorlift.decoding.drafting.stepwise import StepwiseSource
from tensorlift.decoding.feed import Feed
from tensorlift.decoding.sampling import Sampler
from tensorlift.runtime.engine import Engine
from tensorlift.runtime.sequence import Sequence

# A sound copy misses fewer than this share of its drafts. One that is so many misses past that loses its strong prior.
_USUAL_MISSES, _MOST_SURPLUS_MISSES = 0.25, 2


class OwnCopy(StepwiseSource):
    """The copy runs on the reply's own state, so it never reads the prompt, and its errors never add up."""

    # Copies differ little. Where rows are costly, as with experts, a weak prior lets one miss end a reply's drafting.
    _prior_chance, _prior_trials = 0.9, 24
    _surplus_misses = 0.0

    def __init__(self, ids: list[int], sampler: Sampler, sequence: Sequence, copy: Engine) -> None:
        super().__init__(ids, sampler, copy, sequence.engine)
        self._sequence, self._copy = sequence, copy
        self.price = Price(per_draft=copy.image.step_bytes / sequence.engine.image.step_bytes)

    def chances(self) -> Iterator[float]:
        state = self._sequence.state
        is_caught_up = state.length == len(self._sequence)
        # The last draft is not fed.
        return self._steady_chances(state.draft_room + 1 - len(self._unread) if is_caught_up else 0)

    def learn(self, hits: int, trials: int) -> None:
        super().learn(hits, trials)
        self._surplus_misses += trials - hits - _USUAL_MISSES * trials
        if self._surplus_misses > _MOST_SURPLUS_MISSES:
            self._prior_trials = StepwiseSource._prior_trials

    def _feed(self, drafts: list[int]) -> Feed:
        written = len(self._unread) + len(drafts) - 1 if drafts else 0
        block = drafts[-1:] or self._unread
        return Feed(self._sequence, [], block=block, is_draft=True, drafter=self._copy, drafted=written)

    @property
    def _unread(self) -> list[int]:
        """The last token, and any that a grammar forced."""
        return self._ids[len(self._sequence) :]
