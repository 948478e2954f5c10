"""PyTorch's ways to read and write a tensor at indices that are stand-ins, or under a mask."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tensorlift.frontend.holding.routing.counts import Hit
from tensorlift.frontend.holding.routing.rows import Index, Rows
from tensorlift.frontend.holding.routing.rowwise import Batch, on_rows
from tensorlift.frontend.holding.routing.standins import method, same_sizes, unsupported

_PARAMETERS = ("dim", "index", "source", "src")


def read(x: Tensor, index: object, is_mask: Callable[[object], bool]) -> object:
    """x[index]"""
    if isinstance(index, tuple) and index[0] is None:
        rows = read(x, index[1:], is_mask)
        return Batch(rows) if isinstance(rows, Rows) else unsupported("indexing")
    x, picker, rest = _parts(x, index, is_mask)
    rows = picker.gather(x)
    return on_rows(method("__getitem__"), (rows, (slice(None), *rest)), {}) if rest else rows


def write(x: Tensor, index: object, value: object, is_mask: Callable[[object], bool]) -> None:
    """x[index] = value"""
    x, picker, rest = _parts(x, index, is_mask)
    part = x[(*[slice(None)] * len(picker.positions), *rest)] if rest else x
    part.copy_(picker.assigned(part, value))


def _parts(x: Tensor, index: object, is_mask: Callable[[object], bool]) -> tuple[Tensor, Index, list[Any]]:
    """The tensor without the axes that leading numbers choose from, what picks its rows, and the index of the rest."""
    entries: list[Any] = list(index) if isinstance(index, tuple) else [index]
    while isinstance(entries[0], int):
        x = x[entries.pop(0)]
    indices = []
    while entries and isinstance(entries[0], Rows) and not entries[0].features:
        indices.append(entries.pop(0))
    if not indices and not is_mask(entries[0]):
        unsupported("indexing")
    picker = Index.of(indices) if indices else Index.of_mask(entries.pop(0))
    if not all(isinstance(entry, int | slice | None) or entry is Ellipsis for entry in entries):
        unsupported("indexing")
    return x, picker, [] if all(entry in (slice(None), ...) for entry in entries) else entries


def with_hits(index: object) -> object:
    """A tensor of one element keeps its axis, unless it broadcasts against another index."""
    entries = index if isinstance(index, tuple) else (index,)
    hits = [x for x in entries if isinstance(x, Hit) and x.rank]
    if len(hits) != 1 or any(isinstance(x, Rows | Tensor | list) for x in entries):
        return index
    return tuple(slice(int(x), x + 1) if x is hits[0] else x for x in entries)


def by_function(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
    """`index_add` and its kin, on a plain tensor. None for any other call."""
    options = {key: value for key, value in kwargs.items() if key not in _PARAMETERS}
    x, *operands = *args, *(kwargs[key] for key in _PARAMETERS if key in kwargs)
    match name.removesuffix("_"), operands:
        case "index_put", [indices, value, *accumulate]:
            target, picker, _ = _parts(x, tuple(indices), lambda _: False)
            adds = any(accumulate) or options.pop("accumulate", False)
        case kind, [int() as axis, Rows() as indices, *rest] if axis % x.dim() == 0:
            # Gathers and scatters take an index for each element of a row.
            features = () if kind.startswith("index") else x.shape[1:]
            if not same_sizes(indices.features, features):
                return None
            target, picker = x, Index.of([indices])
            match kind, rest + list(options.values()):
                case "index_select" | "gather", []:
                    return picker.gather(x)
                case ("index_add" | "scatter_add", [value]) | ("scatter_reduce", [value, "sum"]):
                    adds = True
                case "index_copy" | "scatter", [value]:
                    adds = False
                case _:
                    return None
        case _:
            return None
    result = picker.added(target, value) if adds else picker.assigned(target, value)
    return x.copy_(result) if name.endswith("_") else torch.clone(result)
