"""Runs a call on all rows in place of the selected ones. That is exact only if it treats each row on its own."""

import string
from collections.abc import Sequence
from functools import cache
from itertools import accumulate, pairwise
from math import prod
from typing import Any

import torch
from torch import Tensor

from tensorlift.frontend.holding.routing.counts import Count, Counts
from tensorlift.frontend.holding.routing.rows import Position, Rows, Selection, joined
from tensorlift.frontend.holding.routing.standins import (
    StandIn,
    is_writing,
    leaves,
    method,
    replaced,
    same_sizes,
    unsupported,
)
from tensorlift.frontend.locations import Op

# These keep an index an index.
_COPIES = {"clone", "contiguous", "detach", "cpu", "long"}
# What works on each element, and is not tagged so by PyTorch.
_POINTWISE = {*_COPIES, "truediv", "rdiv", "floordiv", "mod", "and", "or", "invert", "where", "masked_fill", "dropout"}
_POINTWISE |= {"to", "type", "type_as", "float", "double", "half", "bfloat16", "zeros_like", "ones_like", "gelu"}
_POINTWISE |= {"silu", "softplus", "leaky_relu", "elu", "mish", "hardtanh", "square"}
# What works along one axis or several: the place of that argument, and its default.
_ALONG: dict[str, tuple[int, int | None]] = {
    **dict.fromkeys(("sum", "mean", "amax", "amin", "var", "softmax", "log_softmax", "logsumexp"), (1, None)),
    **dict.fromkeys(("unsqueeze", "squeeze", "unbind", "unflatten", "cat", "concat", "stack", "select"), (1, None)),
    **dict.fromkeys(("chunk", "split", "norm", "repeat_interleave"), (2, None)),
    "glu": (1, -1),
    "normalize": (2, 1),
}
_RESHAPES = ("view", "reshape", "expand", "repeat")


@cache
def _is_pointwise(name: str) -> bool:
    for plain in name, name[1:] if name[:1] in ("r", "i") else name:
        op = getattr(torch.ops.aten, plain, None)
        overloads = [getattr(op, x) for x in op.overloads()] if op and plain not in ("min", "max") else []
        if plain in _POINTWISE or any(torch.Tag.pointwise in x.tags for x in overloads):
            return True
    return False


class Batch(StandIn):
    """Rows under a first axis of size 1, as `x[None, indices]` gives them. All that code may do is drop that axis."""

    __slots__ = ("rows",)

    def __init__(self, rows: Rows) -> None:
        self.rows = rows

    def answer(self, func: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
        match func.__name__, args[1:]:
            case "squeeze" | "__getitem__", [0]:
                return self.rows
            case "view" | "reshape", sizes:
                return on_rows(func, (self.rows, *sizes), kwargs)
        unsupported(func.__name__)


class Unsorting(StandIn):
    """The inverse of a sort's order."""

    __slots__ = ("selection",)

    def __init__(self, selection: Selection) -> None:
        self.selection = selection


def on_rows(func: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
    name, first = func.__name__.strip("_"), args[0]
    if isinstance(first, Rows) and (result := _special(name, first, args[1:], kwargs)) is not None:
        return result
    if name in ("cat", "concat") and _argument(args, kwargs, 1, 0) == 0 and all(isinstance(x, Rows) for x in first):
        return joined(first)
    rows = [x for x in leaves((args, kwargs)) if isinstance(x, Rows)]
    others = [x for x in leaves((args, kwargs)) if isinstance(x, Tensor)]
    if "out" in kwargs or any(isinstance(x, StandIn) and not isinstance(x, Rows) for x in leaves((args, kwargs))):
        unsupported(name)
    selection, rank = _coarsest([x.selection for x in rows]), rows[0].ndim
    dense: Any = replaced((args, kwargs), lambda x: x.dense_for(selection) if isinstance(x, Rows) else x)
    dense_args, dense_kwargs = list(dense[0]), dense[1]
    if name in ("to", "type_as") and isinstance(first, Tensor):
        return func(*dense_args, **dense_kwargs)  # It takes only the rows' type.
    if _is_pointwise(name):
        # A plain tensor may broadcast over the rows, but cannot have a row for each.
        fit = all(x.dim() < rank or (x.dim() == rank and same_sizes(x.shape[:1], [1])) for x in others)
        if not (name in ("to", "type_as") or (fit and all(x.ndim == rank for x in rows))):
            unsupported(name)
    elif name in _ALONG and not others and all(x.ndim == rank for x in rows):
        _count_from_the_end(name, dense_args, dense_kwargs, rank)
        if isinstance(first, list | tuple):
            lead = torch.broadcast_shapes(*(x.shape[: selection.rank] for x in dense_args[0]))
            dense_args[0] = [x.expand(*lead, *x.shape[selection.rank :]) for x in dense_args[0]]
    elif name == "einsum" and isinstance(first, str):
        dense_args[0] = _equation(first, list(leaves(args[1:])), selection.rank)
    elif len(rows) == 1 and first is rows[0] and _works_on_features(name, rank, args[1:], others):
        func = method("matmul") if name == "mm" else func
    else:
        unsupported(name)
    if is_writing(func, kwargs):
        return _written(first, selection, func, dense_args, dense_kwargs)
    result = func(*dense_args, **dense_kwargs)
    if isinstance(result, tuple | list):
        return tuple(_derived(rows[0], selection, x) for x in result)
    if not isinstance(result, Tensor):
        unsupported(name)
    derived = _derived(rows[0], selection, result)
    if name in _COPIES or name in ("squeeze", "unsqueeze"):
        derived.positions = rows[0].positions if len(rows[0].positions) == 1 else ()
    if name in ("add", "radd") and len(args) == 2 and not kwargs:
        _note_addition(derived, args)
    return derived


def _coarsest(selections: Sequence[Selection]) -> Selection:
    """A mask over tokens and slots gives way to one over tokens."""
    first = selections[0]
    has_fewer = (x for x in selections if same_sizes([prod(x.shape)], [prod(first.shape[:-1])]))
    return next(has_fewer, first)


def _argument(args: Sequence[Any], kwargs: dict[str, Any], place: int, default: object) -> Any:
    return args[place] if place < len(args) else kwargs.get("dim", kwargs.get("axis", default))


def _count_from_the_end(name: str, args: list[Any], kwargs: dict[str, Any], rank: int) -> None:
    """All rows have more leading axes than the selected ones."""
    place, default = _ALONG[name]
    given, rank = _argument(args, kwargs, place, default), rank + (name in ("unsqueeze", "stack"))
    axes = [x % rank - rank if type(x) is int else -rank for x in leaves(given)]
    if not axes or -rank in axes:
        unsupported(name)
    kwargs.pop("axis", None)
    axis = axes if isinstance(given, list | tuple) else axes[0]
    if place < len(args):
        args[place] = axis
    else:
        kwargs["dim"] = axis


def _works_on_features(name: str, rank: int, args: Sequence[Any], others: Sequence[Tensor]) -> bool:
    if name in ("layer_norm", "rms_norm"):
        return bool(args) and len(args[0]) < rank
    return name in ("linear", "matmul", "mm") and rank > 1 and all(x.dim() <= 2 for x in others)


def _equation(equation: str, operands: Sequence[object], axes: int) -> str:
    """The rows' letter must lead the result and all rows, and occur nowhere else. It becomes one for each axis."""
    inputs, _, output = equation.replace(" ", "").partition("->")
    terms = zip(inputs.split(","), operands, strict=True)
    row = output[:1]
    if not row.isalpha() or any(term.rfind(row) != (0 if isinstance(x, Rows) else -1) for term, x in terms):
        unsupported("einsum")
    return equation.replace(row, "".join(x for x in string.ascii_letters if x not in equation)[:axes])


def _derived(source: Rows, selection: Selection, dense: Tensor) -> Rows:
    rows = Rows(selection, dense)
    if dense is source.dense or dense._base is not None:
        rows.writes, rows.seen_writes = source.writes, source.seen_writes
    return rows


def _note_addition(total: Rows, operands: Sequence[object]) -> None:
    """`y[indices] += rows` reads, adds and writes, and is better traced as one addition."""
    for x, other in operands, operands[::-1]:
        if isinstance(x, Rows) and isinstance(other, Rows) and x.read and x.read.added is None:
            # A copy of the other rows, which may yet be changed in place.
            total.read = x.read._replace(added=Rows(other.selection, other.dense))
            return


def _written(target: object, selection: Selection, func: Op, args: list[Any], kwargs: dict[str, Any]) -> Rows:
    """The stand-in gets new values, since the other operands may vary along more axes of the selection."""
    if not isinstance(target, Rows):
        unsupported(func.__name__)
    shape = torch.broadcast_shapes(*(x.shape for x in args if isinstance(x, Tensor)))
    dense = args[0].expand(shape).clone()
    func(dense, *args[1:], **kwargs)
    total = Rows(selection, dense)
    is_addition = func.__name__ in ("add_", "__iadd__") and len(args) == 2 and not kwargs
    if is_addition and isinstance(args[1], Tensor) and args[1].dim() == dense.dim():
        _note_addition(total, (target, Rows(selection, args[1])))
    target.writes.append(func.__name__)
    target.selection, target.dense, target.positions, target.read = selection, dense, (), total.read
    target.seen_writes = len(target.writes)
    return target


def _special(name: str, rows: Rows, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
    """Calls that name the rows' own axis, or that read indices as indices. None for any other call."""
    selection, positions = rows.selection, rows.positions
    is_index, is_sorted = len(positions) == 1, selection.keys is not None
    match name, args:
        case "size", _:
            return rows.shape if (axis := _argument(args, kwargs, 0, None)) is None else rows.shape[axis]
        case "dim", _:
            return rows.ndim
        case "numel" | "nelement", _ if isinstance(count := selection.count, Count):
            return Count(dict.fromkeys(count.terms, prod(rows.features)))
        case "new_zeros" | "new_ones" | "new_full" | "new_empty", _:
            return method(name)(rows.dense, *args, **kwargs)
        case "empty_like" | "zeros_like", _ if is_sorted:
            return getattr(torch, name)(rows.whole(), **kwargs)
        case "tolist", _ if is_index and not rows.features:
            return rows
        case "to", [torch.device() | str() | torch.int64] if is_index:
            return rows
        case "floordiv" | "floor_divide" | "div", [int() as divisor] if is_index and selection.rank == 1:
            if divisor > 0 and (name != "div" or kwargs.get("rounding_mode")):
                return Rows(selection, rows.dense // divisor, (Position(0, positions[0].divisor * divisor),))
        case "argsort", _ if is_sorted and positions == (Position(0),) and not rows.features:
            if not (args[1:] or kwargs.get("descending")):
                return Unsorting(selection)
        case "unbind", _ if len(positions) > 1 and _argument(args, kwargs, 0, 0) in (1, -1):
            return tuple(Rows.indices(selection, position.axis) for position in positions)
        case "split" | "split_with_sizes", _ if is_sorted and _argument(args, kwargs, 1, 0) == 0:
            sizes = args[0] if args else next(iter(kwargs.values()))
            counts = sizes.items[: len(sizes)] if isinstance(sizes, Counts) else list(leaves(sizes))
            if len(own := [x for x in counts if isinstance(x, Count)]) == len(counts):
                ends = accumulate(own, Count.plus, initial=Count({}))
                return tuple(_indexed(rows, slice(*bounds)) for bounds in pairwise(ends))
        case "getitem", [index]:
            return _indexed(rows, index)
        case "flatten", [] if not kwargs:
            return _reshaped("reshape", rows, [-1])
        case "flatten", [int() as start] if start % rows.ndim > 0 and not kwargs:
            return _derived(rows, selection, rows.dense_for(selection).flatten(start % rows.ndim - rows.ndim))
        case "expand_as", [Rows() as other] if other.selection is selection:
            return _reshaped("expand", rows, other.shape)
        case _ if name in _RESHAPES and not kwargs:
            return _reshaped(name, rows, list(leaves(args)))
    return None


def _reshaped(name: str, rows: Rows, sizes: Sequence[Any]) -> Rows:
    selection, (count, *features) = rows.selection, sizes
    own = selection.count
    if isinstance(count, Count):
        is_own = isinstance(own, Count) and (count.terms, count.constant) == (own.terms, 0)
    else:
        is_own = not isinstance(own, Count) and same_sizes([count], [own])
    if name == "repeat":
        keeps_rows = isinstance(count, int) and count == 1 and len(sizes) == rows.ndim
    elif name == "expand":
        keeps_rows = (is_own or (isinstance(count, int) and count == -1)) and len(sizes) == rows.ndim
    else:
        keeps_rows = is_own or (isinstance(count, int) and count == -1 and prod(features) == prod(rows.features))
    if not keeps_rows or any(isinstance(size, StandIn) for size in features):
        unsupported(name)
    dense = rows.dense_for(selection)
    lead = [1] * selection.rank if name == "repeat" else dense.shape[: selection.rank]
    result = _derived(rows, selection, getattr(dense, "reshape" if name == "view" else name)(*lead, *features))
    result.positions = rows.positions if len(rows.positions) == 1 else ()
    return result


def _indexed(rows: Rows, index: object) -> object:
    selection, dense = rows.selection, rows.dense_for(rows.selection)
    first, *rest = index if isinstance(index, tuple) else (index,)
    if any(isinstance(x, StandIn | Tensor | list | bool) for x in rest):
        unsupported("indexing")
    match first:
        case Unsorting() if first.selection is selection and not rest:
            return rows.whole().clone()
        case slice(start=None, stop=None, step=None):
            if len(rows.positions) > 1 and len(rest) == 1 and isinstance(rest[0], int):
                return Rows.indices(selection, rows.positions[rest[0]].axis)
        case slice(step=None) if selection.keys is not None:
            selection = selection.piece(first.start, first.stop)
        case _ if first is Ellipsis and sum(x is not None for x in rest) < rows.ndim:
            rest.insert(0, ...)
        case _:
            unsupported("indexing")
    result = _derived(rows, selection, dense[(*[slice(None)] * selection.rank, *rest)] if rest else dense)
    result.positions = rows.positions if len(rows.positions) == 1 else ()
    return result
