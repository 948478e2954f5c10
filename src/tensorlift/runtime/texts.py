"""Texts that lie end to end, and the tables through which passes' kernels find them."""

from typing import NamedTuple

import numpy as np

from tensorlift.backends.cpu import system
from tensorlift.backends.image import Image, PassValue
from tensorlift.backends.segment import SLOTS


class Texts(NamedTuple):
    """All arrays are contiguous, and have been checked."""

    edges: np.ndarray  # int64: each text's first token, and then the end
    ids: np.ndarray  # int32
    marks: np.ndarray  # int32 [tokens, marks]
    output: np.ndarray  # to be filled

    def tokens(self, first: int, end: int) -> int:
        return int(self.edges[end] - self.edges[first])

    def cuts(self, first: int, rows: int, longest: int = 0, passes: int = 1) -> list[int]:
        """The first text of up to so many passes, and then their end.

        A pass has as many texts as fit in `rows`, or else one. The passes stop before any text beyond the `longest`.
        """
        cuts = [first]
        while len(cuts) <= passes and first < len(self.edges) - 1:
            if self.tokens(first, first + 1) > max(rows, longest):
                break
            first = max(first + 1, int(self.edges.searchsorted(self.edges[first] + rows, "right")) - 1)
            cuts.append(first)
        return cuts


class PassTables:
    """`passes` has each pass's values. This object keeps alive the memory that they point to."""

    def __init__(self, image: Image, texts: Texts, cuts: list[int]) -> None:
        assert image.encoding
        edges, bounds = texts.edges[cuts[0] : cuts[-1] + 1], np.array(cuts) - cuts[0]
        lengths, counts, firsts, pass_edges = np.diff(edges), np.diff(bounds), bounds[:-1], edges[bounds]
        first_rows, first_tokens = edges[:-1] - pass_edges[:-1].repeat(counts), pass_edges[:-1]
        # Each pass has a row whose last slot is its count, and then a row for each of its texts.
        self._segments = np.zeros((len(lengths) + len(counts), len(SLOTS)), np.int64)
        headers = firsts + np.arange(len(counts))
        self._segments[headers, -1] = counts
        self._text_rows = np.arange(len(lengths)) + np.arange(1, len(counts) + 1).repeat(counts)
        self._set(first_row=first_rows, rows=lengths, state_pos_out=lengths)
        if image.recurrent_bytes:
            self._states = system.zeroed_memory(len(lengths) * image.recurrent_bytes)
            self._set(recurrent=self._states.ctypes.data + np.arange(len(lengths)) * image.recurrent_bytes)
        positions = (np.arange(edges[0], edges[-1]) - edges[:-1].repeat(lengths)).astype(np.int32)
        self._arrays: dict[PassValue, tuple[np.ndarray, np.ndarray]] = {
            "ids": (texts.ids, first_tokens),
            "marks": (texts.marks, first_tokens),
            "positions": (positions, first_tokens - edges[0]),
            "wanted_rows": (first_rows + lengths - 1 if image.encoding.token == "last" else first_rows, firsts),
            "lengths": (lengths, firsts),
            "segments": (self._segments.ravel(), (headers + 1) * len(SLOTS) - 1),
            "output": (texts.output, cuts[0] + firsts if image.encoding.is_pooled else first_tokens),
        }
        self.passes = {kind: x.ctypes.data + x.strides[0] * starts for kind, (x, starts) in self._arrays.items()}
        self.passes["tokens"], self.passes["wanted"] = np.diff(pass_edges), counts

    @property
    def only_pass(self) -> dict[PassValue, int]:
        return {kind: values.item() for kind, values in self.passes.items()}

    def narrow(self, start: int, end: int) -> None:
        """To these rows of a single text."""
        self._set(first_row=start, rows=end - start, position=start, state_pos_in=start, state_pos_out=end)
        self.passes["tokens"][0] = end - start

    def _set(self, **slots: np.ndarray | int) -> None:
        for name, values in slots.items():
            self._segments[self._text_rows, SLOTS[name]] = values
