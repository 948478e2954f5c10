"""Drafts from a smaller model."""

from collections.abc import Iterator

from tensorlift.decoding.drafting.source import ROUNDS_AHEAD, ROW_COST, Grant, Price
from tensorlift.decoding.drafting.stepwise import StepwiseSource
from tensorlift.decoding.feed import Feed, Round
from tensorlift.decoding.sampling import Sampler
from tensorlift.runtime.engine import Engine
from tensorlift.runtime.sequence import Sequence


class SmallerModel(StepwiseSource):
    """Decodes in a sequence of its own, which catches up with the text only when drafts are wanted."""

    def __init__(self, ids: list[int], sampler: Sampler, sequence: Sequence, larger: Engine) -> None:
        super().__init__(ids, sampler, sequence.engine, larger)
        self._sequence = sequence
        self.price = Price(per_draft=min(sequence.engine.weight_bytes / larger.weight_bytes, 1.0))
        # It drafts only while the text stays within both vocabularies.
        self._can_read = max(ids) < self._shared_ids
        self._agreed: int | None = None  # how many of the sequence's tokens are known to be the text's
        self._idle_rounds = 0

    def chances(self) -> Iterator[float]:
        return self._steady_chances(self._sequence.context - len(self._ids) if self._can_read else 0)

    def propose(self, grant: Grant) -> Round:
        sequence = self._sequence
        if self._agreed is None:
            sequence.keep_common_prefix(self._ids)
        elif self._agreed < len(sequence):
            sequence.rewind(self._agreed)
        drafts = yield from super().propose(grant)
        self._agreed = len(self._ids)
        return drafts

    def _feed(self, drafts: list[int]) -> Feed:
        unread = drafts[-1:] or self._ids[len(self._sequence) :]
        return Feed(self._sequence, unread, wanted=1, rewindable=len(drafts), is_draft=True)

    def learn(self, hits: int, trials: int) -> None:
        super().learn(hits, trials)
        self._idle_rounds = 0 if trials else self._idle_rounds + 1
        self._can_read &= max(self._ids[-32:]) < self._shared_ids
        if self._agreed is not None:
            self._agreed += hits

    def catch_up_cost(self) -> float:
        """Catching up pays only over later rounds, and the longer a reply has lasted, the longer it may go on."""
        lag = max(len(self._ids) - len(self._sequence) - 2, 0)  # An ordinary round may have two tokens to read.
        return lag * ROW_COST * self.price.per_draft / (ROUNDS_AHEAD + self._idle_rounds)
