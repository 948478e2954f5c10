"""A reply so far: its tokens, its text, and whether it has ended."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from tensorlift.decoding.completion import FinishReason
from tensorlift.decoding.detokenizer import Detokenizer
from tensorlift.decoding.logprobs import Logprob, logprob_of
from tensorlift.decoding.parts import Parser, Part, call_id
from tensorlift.decoding.stop_strings import StopStrings
from tensorlift.decoding.tokenizer import Tokenizer
from tensorlift.errors import TensorliftError


class Piece(NamedTuple):
    """What one token added to a reply."""

    choice: int
    text: str  # that can now be shown
    logprobs: list[Logprob]
    finish_reason: FinishReason | None
    parts: Sequence[Part] = ()  # the text told apart, which may lag behind it


class Transcript:
    def __init__(
        self,
        tokenizer: Tokenizer | None,
        prompt: Sequence[int],
        budget: int,  # the most tokens to choose, which fit in the context
        stop: Sequence[str],
        stop_ids: Collection[int],
        alternatives: int | None = None,  # how many of the likeliest tokens get logprobs; None for no logprobs at all
        choice: int = 0,  # its place among the replies to one request
        parser: Parser | None = None,
    ) -> None:
        self._stop_strings = StopStrings(stop)
        if self._stop_strings.strings and tokenizer is None:
            raise TensorliftError("stop strings need a tokenizer, and this model has none")
        self._detokenizer = Detokenizer(tokenizer, prompt[-1]) if tokenizer else None
        self._prompt, self._parser, self._calls = prompt, parser or Parser(), 0
        self.budget, self.stop_ids, self.alternatives, self._choice = budget, stop_ids, alternatives, choice
        self.token_ids: list[int] = []  # without a stop token
        self.finish_reason: FinishReason | None = None if budget else "length"

    @property
    def stop_string(self) -> str | None:
        """The one that ended the reply."""
        return self._stop_strings.found

    def push(self, token_id: int, logits: np.ndarray | None = None) -> Piece:
        if token_id in self.stop_ids:
            return self._last_piece(self._stop_strings.held, [], "stop", is_cut=False)
        self.token_ids.append(token_id)
        detokenizer, logprobs = self._detokenizer, []
        if logits is not None:
            bytes_of = detokenizer.bytes_of if detokenizer else lambda token_id: b""
            logprobs.append(logprob_of(logits, token_id, self.alternatives or 0, bytes_of))
        text = self._stop_strings.push(detokenizer.push(token_id)) if detokenizer else ""
        if self.stop_string:
            return self._last_piece(text, logprobs, "stop", is_cut=True)
        if len(self.token_ids) == self.budget:
            return self._last_piece(text + self._stop_strings.held, logprobs, "length", is_cut=True)
        return Piece(self._choice, text, logprobs, None, self._numbered(self._parser.push(text)))

    def empty_piece(self) -> Piece:
        """The whole of a reply that may have no tokens."""
        return Piece(self._choice, "", [], "length")

    def _last_piece(self, text: str, logprobs: list[Logprob], reason: FinishReason, is_cut: bool) -> Piece:
        parts = self._numbered([*self._parser.push(text), *self._parser.finish(is_cut)])
        self.finish_reason = "tool_calls" if self._calls and not is_cut else reason
        return Piece(self._choice, text, logprobs, self.finish_reason, parts)

    def _numbered(self, parts: list[Part]) -> list[Part]:
        """With an id for each call whose format gave it none."""
        for place, part in enumerate(parts):
            if part.kind == "call":
                self._calls += 1
                parts[place] = part._replace(call_id=part.call_id or call_id(self._prompt, self.token_ids, self._calls))
        return parts
