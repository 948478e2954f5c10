"""One reply for a caller, as a batch of one."""

from collections.abc import Iterator
from time import perf_counter

from tensorlift.decoding.completion import Completion, Timings
from tensorlift.decoding.decoder import Decoder
from tensorlift.decoding.parts import Parsed, Part
from tensorlift.decoding.scheduler import Scheduler
from tensorlift.decoding.transcript import Piece
from tensorlift.errors import TensorliftError
from tensorlift.runtime.sequence import Progress


class Generation(Iterator[str]):
    """One reply. Iterate for its text piece by piece; `result()` runs whatever is left.

    The model runs only on demand. Whatever the sequence already holds of the prompt is kept, so passing the same
    sequence for each turn of a chat computes only the new part.
    """

    def __init__(self, scheduler: Scheduler, decoder: Decoder, progress: Progress | None = None) -> None:
        self._scheduler, self._decoder, self._progress = scheduler, decoder, progress
        self._completion: Completion | None = None
        self._round_seconds: list[float] = []
        self._pieces = self._run()

    def __next__(self) -> str:
        while not (text := next(self._pieces).text):
            pass
        return text

    def parts(self) -> Iterator[Part]:
        """The rest of the reply, told apart into reasoning, content and tool calls."""
        for piece in self._pieces:
            yield from piece.parts

    def result(self) -> Completion:
        for _ in self:
            pass
        if self._completion is None:
            raise TensorliftError("this generation was interrupted or failed, so it has no result")
        return self._completion

    def _run(self) -> Iterator[Piece]:
        decoder = self._decoder
        given: list[Piece] = []
        if decoder.needs_pass:
            self._scheduler.add(decoder)
            yield from self._one_by_one(self._round(self._progress), given)
        from_prefill = len(given)
        while decoder.transcript.finish_reason is None:
            yield from self._one_by_one(self._round(), given)
        prefill, decode = sum(self._round_seconds[:1], 0.0), sum(self._round_seconds[1:], 0.0)
        self._completion = completion_of(decoder, given, from_prefill, prefill, decode)

    def _round(self, progress: Progress | None = None) -> list[Piece]:
        """If it fails or is interrupted, the sequence keeps the tokens that it had before."""
        decoder, sequence, started = self._decoder, self._decoder.sequence, perf_counter()
        pieces: list[Piece] = []
        with sequence.lock:
            before, first = len(sequence), sequence.state.length
            try:
                while True:
                    for _, event in self._scheduler.step():
                        if isinstance(event, Exception):
                            raise event
                        pieces.append(event)
                    if progress:
                        progress(sequence.state.length - first, len(sequence) - first)
                    if not decoder.is_in_round:
                        break
            except BaseException:
                sequence.rewind(before)
                raise
        self._round_seconds.append(perf_counter() - started)
        decoder.report()
        return pieces

    def _one_by_one(self, pieces: list[Piece], given: list[Piece]) -> Iterator[Piece]:
        """The caller may stop after any token, and must then find no later one in the sequence."""
        sequence, first = self._decoder.sequence, len(self._decoder.prompt) + len(given)
        if (held := len(sequence)) > first:
            sequence.withhold(first)
        for position, piece in enumerate(pieces, first):
            length = len(sequence)
            given.append(piece)
            yield piece
            if piece.finish_reason:
                return
            if len(sequence) != length:
                raise TensorliftError("the sequence was changed in the middle of a generation; give each its own")
            if position < held:
                sequence.release(self._decoder.ids[position])


def completion_of(
    decoder: Decoder, pieces: list[Piece], from_prefill: int, prefill_seconds: float, decode_seconds: float
) -> Completion:
    transcript = decoder.transcript
    assert transcript.finish_reason
    timings = Timings(
        prompt_tokens=len(decoder.prompt),
        reused_tokens=decoder.reused,
        generated_tokens=len(transcript.token_ids),
        decode_steps=decoder.passes,
        prefill_seconds=prefill_seconds,
        decode_seconds=decode_seconds,
        tokens_per_pass=(len(pieces) - from_prefill) / decoder.passes if decoder.passes else 1.0,
        drafted_tokens=decoder.drafted,
        accepted_tokens=decoder.accepted,
    )
    parsed = Parsed.of(part for piece in pieces for part in piece.parts)
    return Completion(
        text="".join(piece.text for piece in pieces),
        token_ids=transcript.token_ids,
        finish_reason=transcript.finish_reason,
        timings=timings,
        content=parsed.content,
        reasoning=parsed.reasoning,
        tool_calls=parsed.whole_calls(),
        logprobs=None if transcript.alternatives is None else [x for piece in pieces for x in piece.logprobs],
    )
