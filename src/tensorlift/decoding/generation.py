"""The decoding loop: prefill a prompt, then draw one token per pass."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from time import perf_counter
from typing import TYPE_CHECKING, Self, SupportsIndex

from tensorlift.decoding.completion import Completion, FinishReason, Timings
from tensorlift.decoding.detokenizer import Detokenizer
from tensorlift.decoding.sampling import Sampler, Sampling
from tensorlift.decoding.stop_strings import StopStrings
from tensorlift.decoding.tokenizer import Tokenizer
from tensorlift.errors import TensorliftError

if TYPE_CHECKING:
    import numpy as np

    from tensorlift.runtime.sequence import Sequence as ModelSequence


class Generation:
    """One reply. Iterate for its text piece by piece; `result()` runs whatever is left.

    Arguments are checked at once, but the model runs only on demand. Whatever `sequence` already holds of the
    prompt is kept, so passing the same sequence for each turn of a chat computes only the new part.
    """

    def __init__(
        self,
        sequence: ModelSequence,
        prompt_ids: Iterable[int],
        *,
        tokenizer: Tokenizer | None,
        sampling: Sampling,
        max_tokens: int,
        stop: Sequence[str],
        stop_ids: Iterable[int],
        progress: Callable[[int, int], None] | None = None,
    ) -> None:
        self._prompt = _checked_prompt(prompt_ids, sequence.context)
        if isinstance(max_tokens, bool) or not isinstance(max_tokens, SupportsIndex) or max_tokens < 0:
            raise TensorliftError(f"max_tokens must be an integer, 0 or more, not {max_tokens!r}")
        self._stop_strings = StopStrings(stop)
        if self._stop_strings.strings and tokenizer is None:
            raise TensorliftError("stop strings need a tokenizer, and this model has none")
        self._sequence = sequence
        self._tokenizer = tokenizer
        self._sampler = Sampler(sampling)
        self._budget = min(max_tokens, sequence.context - len(self._prompt))
        self._stop_ids = frozenset(stop_ids)
        self._progress = progress
        self._token_ids: list[int] = []
        self._reused = 0
        self._pass_seconds: list[float] = []
        self._completion: Completion | None = None
        self._pieces = self._run()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        return next(self._pieces)

    def result(self) -> Completion:
        for _ in self:
            pass
        if self._completion is None:
            raise TensorliftError("this generation was interrupted or failed, so it has no result")
        return self._completion

    def _run(self) -> Iterator[str]:
        pieces = []
        detokenizer = None
        reason: FinishReason = "length"
        while reason == "length" and len(self._token_ids) < self._budget:
            token_id = self._next_token()
            if token_id in self._stop_ids:
                reason = "stop"
                break
            self._token_ids.append(token_id)
            self._sampler.record(token_id)
            if self._tokenizer is None:
                continue
            # Made after the prefill, which is what checks that the prompt's ids are in range.
            detokenizer = detokenizer or Detokenizer(self._tokenizer, self._prompt[-1])
            if piece := self._stop_strings.push(detokenizer.push(token_id)):
                pieces.append(piece)
                yield piece
            if self._stop_strings.found:
                reason = "stop"
        held = self._stop_strings.held
        self._completion = Completion("".join(pieces) + held, self._token_ids, reason, self._timings())
        if held:
            yield held

    def _next_token(self) -> int:
        """A token is fed to the model only when the one after it is wanted, so no pass is wasted."""
        started = perf_counter()
        position = len(self._prompt) + len(self._token_ids)
        logits = self._decode_step(position) if self._token_ids else self._prefill()
        token_id = self._sampler.pick(logits, position)
        self._pass_seconds.append(perf_counter() - started)
        return token_id

    def _prefill(self) -> np.ndarray:
        # Logits are not stored, so the last token of the prompt is always run.
        self._reused = _common_prefix_length(self._sequence.token_ids, self._prompt[:-1])
        if self._reused < len(self._sequence):
            self._sequence.rewind(self._reused)
        return self._sequence.commit(self._prompt[self._reused :], progress=self._progress)

    def _decode_step(self, position: int) -> np.ndarray:
        if len(self._sequence) != position - 1:
            raise TensorliftError("the sequence was changed in the middle of a generation; give each its own")
        return self._sequence.commit(self._token_ids[-1:])

    def _timings(self) -> Timings:
        prefill, decode = self._pass_seconds[:1], self._pass_seconds[1:]
        return Timings(
            prompt_tokens=len(self._prompt),
            reused_tokens=self._reused,
            generated_tokens=len(self._token_ids),
            decode_steps=len(decode),
            prefill_seconds=sum(prefill, 0.0),
            decode_seconds=sum(decode, 0.0),
        )


def _checked_prompt(prompt_ids: Iterable[int], context: int) -> list[int]:
    try:
        prompt = [operator.index(token_id) for token_id in prompt_ids]
    except TypeError as error:
        raise TensorliftError(f"the prompt's token ids must be a list of integers: {error}") from error
    if not prompt:
        raise TensorliftError(f"the prompt is empty: it has 0 tokens, and the model takes 1 to {context}")
    if len(prompt) > context:
        raise TensorliftError(f"the prompt has {len(prompt)} tokens, but the model's context is {context}")
    return prompt


def _common_prefix_length(first: Sequence[int], second: Sequence[int]) -> int:
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
