"""A reply so far: its tokens, its text, and whether it has ended."""

from collections.abc import Collection, Sequence
from functools import cached_property

from tensorlift.decoding.completion import FinishReason
from tensorlift.decoding.detokenizer import Detokenizer
from tensorlift.decoding.stop_strings import StopStrings
from tensorlift.decoding.tokenizer import Tokenizer
from tensorlift.errors import TensorliftError


class Transcript:
    def __init__(
        self,
        tokenizer: Tokenizer | None,
        last_prompt_id: int,
        budget: int,
        stop: Sequence[str],
        stop_ids: Collection[int],
    ) -> None:
        self._stop_strings = StopStrings(stop)
        if self._stop_strings.strings and tokenizer is None:
            raise TensorliftError("stop strings need a tokenizer, and this model has none")
        self._tokenizer, self._last_prompt_id = tokenizer, last_prompt_id
        self.budget, self._stop_ids = budget, stop_ids
        self.token_ids: list[int] = []  # without a stop token
        self.finish_reason: FinishReason | None = None if budget else "length"

    @cached_property
    def detokenizer(self) -> Detokenizer | None:
        """Made after the prefill, which is what checks that the prompt's ids are in range."""
        return Detokenizer(self._tokenizer, self._last_prompt_id) if self._tokenizer else None

    def push(self, token_id: int) -> str:
        """The text that can now be shown."""
        if token_id in self._stop_ids:
            self.finish_reason = "stop"
            return self._stop_strings.held
        self.token_ids.append(token_id)
        piece = self._stop_strings.push(self.detokenizer.push(token_id)) if self.detokenizer else ""
        if self._stop_strings.found:
            self.finish_reason = "stop"
        elif len(self.token_ids) == self.budget:
            self.finish_reason = "length"
            piece += self._stop_strings.held
        return piece
