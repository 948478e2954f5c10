"""Lowerings of ops that only move elements."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch

from tensorlift.frontend import ops
from tensorlift.frontend.best_token import is_best_position, row_at
from tensorlift.frontend.constants import Constant, counting
from tensorlift.frontend.graph import Node, Unlowered, ancestors, apply
from tensorlift.frontend.lowering.table import LOWERINGS, Complex, Result, Unlowerable, fixed_size, lowers
from tensorlift.frontend.recipes import Recipe
from tensorlift.frontend.rewriting import NotResizable, resized
from tensorlift.specs import Size, Tokens, product, token_axes

LOWERINGS["permute"] = ops.permute
LOWERINGS |= dict.fromkeys(("transpose", "swapaxes", "t", "mT"), ops.transpose)


@lowers("view.default", "reshape", "_unsafe_view", "view_as", "reshape_as")
@lowers("flatten", "unflatten", "squeeze", "unsqueeze")
def _reshape(out: Result, x: Node, *sizes: object) -> Node:
    return ops.reshape(x, out.shape)


@lowers("expand", "expand_as", "broadcast_to")
def _expand(out: Result, x: Node, sizes: object, implicit: bool = False) -> Node:
    return ops.expand(x, out.shape)


@lowers("movedim")
def move_axis(x: Node, source: int | Sequence[int], target: int | Sequence[int]) -> Node:
    moved = dict(zip(*((np.ravel(axes) % max(x.rank, 1)).tolist() for axes in (target, source)), strict=True))
    others = (axis for axis in range(x.rank) if axis not in moved.values())
    return ops.permute(x, [moved[axis] if axis in moved else next(others) for axis in range(x.rank)])


@lowers("numpy_T")
def _reverse_axes(x: Node) -> Node:
    return ops.permute(x, reversed(range(x.rank)))


def positions(like: Node, size: Size) -> Node:
    return like.graph.node("constant", (), (size,), counting(size))


@lowers("slice", "narrow")  # Where they differ, in an end or a length, the result's shape tells.
def _slice(out: Result, x: Node, axis: int = 0, start: Size | None = None, end: object = None, step: int = 1) -> Node:
    size, count = x.shape[axis], out.shape[axis]
    if count == size and step == 1:
        return x
    if size == Tokens() and count == 1 and start in (-1, Tokens(plus=-1)):
        return _last_token(x, axis)
    if ops.can_pool(x, axis) and count == 1 and not start:
        return ops.pool("first", x)
    if x.op == "constant" and len(token_axes(x.shape)) > 1 and isinstance(size, Tokens) and size != count:
        raise Unlowerable("it cuts a mask")  # The part is then the constant, and the rest may depend on the length.
    start = fixed_size(start or 0)
    if start < 0:
        start = max(0, start + fixed_size(size))
    if isinstance(count, Tokens) and isinstance(size, int):
        if (count, start, step) == (Tokens(), 0, 1):
            return cut_to_tokens(x, axis)
        return _rows_at(x, axis, positions(x, count) * step + start)
    return ops.narrow(x, axis, start, count, step)


def _last_token(x: Node, axis: int) -> Node:
    return ops.pool("last", x) if ops.can_pool(x, axis) else ops.take(x, axis, [-1])


def _rows_at(x: Node, axis: int, index: Node) -> Node:
    """A lookup along any axis, whose place the index's axes take."""
    axis %= x.rank
    table = ops.permute(x, (axis, *range(axis), *range(axis + 1, x.rank)))
    read = ops.embedding(ops.reshape(table, (x.shape[axis], product(table.shape[1:]))), index)
    read, own = ops.reshape(read, (*index.shape, *table.shape[1:])), index.rank
    return ops.permute(read, (*range(own, own + axis), *range(own), *range(own + axis, read.rank)))


def cut_to_tokens(x: Node, axis: int) -> Node:
    """Cuts an axis of a fixed size to the number of tokens. That gives back what was written into a cache there."""
    from_caches = reading_caches([x])

    def leaf(node: Node, axis: int) -> Node | None:
        if node not in from_caches:
            return _rows_at(node, axis, positions(node, Tokens()))
        return node.only_input if _written_axis(node) == axis else None

    try:
        return resized(x, axis, Tokens(), leaf)
    except NotResizable:
        return _rows_at(x, axis, positions(x, Tokens()))


class _Write(NamedTuple):
    axis: int


def _written(cache: Node, axis: int, part: Node) -> Node:
    """The cache with the tokens in its first rows. Only those may be read, so this stays unlowered until they are."""
    reason = "the code reads a cache beyond the rows that it has just written"
    return cache.graph.node("unlowered", (part,), cache.shape, Unlowered("cache", reason, _Write(axis % cache.rank)))


def _written_axis(node: Node) -> int | None:
    return node.attr.identity.axis if node.op == "unlowered" and isinstance(node.attr.identity, _Write) else None


def reading_caches(roots: Sequence[Node]) -> set[Node]:
    """The nodes behind the roots that depend on a whole cache."""
    found: set[Node] = set()
    for node in ancestors(roots):
        if _written_axis(node) is not None or found.intersection(node.inputs):
            found.add(node)
    return found


@lowers("select")
def _select(out: Result, x: Node, axis: int, index: int) -> Node:
    if x.shape[axis] == Tokens() and index == -1:
        return ops.reshape(_last_token(x, axis), out.shape)
    if ops.can_pool(x, axis) and index == 0:
        return ops.reshape(ops.pool("first", x), out.shape)
    return ops.reshape(ops.narrow(x, axis, index % fixed_size(x.shape[axis]), 1), out.shape)


@lowers("split", "split_with_sizes", "unsafe_split")
def _split(x: Node, sizes: Size | Sequence[Size], axis: int = 0) -> list[Node]:
    total = fixed_size(x.shape[axis])
    if isinstance(sizes, Sequence):
        bounds = [0, *accumulate(map(fixed_size, sizes))]
    else:
        bounds = [*range(0, total, fixed_size(sizes)), total]
    return [ops.narrow(x, axis, start, end - start) for start, end in pairwise(bounds)]


@lowers("tensor_split.indices")
def _split_at(out: Result, x: Node, cuts: Sequence[Size], axis: int = 0) -> list[Node]:
    if out.shape == x.shape:
        return [x]
    bounds = [None, *map(fixed_size, cuts), None]
    spans = (range(fixed_size(x.shape[axis]))[start:end] for start, end in pairwise(bounds))
    return [ops.narrow(x, axis, span.start, len(span)) for span in spans]


@lowers("chunk")
def _chunk(out: Result, x: Node, chunks: int, axis: int = 0) -> list[Node]:
    return _split(x, out.shape[axis], axis)


@lowers("unbind")
def _unbind(out: Result, x: Node, axis: int = 0) -> list[Node]:
    return [_select(out, x, axis, index) for index in range(fixed_size(x.shape[axis]))]


@lowers("cat", "concat", "concatenate")
def _concat(out: Result, parts: Sequence[Node], axis: int = 0) -> Node:
    filled = [part for part in parts if part.rank == len(out.shape) and part.shape[axis] != 0]
    return ops.concat(filled or parts[:1], axis)


@lowers("stack")
def _stack(parts: Sequence[Node], axis: int = 0) -> Node:
    return ops.concat([ops.unsqueeze(part, axis) for part in parts], axis)


@lowers("repeat_interleave.self_int")
def _repeat_interleave(out: Result, x: Node, repeats: Size, dim: int | None = None, output_size: object = None) -> Node:
    axis = -1 if dim is None else dim % x.rank + 1
    column = ops.unsqueeze(x, axis)
    return ops.reshape(ops.expand(column, ops.resized(column, axis, repeats)), out.shape)


@lowers("repeat")
def _repeat(out: Result, x: Node, repeats: Sequence[Size]) -> Node:
    x = ops.reshape(x, (1,) * (len(repeats) - x.rank) + x.shape)
    for axis, count in enumerate(repeats):
        row = ops.unsqueeze(x, axis)
        x = ops.reshape(ops.expand(row, ops.resized(row, axis, count)), ops.resized(x, axis, out.shape[axis]))
    return x


@lowers("flip")
def _flip(x: Node, axes: Sequence[int]) -> Node:
    for axis in axes:
        x = ops.take(x, axis, reversed(range(fixed_size(x.shape[axis]))))
    return x


@lowers("index_select")
def _index_select(out: Result, x: Node, axis: int, index: Node) -> Node:
    is_known = index.op == "constant" and not index.attr.varies
    if x.shape[axis] == Tokens() and is_known and index.attr.at(0).ravel().tolist() == [-1]:
        return ops.reshape(_last_token(x, axis), out.shape)
    size = fixed_size(x.shape[axis])
    if is_known:
        indices = index.attr.at(0).ravel()
        if ((indices < -size) | (indices >= size)).any():
            raise Unlowerable("an index is out of range")
        return ops.reshape(ops.take(x, axis, (indices % size).tolist()), out.shape)
    if axis % x.rank == 0:
        return ops.reshape(ops.embedding(x, index), out.shape)
    if index.fixed and not token_axes(x.shape):
        return ops.reshape(_rows_at(x, axis, index), out.shape)
    raise Unlowerable("its indices are computed")


@lowers("index")
def _index(out: Result, x: Node, indices: Sequence[Node | None]) -> Node:
    match [(axis, index) for axis, index in enumerate(indices) if index is not None]:
        case [(axis, index)] if index.dtype in ("int64", "int32"):
            return _index_select(out, x, axis, index)
        case [(0, text), (1, index)] if x.shape[:2] == (1, Tokens()) and _is_zero(text) and is_best_position(index):
            return row_at(x, index)
    raise Unlowerable("it indexes by a mask, or along several axes")


def _is_zero(index: Node) -> bool:
    is_known = index.op == "constant" and not index.attr.varies and "int" in index.dtype
    return is_known and index.attr.at(0).tolist() == [0]


@lowers("index_put")
def _put_where(x: Node, indices: Sequence[Node | None], value: Node, accumulate: bool = False) -> Node:
    match indices:
        case [*whole, Node() as index] if not any(whole) and _counts_tokens(index) and not accumulate:
            return _copy_to_rows(x, len(whole), index, value)
        case [Node(dtype="bool") as mask] if mask.shape == x.shape and not value.shape and not accumulate:
            is_number = value.op == "constant" and not value.attr.varies
            return ops.where(mask, value.attr.at(0).item() if is_number else value, x)
    raise Unlowerable("it is not one value written under a mask")


@lowers("index_copy")
def _copy_to_rows(x: Node, axis: int, index: Node, part: Node) -> Node:
    if not _counts_tokens(index):
        raise Unlowerable("its indices are not the tokens' positions")
    fixed_size(x.shape[axis])
    return _written(x, axis, ops.expand(part, ops.resized(x, axis, Tokens())))


def _counts_tokens(index: Node) -> bool:
    return index.op == "constant" and index.attr.recipe.counts_positions and index.attr.at(1).tolist() == [0]


@lowers("embedding")
def _embedding(table: Node, ids: Node, *training_options: object) -> Node:
    return ops.embedding(table, ids)


@lowers("slice_scatter")
def _slice_scatter(
    out: Result, x: Node, part: Node, axis: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Node:
    if part.shape == x.shape:
        return part
    if isinstance(start, int) and start > 0 and step == 1 and part.shape[axis] == _less(x.shape[axis], start):
        return ops.concat([_first_rows(x, axis, start), part], axis)
    size = fixed_size(x.shape[axis])
    if part.shape[axis] == Tokens() and not start and step == 1 and not (x.fixed and part.fixed):
        return _written(x, axis, part)
    if step == 1 and part.shape[axis]:
        first, last, _ = slice(start, end).indices(size)
        return _concat(out, [ops.narrow(x, axis, 0, first), part, ops.narrow(x, axis, last, size - last)], axis)
    sources = np.arange(size)
    sources[start:end:step] = size + np.arange(fixed_size(part.shape[axis]))
    return ops.take(ops.concat([x, part], axis), axis, sources.tolist())


def _first_rows(x: Node, axis: int, count: int) -> Node:
    """Those of a table over positions are a constant of their own, which every token can read."""
    if x.op != "constant":
        return ops.narrow(x, axis, 0, count)
    shape = tuple(ops.resized(x, axis, count))
    return x.graph.node(
        "constant", (), shape, Constant(Recipe(torch.narrow, (x.attr.recipe, axis, 0, count), {}, shape))
    )


@lowers("select_scatter")
def _select_scatter(out: Result, x: Node, part: Node, axis: int, index: int) -> Node:
    index %= fixed_size(x.shape[axis])
    return _slice_scatter(out, x, ops.unsqueeze(part, axis), axis, index, index + 1)


@lowers("constant_pad_nd")
def _pad_with(x: Node, pads: Sequence[Size], value: float = 0) -> Node:
    for axis, pair in zip(range(-1, -x.rank - 1, -1), zip(pads[::2], pads[1::2], strict=True), strict=False):
        before, after = map(fixed_size, pair)
        if min(before, after) < 0:
            cut = -min(before, 0), -min(after, 0)
            x, before, after = (
                ops.narrow(x, axis, cut[0], _less(x.shape[axis], sum(cut))),
                max(before, 0),
                max(after, 0),
            )
        edges = [ops.expand(x.graph.lift(value), ops.resized(x, axis, size)) for size in (before, after)]
        x = ops.concat([part for part in (edges[0], x, edges[1]) if part is x or part.shape[axis]], axis)
    return x


def _less(size: Size, count: int) -> Size:
    return Tokens(size.times, size.plus - count) if isinstance(size, Tokens) else size - count


@lowers("pad")
def _pad(x: Node, pads: Sequence[Size], mode: str = "constant", value: float | None = None) -> Node:
    if mode != "constant":
        raise Unlowerable(f"its mode is {mode}")
    return _pad_with(x, pads, value or 0)


def diagonal_offsets(like: Node, rows: Size, cols: Size) -> Node:
    """[rows, cols]: column minus row."""
    return positions(like, cols) - ops.unsqueeze(positions(like, rows), 1)


@lowers("tril")
def _lower_triangle(x: Node, diagonal: int = 0) -> Node:
    return ops.where(apply("le", diagonal_offsets(x, *x.shape[-2:]), diagonal), x, 0)


@lowers("triu")
def _upper_triangle(x: Node, diagonal: int = 0) -> Node:
    return ops.where(apply("le", diagonal, diagonal_offsets(x, *x.shape[-2:])), x, 0)


@lowers("view_as_complex")
def _as_complex(out: Result, x: Node) -> Complex:
    return Complex(_select(out, x, -1, 0), _select(out, x, -1, 1))


@lowers("view_as_real")
def _as_real(x: Complex | Node) -> Node:
    if not isinstance(x, Complex):
        raise Unlowerable("it works on complex numbers")
    return _stack(x, -1)
