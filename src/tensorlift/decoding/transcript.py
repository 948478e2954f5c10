"""A reply so far: its tokens, its text, and whether it has ended."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from tensorlift.decoding.completion import FinishReason
from tensorlift.decoding.detokenizer import Detokenizer
from tensorlift.decoding.logprobs import Logprobs, logprobs_of
from tensorlift.decoding.stop_strings import StopStrings
from tensorlift.decoding.tokenizer import Tokenizer
from tensorlift.errors import TensorliftError


class Piece(NamedTuple):
    """What one token added to a reply."""

    choice: int
    text: str  # that can now be shown
    logprobs: list[Logprobs]
    finish_reason: FinishReason | None


class Transcript:
    def __init__(
        self,
        tokenizer: Tokenizer | None,
        last_prompt_id: int,
        budget: int,  # the most tokens to choose, which fit in the context
        stop: Sequence[str],
        stop_ids: Collection[int],
        alternatives: int | None = None,  # how many of the likeliest tokens get logprobs; None for no logprobs at all
        choice: int = 0,  # its place among the replies to one request
    ) -> None:
        self._stop_strings = StopStrings(stop)
        if self._stop_strings.strings and tokenizer is None:
            raise TensorliftError("stop strings need a tokenizer, and this model has none")
        self._detokenizer = Detokenizer(tokenizer, last_prompt_id) if tokenizer else None
        self.budget, self.stop_ids, self.alternatives, self._choice = budget, stop_ids, alternatives, choice
        self.token_ids: list[int] = []  # without a stop token
        self.finish_reason: FinishReason | None = None if budget else "length"

    def push(self, token_id: int, logits: np.ndarray | None = None) -> Piece:
        if token_id in self.stop_ids:
            self.finish_reason = "stop"
            return Piece(self._choice, self._stop_strings.held, [], "stop")
        self.token_ids.append(token_id)
        text, logprobs = "", []
        if detokenizer := self._detokenizer:
            if logits is not None:
                logprobs.append(logprobs_of(logits, token_id, self.alternatives or 0, detokenizer.bytes_of))
            text = self._stop_strings.push(detokenizer.push(token_id))
        if self._stop_strings.found:
            self.finish_reason = "stop"
        elif len(self.token_ids) == self.budget:
            self.finish_reason = "length"
            text += self._stop_strings.held
        return Piece(self._choice, text, logprobs, self.finish_reason)
