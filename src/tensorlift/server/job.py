"""One choice of one request, from its prompt to its last token."""

from typing import Any, NamedTuple

from tensorlift.decoding.completion import FinishReason
from tensorlift.decoding.sampling import Sampler
from tensorlift.decoding.transcript import Transcript
from tensorlift.runtime.engine import Engine
from tensorlift.server.errors import ApiError
from tensorlift.server.logprobs import Logprobs, logprobs_of


class Piece(NamedTuple):
    """What one token added to a choice."""

    choice: int
    text: str
    logprobs: list[Logprobs]
    finish_reason: FinishReason | None


Event = Piece | ApiError


class Job:
    """Once it is submitted, other threads only set `is_cancelled`. `leader` is the first choice for its prompt."""

    def __init__(
        self,
        choice: int,
        prompt: list[int],
        sampler: Sampler,
        transcript: Transcript,
        top_logprobs: int | None = None,
        leader: "Job | None" = None,
    ) -> None:
        self.choice, self.prompt, self.transcript, self.leader = choice, prompt, transcript, leader
        self._sampler, self._top_logprobs = sampler, top_logprobs
        self.ids = list(prompt)  # and every token chosen since
        self.cached_tokens = 0
        self.is_cancelled = False

    @property
    def is_reading(self) -> bool:
        return len(self.ids) == len(self.prompt)

    def choose(self, logits: Any, engine: Engine) -> Piece:
        """Takes the next token from `logits` [1, vocab], which may be on a device."""
        token_id, transcript = next(self._sampler.picks(logits, len(self.ids))), self.transcript
        logprobs = []
        if self._top_logprobs is not None:
            assert transcript.detokenizer
            row = engine.to_host(logits)[0]
            logprobs.append(logprobs_of(row, token_id, self._top_logprobs, transcript.detokenizer.bytes_of))
        self._sampler.record(token_id)
        self.ids.append(token_id)
        count, text = len(transcript.token_ids), transcript.push(token_id)
        # A stop token is no part of the reply.
        return Piece(self.choice, text, logprobs[: len(transcript.token_ids) - count], transcript.finish_reason)
