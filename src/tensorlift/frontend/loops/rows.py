"""What one turn reads and writes by its index: the present token's row of a tensor, and nothing else of it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from tensorlift.frontend.locations import Op
from tensorlift.frontend.loops import markers
from tensorlift.frontend.loops.index import Index, refuse

_OTHER_TOKENS = (
    "a loop may index only its own token, as x[:, t] does. For an earlier one, keep it in a variable from turn to turn."
)


def storage_of(x: Tensor) -> int:
    return x.untyped_storage()._cdata


class _Row(NamedTuple):
    whole: Tensor
    axis: int
    copy: Tensor
    version: int
    whole_version: int


class Rows:
    """A row is a copy. If the turn changes it, all the tokens' rows are written back after the loop."""

    def __init__(self, positions: Tensor, loop: int) -> None:
        self._positions, self._loop = positions, loop
        self._rows: dict[tuple[int, int], _Row] = {}
        self._read: list[Tensor] = []  # other than by the index

    @property
    def tensors(self) -> list[Tensor]:
        return [row.copy for row in self._rows.values()]

    def holds(self, x: Tensor) -> bool:
        return any(x is row for row in self.tensors)

    def is_stale(self, x: Tensor) -> bool:
        """Whether it is a row of a tensor that has changed since. In eager PyTorch it would be a view of that."""
        rows = (row for row in self._rows.values() if storage_of(row.copy) == storage_of(x))
        return any(row.whole._version != row.whole_version for row in rows)

    def call(self, func: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> object:
        match func.__name__, args:
            case "select", (x, int(axis), Index() as index):
                return self._row(x, axis % x.dim(), index)
            case "narrow", (x, int(axis), Index() as index, 1):
                return self._row(x, axis % x.dim(), index).unsqueeze(axis)
            case "__getitem__", (x, key) if _has_index(key):
                row, rest = self._split(x, key)
                return refuse(_OTHER_TOKENS) if _has_index(rest) else row[rest]
            case "__setitem__", (x, key, value) if _has_index(key):
                self._read += tensors_in(value)
                self._write(*self._split(x, key), self._numbers(value))
                return None
        result = func(*self._numbers(args), **self._numbers(kwargs))
        # A shape reads no values, and a view is harmless until it is used.
        made = set(map(storage_of, tensors_in(args[0] if func.__name__ == "__setitem__" else result)))
        self._read += [x for x in tensors_in((args, kwargs)) if made - {storage_of(x)}]
        return result

    def write_back(self, over_tokens: Callable[[Tensor], Tensor]) -> None:
        if any(map(self.is_stale, self.tensors)):
            refuse("this loop changes a whole tensor in place while it holds a row of it. Change a clone.")
        for whole, axis, copy, version, _ in self._rows.values():
            if copy._version == version:
                continue
            used = [*self._read, *(row.whole for row in self._rows.values())]
            if sum(storage_of(x) == storage_of(whole) for x in used) > 1:
                refuse(
                    "this loop reads more than its own token of a tensor that it fills. Keep the state in a variable."
                )
            whole.narrow(axis, 0, self._positions.shape[0]).copy_(over_tokens(copy).movedim(0, axis))

    def _numbers(self, tree: Any) -> Any:
        def number(index: Index) -> Tensor:
            values = index.at(self._positions)
            return markers.at_token(values.float() if values.is_floating_point() else values, 0, self._loop)

        return tree_map_only(Index, number, tree)

    def _row(self, x: Tensor, axis: int, index: Index) -> Tensor:
        if index.shift != 0:
            refuse(_OTHER_TOKENS)
        if (id(x), axis) not in self._rows:
            # A table may be longer than the tokens.
            copy = markers.at_token(x.narrow(axis, 0, self._positions.shape[0]), axis, self._loop)
            self._rows[id(x), axis] = _Row(x, axis, copy, copy._version, x._version)
        return self._rows[id(x), axis].copy

    def _split(self, x: Tensor, key: object) -> tuple[Tensor, tuple[Any, ...]]:
        """The row that the key lies in, and the rest of the key."""
        parts = list(key) if isinstance(key, tuple) else [key]
        if not all(part is None or part is ... or type(part) in (Index, slice, int) for part in parts):
            refuse("this mixes the loop's index with a list or tensor of indices. Take the token's row first.")
        axes = [part is not None and part is not ... for part in parts]
        for number, part in enumerate(parts):
            is_behind = any(earlier is ... for earlier in parts[:number])
            axis = x.dim() - sum(axes[number:]) if is_behind else sum(axes[:number])
            match part:
                case Index():
                    return self._row(x, axis, part), (*parts[:number], *parts[number + 1 :])
                case slice(start=Index(shift=0), stop=Index(shift=1), step=None):
                    return self._row(x, axis, part.start), (*parts[:number], None, *parts[number + 1 :])
        refuse(_OTHER_TOKENS)

    def _write(self, row: Tensor, key: tuple[Any, ...], value: Any) -> None:
        if not _has_index(key):
            row[key] = value
        elif _has_index(key[:-1]) or any(part is None for part in key) or (torch.is_tensor(value) and value.dim()):
            refuse("a part of a row that moves with the loop's index can only be filled with one number.")
        else:
            # As a mask is built: m[i, : i + 1] = 0.
            *leading, last = key
            target = row[(*leading, slice(None))]
            is_last_axis = any(part is ... for part in leading)
            axis = target.dim() - 1 if is_last_axis else sum(isinstance(part, slice) for part in leading)
            chosen = self._chosen(last, target.shape[axis]).reshape(-1, *[1] * (target.dim() - 1 - axis))
            target.copy_(target.masked_fill(chosen, value))

    def _chosen(self, part: Index | slice, size: int) -> Tensor:
        def bound(number: Any) -> Any:
            """Python counts a negative one from the end."""
            if not isinstance(number, Index):
                return number + size if number < 0 else number
            values = number.at(self._positions)
            is_natural = number.shift is not None and number.shift >= 0
            return markers.at_token(values if is_natural else values + (values < 0) * size, 0, self._loop)

        columns = torch.arange(size)
        if isinstance(part, Index):
            return columns == bound(part)
        if part.step is not None:
            refuse("a part of a row that moves with the loop's index cannot have a step.")
        chosen = columns >= bound(0 if part.start is None else part.start)
        return chosen if part.stop is None else chosen & (columns < bound(part.stop))


def tensors_in(tree: object) -> list[Tensor]:
    return [x for x in tree_leaves(tree) if isinstance(x, Tensor)]


def _has_index(key: object) -> bool:
    if isinstance(key, slice):
        return _has_index((key.start, key.stop, key.step))
    return any(map(_has_index, key)) if isinstance(key, tuple | list) else isinstance(key, Index)
