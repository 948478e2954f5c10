"""One reply: a decoder's tokens as text, up to whatever ends it."""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from time import perf_counter
from typing import Self, SupportsIndex

from tensorlift.decoding.completion import Completion, Timings
from tensorlift.decoding.decoder import Decoder, Request
from tensorlift.decoding.sampling import DrawRows, Sampler, Sampling
from tensorlift.decoding.tokenizer import Tokenizer
from tensorlift.decoding.transcript import Transcript
from tensorlift.errors import TensorliftError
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
        decoder: Callable[[Request], Decoder] = Decoder,
        draw_rows: DrawRows | None = None,
        suppressed: Sequence[int] = (),
    ) -> None:
        self._prompt = _checked_prompt(prompt_ids, sequence.context)
        if isinstance(max_tokens, bool) or not isinstance(max_tokens, SupportsIndex) or max_tokens < 0:
            raise TensorliftError(f"max_tokens must be an integer, 0 or more, not {max_tokens!r}")
        budget, ends = min(max_tokens, sequence.context - len(self._prompt)), frozenset(stop_ids)
        self._sequence = sequence
        self._transcript = Transcript(tokenizer, self._prompt[-1], budget, stop, ends)
        sampler = Sampler(sampling, draw_rows, suppressed)
        self._decoder = decoder(Request(sequence, self._prompt, sampler, budget, ends, progress))
        self._round_seconds: list[float] = []
        self._decoded = 0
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
        transcript, tokens, pieces, piece = self._transcript, self._tokens(), [], ""
        while transcript.finish_reason is None:
            if piece:
                yield piece
            pieces.append(piece := transcript.push(next(tokens)))
        self._completion = Completion("".join(pieces), transcript.token_ids, transcript.finish_reason, self._timings())
        if piece:
            yield piece

    def _tokens(self) -> Iterator[int]:
        yield from self._one_by_one(self._timed(self._decoder.start))
        while True:
            for token_id in self._one_by_one(self._timed(self._decoder.advance)):
                self._decoded += 1
                yield token_id

    def _one_by_one(self, tokens: list[int]) -> Iterator[int]:
        """The caller may stop after any token, and must then find no later one in the sequence."""
        sequence, position = self._sequence, len(self._prompt) + len(self._transcript.token_ids)
        if (ahead := len(sequence) - position) > 0:
            sequence.withhold(position)
        for index, token_id in enumerate(tokens):
            length = len(sequence)
            yield token_id
            if len(sequence) != length:
                raise TensorliftError("the sequence was changed in the middle of a generation; give each its own")
            if index < ahead:
                sequence.release(token_id)

    def _timed(self, run_round: Callable[[], list[int]]) -> list[int]:
        started = perf_counter()
        tokens = run_round()
        self._round_seconds.append(perf_counter() - started)
        self._decoder.report()
        return tokens

    def _timings(self) -> Timings:
        decoder = self._decoder
        return Timings(
            prompt_tokens=len(self._prompt),
            reused_tokens=decoder.reused,
            generated_tokens=len(self._transcript.token_ids),
            decode_steps=decoder.passes,
            prefill_seconds=sum(self._round_seconds[:1], 0.0),
            decode_seconds=sum(self._round_seconds[1:], 0.0),
            tokens_per_pass=self._decoded / decoder.passes if decoder.passes else 1.0,
            drafted_tokens=decoder.drafted,
            accepted_tokens=decoder.accepted,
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
