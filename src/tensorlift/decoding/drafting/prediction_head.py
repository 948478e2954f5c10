"""Drafts from the multi-token prediction head that came with the checkpoint."""

from collections.abc import Iterator

from tensorlift.backends.image import MAX_HIDDEN_ROWS
from tensorlift.decoding.decoder import Reply
from tensorlift.decoding.drafting.pacer import MAX_WIDTH
from tensorlift.decoding.drafting.source import ROUNDS_AHEAD, ROW_COST, Grant, Price
from tensorlift.decoding.drafting.stepwise import StepwiseSource
from tensorlift.decoding.feed import Feed, Round
from tensorlift.runtime.engine import Engine
from tensorlift.runtime.hidden import HiddenStates
from tensorlift.runtime.sequence import Sequence

# A head pays if it has lately drafted this share of the tokens. One that does not gets only so much of a prompt.
_PAYING_SHARE, _SHORT_REACH = 0.05, 16
_MEMORY_PER_TOKEN = 0.99


class HeadRecord:
    """How a model's head has done lately, in any reply."""

    hits = trials = tokens = 0.0

    @property
    def reach(self) -> int:
        """For how many of a prompt's last tokens to compute hidden states, which slows their prefill."""
        return MAX_HIDDEN_ROWS if self.hits >= _PAYING_SHARE * self.tokens else _SHORT_REACH

    def add(self, hits: int, trials: int) -> None:
        kept = _MEMORY_PER_TOKEN ** (hits + 1)
        self.hits, self.trials = self.hits * kept + hits, self.trials * kept + trials
        self.tokens = self.tokens * kept + hits + 1


class PredictionHead(StepwiseSource):
    """Each of the head's rows is a token, and the model's hidden state from which that token was drawn.

    The model has no such state for a draft, so the head's own stands in, and that row is dropped after the round.
    """

    def __init__(self, ids: list[int], reply: Reply, head: Engine, record: HeadRecord) -> None:
        assert reply.hidden
        model = reply.sequence.engine
        super().__init__(ids, reply.sampler, head, model)
        self._text, self._hidden, self._record = reply.sequence, reply.hidden, record
        self._hits, self._trials = record.hits, record.trials
        self.price = Price(per_draft=head.image.step_bytes / model.image.step_bytes)
        self._row_cost = ROW_COST * head.weight_bytes / model.image.step_bytes
        self._sequence, self._own = Sequence(head), HiddenStates(0, reach=1)
        self._idle_rounds = 0
        self.lose_state()

    def lose_state(self) -> None:
        self._sequence.rewind(0)
        self._sequence.borrow(self._sequence.engine.new_state(in_slabs=False))  # A server's budget sees no slabs.
        # How many of its rows are the text's, and the position of the hidden state that follows them.
        self._agreed = self._next_position = 0

    def chances(self) -> Iterator[float]:
        # The model has yet to read tokens that a grammar forced.
        is_ready = len(self._text) == len(self._ids) - 1 <= self._hidden.end and self._unread > 0
        return self._steady_chances(self._sequence.context + 1 - self._unread if is_ready else 0)

    def propose(self, grant: Grant) -> Round:
        sequence = self._sequence
        sequence.rewind(self._agreed)
        follows_on = self._hidden.first == self._next_position and sequence.state.length == self._agreed
        if not follows_on or self._agreed + self._unread + max(grant.drafts, grant.most) - 1 > sequence.context:
            self.lose_state()
        self._agreed, self._next_position = self._agreed + self._unread, len(self._ids) - 1
        return (yield from super().propose(grant))

    def _feed(self, drafts: list[int]) -> Feed:
        if drafts:
            ids, rows = drafts[-1:], self._own.take(self._own.end)
        else:
            ids, rows = self._ids[self._hidden.first + 1 :], self._hidden.take(len(self._ids) - 1)
        self._own.restart(len(self._sequence) + len(ids))
        return Feed(self._sequence, ids, 1, len(drafts), is_draft=True, hidden_in=rows, hidden_out=self._own)

    def learn(self, hits: int, trials: int) -> None:
        super().learn(hits, trials)
        self._record.add(hits, trials)
        self._idle_rounds = 0 if trials else self._idle_rounds + 1

    def catch_up_cost(self) -> float:
        return max(self._unread - MAX_WIDTH, 0) * self._row_cost / (ROUNDS_AHEAD + self._idle_rounds)

    @property
    def _unread(self) -> int:
        return len(self._ids) - 1 - self._hidden.first
