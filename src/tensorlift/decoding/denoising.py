"""Block diffusion: a block of masks is previewed again and again, and its most confident rows are fixed each time."""

from collections.abc import Callable
from itertools import takewhile

import numpy as np

from tensorlift.checkpoint.blocks import BlockSettings
from tensorlift.decoding.decoder import Decoder, Request

Block = list[int | None]  # None for a row that is still masked


class Denoiser(Decoder):
    def __init__(self, request: Request, settings: BlockSettings, on_block: Callable[[Block], None] | None) -> None:
        super().__init__(request)
        self._settings, self._on_block = settings, on_block
        self._block: Block = []
        self._wanted: Block | None = None
        self._is_thinking = True

    def start(self) -> list[int]:
        self._prefill()
        return []

    def advance(self) -> list[int]:
        if not self._block:
            self._open_block()
        self._fix_confident_rows()
        # Rows after a stop token or the budget are never emitted, so nothing waits for them.
        wanted = self._wanted = list(takewhile(lambda x: x not in self._request.stop_ids, self._block[: self._room]))
        if None in wanted:
            return []
        emitted = [self._append(x) for x in self._block[: min(len(wanted) + 1, self._room)] if x is not None]
        self._is_thinking &= self._settings.dllm_think_end_token_id not in emitted
        self._block = []
        return emitted

    def report(self) -> None:
        if self._on_block and self._wanted is not None:
            self._on_block(self._wanted)

    def _open_block(self) -> None:
        if finished := self._ids[len(self._sequence) :]:
            self.passes += 1
            self._sequence.commit(finished, rewindable=0)
        self._block = [None] * min(self._settings.block_size, self._sequence.context - len(self._ids))

    def _fix_confident_rows(self) -> None:
        block, settings = self._block, self._settings
        self.passes += 1
        logits = self._sequence.preview([settings.mask_token_id if x is None else x for x in block])
        candidates, confidences = {}, {}
        for row in (row for row, token_id in enumerate(block) if token_id is None):
            shaped = self._shaped(logits[row], self._generated + row + 1)
            candidates[row] = self._sampler.draw(shaped, len(self._ids) + row)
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
        endings = [x for x in {*self._request.stop_ids, s.pad_token_id} if x is not None and 0 <= x < len(logits)]
        logits[endings] += s.dllm_length_penalty * _ramp(
            length, s.dllm_length_penalty_start, s.dllm_length_penalty_window
        )
        if self._is_thinking and s.dllm_think_end_token_id is not None:
            rise = _ramp(length, s.dllm_think_end_start, s.dllm_think_end_window)
            logits[s.dllm_think_end_token_id] += s.dllm_think_end_bias * rise
        return logits


def _ramp(length: int, start: float, window: float) -> float:
    return min(max((length - start) / window, 0), 1)
