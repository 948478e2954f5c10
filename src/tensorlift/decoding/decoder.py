"""Plain decoding, one token per pass, and what the other ways of decoding share with it."""

from collections.abc import Iterator
from itertools import chain, repeat, takewhile
from typing import NamedTuple

from tensorlift.backends.image import FREE_REWIND
from tensorlift.backends.protocol import DeviceArray
from tensorlift.decoding.drafting.pacer import MAX_WIDTH
from tensorlift.decoding.drafting.source import DraftSource, Grants
from tensorlift.decoding.feed import Feed, Round
from tensorlift.decoding.sampling import Sampler
from tensorlift.decoding.scoring import Scorer
from tensorlift.decoding.transcript import Piece, Transcript
from tensorlift.runtime.engine import Work
from tensorlift.runtime.hidden import HiddenStates
from tensorlift.runtime.sequence import Sequence


class Reply(NamedTuple):
    sequence: Sequence
    prompt: list[int]
    sampler: Sampler
    transcript: Transcript
    leader: "Decoder | None" = None  # another choice for this prompt, which reads it first
    scorer: Scorer | None = None
    hidden: HiddenStates | None = None  # for a prediction head, which its passes then fill


class Decoder:
    """Chooses a reply's tokens in rounds, the first of which reads the prompt. It never runs the model.

    A token is fed only when one after it is wanted, so no pass is wasted. Other threads may set `is_cancelled`.
    """

    always_drafts = False  # even where a plain step promises more
    mixes_sources = False  # in the latest round, whose time then says nothing about either
    _round: Round | None = None

    def __init__(self, reply: Reply) -> None:
        self.sequence, self.prompt, self._sampler, self.transcript, self.leader, self.scorer, self._hidden = reply
        self.ids = list(reply.prompt)  # and every token chosen since
        self.feed = Feed(reply.sequence, [])  # what the round is waiting for
        self.is_reading, self.is_in_round, self.is_cancelled = True, False, False
        self.reused = self.passes = self.drafted = self.accepted = 0

    @property
    def needs_pass(self) -> bool:
        """Whether there is anything to compute. Only such a decoder may be given to a scheduler."""
        return bool(self.transcript.budget or (self.scorer and len(self.prompt) > 1))

    def offers(self, most: int) -> dict[DraftSource, int]:
        """The sources that could draft for the next round, and how much of `most` each may."""
        return {}

    def begin(self, grants: Grants) -> None:
        """Starts a round. `grants` may hold other decoders' sources too."""
        self._round = self._scoring_round(self.scorer) if self.scorer and self.is_reading else self._next_round(grants)
        self.is_in_round = True
        self._resume(None)

    def lose_state(self) -> None:
        """Drafts that lay in the state are gone with it, so their round begins again."""
        self.is_in_round &= self.feed.drafter is None and self.feed.hidden_in is None
        if self._hidden:
            self._hidden.restart(len(self.ids))

    def abandon(self) -> None:
        """An unfinished round is a cycle, which would keep its sources' states until a full collection."""
        if self._round:
            self._round.close()

    def accept(self, work: Work, logits: DeviceArray) -> list[Piece]:
        """Takes the logits of a part of the feed. If that ends the round, returns what it adds to the reply."""
        sequence, transcript = self.feed.sequence, self.transcript
        if work.commits:
            sequence.computed_tokens += len(work.ids)
            if self.feed.block or work.state.length < len(sequence):
                return []
        tokens = self._resume(logits)
        if not (transcript.budget or self.is_in_round):
            return [transcript.empty_piece()]
        # A forced stop token has no row, and needs none.
        rows = chain(() if transcript.alternatives is None else sequence.engine.to_host(logits), repeat(None))
        return [transcript.push(x, row) for x, row in zip(tokens, rows, strict=False) if not transcript.finish_reason]

    def report(self) -> None:
        """Tells the caller about the last round. The time that this takes is the caller's."""

    @property
    def _room(self) -> int:
        return self.transcript.budget - len(self.transcript.token_ids)

    def _resume(self, logits: DeviceArray | None) -> list[int]:
        assert self._round
        try:
            self.feed = feed = self._round.send(logits)
        except StopIteration as end:
            self.is_reading = self.is_in_round = False
            return list(end.value)
        feed.sequence.extend(feed.ids)
        self.passes += feed.sequence is self.sequence and not (self.is_reading or feed.drafter)
        return []

    def _scoring_round(self, scorer: Scorer) -> Round:
        yield from scorer.read(self.sequence, self.prompt)
        return (yield from self._next_round({})) if self.transcript.budget else []

    def _next_round(self, grants: Grants) -> Round:
        return self._verify([])

    def _verify(self, drafts: list[int]) -> Round:
        """The drafts that are the tokens drawn, one token more, and any that a grammar then forces."""
        if not self.is_reading and (forced := self._sampler.forced()):
            drafts = self._before_stop(forced[: min(self._room, MAX_WIDTH) - 1])
        # A retry drops the prompt's last token, and the next turn may drop how the template opened the reply.
        rewindable = FREE_REWIND if self.is_reading else len(drafts)
        unread = self.ids[len(self.sequence) :] + drafts
        logits = yield Feed(self.sequence, unread, 1 + len(drafts), rewindable, hidden_out=self._hidden)
        tokens = []
        for token_id, draft in zip(self._picks(logits, drafts), [*drafts, None], strict=True):
            tokens.append(self._append(token_id))
            if token_id != draft:
                break
        if len(tokens) <= len(drafts):
            self.sequence.rewind(len(self.ids) - 1)
        return self._with_forced(tokens)

    def _with_forced(self, tokens: list[int]) -> list[int]:
        """Forced tokens need no logits, so the next pass reads them all. For their logprobs, it verifies them."""
        stop_ids = self.transcript.stop_ids
        while len(tokens) < self._room and tokens[-1] not in stop_ids and (forced := self._sampler.forced()):
            if self.transcript.alternatives is not None and forced[0] not in stop_ids:
                break
            tokens.append(self._append(forced[0]))
        return tokens

    def _before_stop(self, tokens: list[int]) -> list[int]:
        return list(takewhile(lambda x: x not in self.transcript.stop_ids, tokens))

    def _picks(self, logits: DeviceArray, drafts: list[int]) -> Iterator[int]:
        return self._sampler.picks(logits, len(self.ids), drafts)

    def _append(self, token_id: int) -> int:
        self.ids.append(token_id)
        self._sampler.record(token_id)
        return token_id
