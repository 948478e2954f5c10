"""Lowerings of ops that only move elements."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np
import torch

from tensorlift.frontend import ops
from tensorlift.frontend.constants import Constant, counting
from tensorlift.frontend.graph import Node, apply
from tensorlift.frontend.lowering.table import LOWERINGS, Complex, Result, Unlowerable, fixed_size, lowers
from tensorlift.frontend.recipes import Recipe
from tensorlift.specs import Size, Tokens, product

LOWERINGS["permute"] = ops.permute
LOWERINGS |= dict.fromkeys(("transpose", "swapaxes", "t", "mT"), ops.transpose)


@lowers("view.default", "reshape", "_unsafe_view", "view_as", "reshape_as")
@lowers("flatten", "unflatten", "squeeze", "unsqueeze")
def _reshape(out: Result, x: Node, *sizes: object) -> Node:
    return ops.reshape(x, out.shape)


@lowers("expand", "expand_as", "broadcast_to")
def _expand(out: Result, x: Node, sizes: object, implicit: bool = False) -> Node:
    return ops.expand(x, out.shape)


@lowers("numpy_T")
def _reverse_axes(x: Node) -> Node:
    return ops.permute(x, reversed(range(x.rank)))


def positions(like: Node, size: Size) -> Node:
    return like.graph.node("constant", (), (size,), counting(size))


@lowers("slice", "narrow")  # Where they differ, in an end or a length, the result's shape tells.
def _slice(out: Result, x: Node, axis: int = 0, start: Size | None = None, end: object = None, step: int = 1) -> Node:
    start, size, count = fixed_size(start or 0), x.shape[axis], out.shape[axis]
    if start < 0:
        start = max(0, start + fixed_size(size))
    if isinstance(count, Tokens) and isinstance(size, int):
        # A table cut to the number of tokens is read by position.
        table = ops.transpose(x, 0, axis)
        rows = ops.reshape(table, (size, product(table.shape[1:])))
        read = ops.embedding(rows, positions(x, count) * step + start)
        return ops.transpose(ops.reshape(read, (count, *table.shape[1:])), 0, axis)
    return ops.narrow(x, axis, start, count, step)


@lowers("select")
def _select(out: Result, x: Node, axis: int, index: int) -> Node:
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
    size = fixed_size(x.shape[axis])
    if index.op == "constant" and not index.attr.varies:
        indices = index.attr.at(0).ravel()
        if ((indices < -size) | (indices >= size)).any():
            raise Unlowerable("an index is out of range")
        return ops.reshape(ops.take(x, axis, (indices % size).tolist()), out.shape)
    if axis % x.rank == 0:
        return ops.reshape(ops.embedding(x, index), out.shape)
    raise Unlowerable("its indices are computed")


@lowers("index")
def _index(out: Result, x: Node, indices: Sequence[Node | None]) -> Node:
    match [(axis, index) for axis, index in enumerate(indices) if index is not None]:
        case [(axis, index)] if index.dtype in ("int64", "int32"):
            return _index_select(out, x, axis, index)
    raise Unlowerable("it indexes by a mask, or along several axes")


@lowers("index_put")
def _put_where(x: Node, indices: Sequence[Node | None], value: Node, accumulate: bool = False) -> Node:
    match indices:
        case [Node(dtype="bool") as mask] if mask.shape == x.shape and not value.shape and not accumulate:
            is_number = value.op == "constant" and not value.attr.varies
            return ops.where(mask, value.attr.at(0).item() if is_number else value, x)
    raise Unlowerable("it is not one value written under a mask")


@lowers("embedding")
def _embedding(table: Node, ids: Node, *training_options: object) -> Node:
    return ops.embedding(table, ids)


@lowers("slice_scatter")
def _slice_scatter(
    out: Result, x: Node, part: Node, axis: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Node:
    if part.shape == x.shape:
        return part
    if start and start > 0 and step == 1 and part.shape[axis] == _less(x.shape[axis], start):
        return ops.concat([_first_rows(x, axis, start), part], axis)
    size = fixed_size(x.shape[axis])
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
