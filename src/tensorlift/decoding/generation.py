"""One reply for a caller, as a batch of one."""

from collections.abc import Iterator
from time import perf_counter

from tensorlift.decoding.completion import Completion, Timings
from tensorlift.decoding.decoder import Decoder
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
        self._texts = self._run()

    def __next__(self) -> str:
        return next(self._texts)

    def result(self) -> Completion:
        for _ in self:
            pass
        if self._completion is None:
            raise TensorliftError("this generation was interrupted or failed, so it has no result")
        return self._completion

    def _run(self) -> Iterator[str]:
        decoder, transcript = self._decoder, self._decoder.transcript
        texts: list[str] = []
        if transcript.budget:
            self._scheduler.add(decoder)
            yield from self._one_by_one(self._round(self._progress), texts)
        from_prefill = len(texts)
        while transcript.finish_reason is None:
            yield from self._one_by_one(self._round(), texts)
        timings = Timings(
            prompt_tokens=len(decoder.prompt),
            reused_tokens=decoder.reused,
            generated_tokens=len(transcript.token_ids),
            decode_steps=decoder.passes,
            prefill_seconds=sum(self._round_seconds[:1], 0.0),
            decode_seconds=sum(self._round_seconds[1:], 0.0),
            tokens_per_pass=(len(texts) - from_prefill) / decoder.passes if decoder.passes else 1.0,
            drafted_tokens=decoder.drafted,
            accepted_tokens=decoder.accepted,
        )
        self._completion = Completion("".join(texts), transcript.token_ids, transcript.finish_reason, timings)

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

    def _one_by_one(self, pieces: list[Piece], texts: list[str]) -> Iterator[str]:
        """The caller may stop after any token, and must then find no later one in the sequence."""
        sequence, first = self._decoder.sequence, len(self._decoder.prompt) + len(texts)
        if (held := len(sequence)) > first:
            sequence.withhold(first)
        for position, piece in enumerate(pieces, first):
            length = len(sequence)
            texts.append(piece.text)
            if piece.text:
                yield piece.text
            if piece.finish_reason:
                return
            if len(sequence) != length:
                raise TensorliftError("the sequence was changed in the middle of a generation; give each its own")
            if position < held:
                sequence.release(self._decoder.ids[position])
