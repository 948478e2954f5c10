"""Texts that lie end to end, and the tables through which a pass's kernels find them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tensorlift.backends.cpu import system
from tensorlift.backends.image import PassValue
from tensorlift.backends.segment import SLOTS


class Texts(NamedTuple):
    """All arrays are contiguous, and have been checked."""

    lengths: np.ndarray  # int64
    ids: np.ndarray  # int32
    marks: np.ndarray  # int32 [tokens, marks]
    output: np.ndarray  # to be filled
    is_pooled: bool

    def batches(self, most_rows: int) -> Iterator["Texts"]:
        """Neighbouring texts, as many as fit. A longer one comes alone."""
        edges, first = np.concatenate([[0], self.lengths.cumsum()]), 0
        while first < len(self.lengths):
            end = max(first + 1, int(edges.searchsorted(edges[first] + most_rows, "right")) - 1)
            texts, rows, first = slice(first, end), slice(edges[first], edges[end]), end
            output = self.output[texts if self.is_pooled else rows]
            yield Texts(self.lengths[texts], self.ids[rows], self.marks[rows], output, self.is_pooled)


class PassTables:
    """It keeps alive all the memory that its `values` point to."""

    def __init__(self, texts: Texts, recurrent_bytes: int, token: str | None) -> None:
        """`token` is the one whose row is wanted of each text."""
        lengths, count = texts.lengths, len(texts.lengths)
        starts, table = lengths.cumsum() - lengths, np.zeros(1 + count * len(SLOTS), np.int64)
        table[0], self._segments = count, table[1:].reshape(count, -1)
        self._set(first_row=starts, rows=lengths, state_pos_out=lengths)
        if recurrent_bytes:
            self._states = system.zeroed_memory(count * recurrent_bytes)
            self._set(recurrent=self._states.ctypes.data + np.arange(count) * recurrent_bytes)
        self._arrays: dict[PassValue, np.ndarray] = {
            "ids": texts.ids,
            "marks": texts.marks,
            "positions": (np.arange(len(texts.ids)) - starts.repeat(lengths)).astype(np.int32),
            "wanted_rows": starts + lengths - 1 if token == "last" else starts,
            "lengths": lengths,
            "segments": table,
            "output": texts.output,
        }
        self.values = {kind: array.ctypes.data for kind, array in self._arrays.items()}
        self.values["tokens"], self.values["wanted"] = len(texts.ids), count

    def narrow(self, start: int, end: int) -> None:
        """To these rows of a single text."""
        self._set(first_row=start, rows=end - start, position=start, state_pos_in=start, state_pos_out=end)
        self.values["tokens"] = end - start

    def _set(self, **slots: np.ndarray | int) -> None:
        for name, values in slots.items():
            self._segments[:, SLOTS[name]] = values
