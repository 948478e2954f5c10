"""How a conversion moves a matrix's rows and columns, found by running it on tensors that hold their numbers.

The loader converts floats, and a quantised matrix is never made into those. Its blocks are moved instead.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from tensorlift.checkpoint.coded import Coded, Format
from tensorlift.errors import TensorliftError
from tensorlift.frontend.gguf.blocks import BLOCK_TYPES, FLOAT_TYPES, Terms
from tensorlift.frontend.gguf.conversion import Arrays
from tensorlift.frontend.gguf.header import GgufTensor

# No number of heads divides this, so a conversion that rearranges columns fails on so few.
_NARROW = 3
_CHUNK_BYTES = 1 << 20


class Move(NamedTuple):
    """For each row and column of the result, before any transposing, its number among the stored ones."""

    rows: np.ndarray  # [..., rows], counting through the sources in turn
    columns: np.ndarray | None = None  # None if they stay
    is_transposed: bool = False


def as_stored(source: GgufTensor) -> Move:
    return Move(np.arange(source.rows).reshape(source.shape[:-1] or 1))


def find_move(sources: Sequence[GgufTensor], convert: Callable[[Arrays], np.ndarray]) -> Move | None:
    """None if the conversion does anything else, such as arithmetic."""
    with suppress(ValueError, IndexError, RuntimeError):
        if (move := _probe(sources, convert, _NARROW)) and move.columns is None:
            return move
    return _probe(sources, convert, sources[0].shape[-1])


def _probe(sources: Sequence[GgufTensor], convert: Callable[[Arrays], np.ndarray], width: int) -> Move | None:
    row_marks, column_marks, count = {}, {}, 0
    for source in sources:
        *leading, _ = source.shape
        numbers = np.arange(count, count + source.rows, dtype=np.float32).reshape(*leading, 1)
        row_marks[source.name] = np.broadcast_to(numbers, (*leading, width))
        column_marks[source.name] = np.broadcast_to(np.arange(width, dtype=np.float32), (*leading, width))
        count += source.rows
    with np.errstate(all="ignore"):
        by_row, by_column = convert(row_marks), convert(column_marks)
    for is_transposed in (False, True):
        rows, columns = by_row[..., 0], by_column[(0,) * (by_column.ndim - 1)]
        are_whole = (by_row == rows[..., None]).all() and (by_column == columns).all()
        if are_whole and _is_permutation(rows, count) and _is_permutation(columns, width):
            stay = np.array_equal(columns, np.arange(width))
            return Move(rows.astype(np.intp), None if stay else columns.astype(np.intp), is_transposed)
        by_row, by_column = by_row.swapaxes(-1, -2), by_column.swapaxes(-1, -2)
    return None


def _is_permutation(numbers: np.ndarray, count: int) -> bool:
    return np.array_equal(np.sort(numbers, axis=None), np.arange(count))


def read_moved(sources: Sequence[GgufTensor], move: Move) -> np.ndarray | Coded:
    """The sources have one type and one depth. They are read a chunk at a time, straight into their places."""
    places, terms = np.argsort(move.rows, axis=None), {}
    first = 0
    for source in sources:
        step = max(1, _CHUNK_BYTES // source.row_bytes)
        for start in range(0, source.rows, step):
            rows = range(start, min(start + step, source.rows))
            for name, chunk in _decoded(source, rows).items():
                if name not in terms:
                    terms[name] = np.empty((len(places), chunk.shape[-1]), chunk.dtype)
                terms[name][places[first + rows.start : first + rows.stop]] = chunk
        first += source.rows
    terms = {name: x.reshape(*move.rows.shape, -1) for name, x in terms.items()}
    if sources[0].type in FLOAT_TYPES:
        values = terms["values"] if move.columns is None else terms["values"].take(move.columns, -1)
        return np.ascontiguousarray(values.swapaxes(-1, -2)) if move.is_transposed else values
    order = None if move.columns is None else np.argsort(move.columns).astype(np.int32)
    form = moved_format(sources[0], move)
    return Coded(form, sources[0].shape[-1], **terms, order=order, is_transposed=move.is_transposed)


def moved_format(source: GgufTensor, move: Move) -> Format:
    return BLOCK_TYPES[source.type].format._replace(has_order=move.columns is not None)


def read_floats(source: GgufTensor) -> np.ndarray:
    stored = read_moved([source], as_stored(source))
    return (stored.values() if isinstance(stored, Coded) else stored.astype(np.float32)).reshape(source.shape)


def _decoded(source: GgufTensor, rows: range) -> Terms:
    if source.type in FLOAT_TYPES:
        return {"values": source.read(rows).view(FLOAT_TYPES[source.type])}
    terms = BLOCK_TYPES[source.type].decode(source.read(rows))
    if not all(np.isfinite(terms[name]).all() for name in ("scales", "offsets") if name in terms):
        raise TensorliftError(f"{source.path} is damaged: its tensor {source.name} has a NaN or infinite scale.")
    return terms
