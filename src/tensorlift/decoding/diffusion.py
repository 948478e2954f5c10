"""What only block-diffusion models can do: denoising, and drafts from their own preview."""

from collections.abc import Callable, Iterator
from itertools import takewhile

import numpy as np

from tensorlift.backends.image import FREE_REWIND
from tensorlift.checkpoint.blocks import BlockSettings, Denoising
from tensorlift.decoding.decoder import Decoder, Reply
from tensorlift.decoding.drafting.source import ROW_COST, Grant, Grants, NeuralSource, Price, id_count
from tensorlift.decoding.feed import Feed, Round
from tensorlift.errors import BadValueError
from tensorlift.runtime.sequence import Sequence

Block = list[int | None]  # None for a row that is still masked


class Denoiser(Decoder):
    """Previews a block of masks again and again, and fixes its most confident rows each time."""

    def __init__(self, reply: Reply, settings: BlockSettings, on_block: Callable[[Block], None] | None) -> None:
        reply.sequence.engine.check_block(settings.block_size)
        if on_block is not None and not callable(on_block):
            raise BadValueError(f"on_block must be a function, not {on_block!r}")
        if (algorithm := settings.denoising_config.algorithm) != Denoising().algorithm:
            raise BadValueError(f"the model denoises by {algorithm!r}, but only {Denoising().algorithm!r} is supported")
        for name in "mask_token_id", "dllm_think_end_token_id":
            if (token_id := getattr(settings, name) or 0) >= id_count(reply.sequence.engine):
                raise BadValueError(f"the model's {name}, {token_id}, is outside its vocabulary")
        super().__init__(reply)
        self._settings, self._on_block = settings, on_block
        self._block: Block = []
        self._wanted: Block | None = None
        self._is_thinking = True

    def report(self) -> None:
        if self._on_block and self._wanted is not None:
            self._on_block(self._wanted)

    def _next_round(self, grants: Grants) -> Round:
        sequence, settings = self.sequence, self._settings
        if unread := self.ids[len(sequence) :]:
            yield Feed(sequence, unread, rewindable=FREE_REWIND if self.is_reading else 0)
        if self.is_reading:
            return []
        block = self._block = self._block or [None] * min(settings.block_size, sequence.context - len(self.ids))
        logits = yield Feed(sequence, [], block=[settings.mask_token_id if x is None else x for x in block])
        self._fix_confident_rows(sequence.engine.to_host(logits))
        # Rows after a stop token or the budget are never emitted, so nothing waits for them.
        wanted = self._wanted = list(takewhile(lambda x: x not in self.transcript.stop_ids, block[: self._room]))
        if None in wanted:
            return []
        emitted = [self._append(x) for x in block[: min(len(wanted) + 1, self._room)] if x is not None]
        self._is_thinking &= settings.dllm_think_end_token_id not in emitted
        self._block = []
        return emitted

    def _fix_confident_rows(self, logits: np.ndarray) -> None:
        block, settings = self._block, self._settings
        candidates, confidences = {}, {}
        for row in (row for row, token_id in enumerate(block) if token_id is None):
            shaped = self._shaped(logits[row], len(self.transcript.token_ids) + row + 1)
            candidates[row] = self._sampler.draw(shaped, len(self.ids) + row)
            weights = np.exp(shaped - shaped.max())
            confidences[row] = float(weights[candidates[row]] / weights.sum())
        confident = [row for row in candidates if confidences[row] > settings.denoising_config.threshold]
        for row in confident or [max(candidates, key=confidences.__getitem__)]:
            block[row] = candidates[row]

    def _shaped(self, logits: np.ndarray, length: int) -> np.ndarray:
        """The logits of the row that would bring the reply to this length, with penalties and ramps."""
        s = self._settings
        logits[s.mask_token_id] = -np.inf
        logits = self._sampler.penalised(logits)
        endings = [x for x in {*self.transcript.stop_ids, s.pad_token_id} if x is not None and 0 <= x < len(logits)]
        logits[endings] += s.dllm_length_penalty * _ramp(
            length, s.dllm_length_penalty_start, s.dllm_length_penalty_window
        )
        if self._is_thinking and s.dllm_think_end_token_id is not None:
            rise = _ramp(length, s.dllm_think_end_start, s.dllm_think_end_window)
            logits[s.dllm_think_end_token_id] += s.dllm_think_end_bias * rise
        return logits


def _ramp(length: int, start: float, window: float) -> float:
    return min(max((length - start) / window, 0), 1)


class OwnPreview(NeuralSource):
    """Previews the last token and a row of masks. The sequence must hold everything before that token."""

    price = Price(per_round=1.0, per_draft=ROW_COST)

    def __init__(self, ids: list[int], sequence: Sequence, settings: BlockSettings) -> None:
        super().__init__(ids)
        self._sequence, self._settings = sequence, settings

    def chances(self) -> Iterator[float]:
        lacks_forced = len(self._sequence) < len(self._ids) - 1
        return self._steady_chances(0 if lacks_forced else self._settings.block_size - 1)

    def propose(self, grant: Grant) -> Round:
        mask = self._settings.mask_token_id
        logits = yield Feed(self._sequence, [], block=[self._ids[-1]] + [mask] * grant.drafts, is_draft=True)
        logits[:, mask] = -np.inf
        return list(logits[1:].argmax(1).tolist())
