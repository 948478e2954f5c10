"""Drafts from the model's own preview, and from a smaller model."""

from collections.abc import Iterator
from time import perf_counter

import numpy as np

from tensorlift.checkpoint.blocks import BlockSettings
from tensorlift.decoding.decoder import keep_common_prefix
from tensorlift.decoding.drafting.costs import Costs
from tensorlift.decoding.drafting.source import NeuralSource
from tensorlift.runtime.sequence import Sequence

# A prompt's row costs about this share of a decode step, and a reply is taken to last at least this many more rounds.
_PREFILL_SHARE, _ROUNDS_AHEAD = 0.1, 16


class OwnPreview(NeuralSource):
    """Previews the last token and a row of masks. The sequence holds everything before that token."""

    model_passes = 1

    def __init__(self, ids: list[int], sequence: Sequence, settings: BlockSettings, costs: Costs) -> None:
        super().__init__(ids)
        self._sequence, self._settings, self._costs = sequence, settings, costs

    def chances(self) -> Iterator[float]:
        return self._steady_chances(self._settings.block_size - 1)

    def cost(self, width: int) -> float:
        return self._costs.by_width[width]

    def propose(self, count: int) -> list[int]:
        started, mask = perf_counter(), self._settings.mask_token_id
        logits = self._sequence.look_ahead([self._ids[-1]] + [mask] * count)[1:]
        logits[:, mask] = -np.inf
        drafts: list[int] = logits.argmax(1).tolist()
        self._costs.record(count + 1, perf_counter() - started)
        return drafts


class SmallerModel(NeuralSource):
    """Decodes greedily in a sequence of its own, which catches up with the text only when drafts are wanted.

    Vocabularies are padded to different sizes, so it drafts only while the text stays below `shared_ids`.
    """

    def __init__(self, ids: list[int], sequence: Sequence, shared_ids: int, costs: Costs) -> None:
        super().__init__(ids)
        self._sequence, self._shared_ids, self._costs = sequence, shared_ids, costs
        self._can_read = max(ids) < shared_ids
        self._agreed: int | None = None  # how many of the sequence's tokens are known to be the text's
        self._idle_rounds = 0

    def chances(self) -> Iterator[float]:
        return self._steady_chances(self._sequence.context - len(self._ids) if self._can_read else 0)

    def cost(self, width: int) -> float:
        # Catching up pays only over later rounds, and the longer a reply has lasted, the longer it is likely to go on.
        behind = max(len(self._ids) - len(self._sequence), 0) * _PREFILL_SHARE * self._costs.by_width[2]
        return self._costs.by_width[width] + behind / (_ROUNDS_AHEAD + self._idle_rounds)

    def propose(self, count: int) -> list[int]:
        started, sequence = perf_counter(), self._sequence
        if self._agreed is None:
            keep_common_prefix(sequence, self._ids)
        elif self._agreed < len(sequence):
            sequence.rewind(self._agreed)
        unread = self._ids[len(sequence) :]
        drafts: list[int] = []
        for made in range(count):
            logits = sequence.advance(drafts[-1:] or unread, rewindable=made)[0]
            drafts.append(int(logits[: self._shared_ids].argmax()))
        if len(unread) <= 2:
            self._costs.record(count + 1, perf_counter() - started)
        self._agreed = len(self._ids)
        return drafts

    def learn(self, hits: int, trials: int) -> None:
        super().learn(hits, trials)
        self._idle_rounds = 0 if trials else self._idle_rounds + 1
        self._can_read &= max(self._ids[-32:]) < self._shared_ids
        if self._agreed is not None:
            self._agreed += hits
