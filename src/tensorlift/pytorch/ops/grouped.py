"""Matmuls over rows that are sorted by expert. Expert e has rows bounds[e] to bounds[e + 1]."""

from collections.abc import Sequence
from itertools import islice, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tensorlift.backends.cpu.ops.grouped import Product, Sum, Types, product_sums
from tensorlift.backends.cpu.ops.matmul import BLOCK_ROWS, Layouts
from tensorlift.errors import BadValueError
from tensorlift.pytorch.ops.checks import INTEGERS, expect
from tensorlift.pytorch.ops.devices import gpu_kernels, uses_gpu
from tensorlift.pytorch.ops.launch import launch, threads_for, with_rows
from tensorlift.pytorch.ops.memory import recycle_memory
from tensorlift.pytorch.ops.registry import define

NO_EXPERT = -1
_ZERO = Product(0, 0, 0, 0, 0)


class Term(NamedTuple):
    """Each row times its expert's matrix. It adds nothing to the rows of an expert that has none."""

    rows: Tensor
    matrices: Tensor  # [S, O, I]
    experts: Sequence[int]  # of each matrix


class Sorting(NamedTuple):
    """The stable order of the rows and its inverse, or None for rows that are in that order."""

    order: Any
    inverse: Any
    bounds: Tensor


def sort_by_expert(expert_ids: Tensor, start: int, count: int) -> Sorting:
    return Sorting(*_SORT(expert_ids, start, count))


def grouped_matmul(terms: Sequence[Term], bounds: Tensor, backward: bool = False) -> Tensor:
    """Σ rows [N, I]·matrixᵀ, or for a `backward` pass Σ rows [N, O]·matrix."""
    experts = [expert for term in terms for expert in term.experts]
    return _MATMUL([term.rows for term in terms], [term.matrices for term in terms], experts, bounds, backward)


def grouped_outer(dy: Tensor, x: Tensor, experts: Sequence[int], bounds: Tensor, dtype: torch.dtype) -> Tensor:
    """[S, O, I]: dy [N, O]ᵀ·x [N, I] over the rows of each of the experts."""
    return _OUTER(dy, x, list(experts), bounds, dtype)


def _new_order(expert_ids: Tensor, start: int, count: int) -> tuple[Tensor, ...]:
    expect("expert_ids", expert_ids, "N", dtypes=INTEGERS)
    rows = expert_ids.shape[0]
    return tuple(expert_ids.new_empty(size, dtype=torch.int64) for size in (rows, rows, count + 1))


def _fill_order(results: tuple[Tensor, ...], expert_ids: Tensor, start: int, count: int) -> None:
    (order, inverse, bounds), (ids, places) = results, expert_ids.long().sort(stable=True)
    for extreme in ids[[0, -1]].tolist() if len(ids) else ():
        if not start <= extreme < start + count:
            raise BadValueError(f"`expert_ids` holds {extreme}, outside the owned experts [{start}, {start + count})")
    inverse[order.copy_(places)] = torch.arange(len(ids), device=ids.device)
    torch.searchsorted(ids, torch.arange(start, start + count + 1, device=ids.device), out=bounds)


def _spans(bounds: Tensor, rows: int, experts: Sequence[int]) -> list[tuple[int, int]]:
    ends = bounds.tolist()
    if ends[:1] != [0] or ends[-1] != rows or ends != sorted(ends):
        raise BadValueError(f"`bounds` must rise from 0 to the {rows} rows")
    if not all(NO_EXPERT <= expert < len(ends) - 1 for expert in experts):
        raise BadValueError(f"`experts` must be among the {len(ends) - 1} that `bounds` has")
    return list(pairwise(ends))


def _address(x: Tensor, first: int) -> int:
    return x.data_ptr() + first * x.stride(0) * x.itemsize


def _launch(layouts: Layouts, factors: Tensor, y: Tensor, sums: list[Sum], products: list[Product]) -> None:
    if sums:
        types = Types(*(str(x.dtype).removeprefix("torch.") for x in (factors, y)))
        threads = threads_for(y.numel() * max(term.depth for term in products) // 16)
        tables = torch.tensor(sums, device="cpu"), torch.tensor(products, device="cpu")
        launch(product_sums, threads, layouts, types, *tables, max(job.rows for job in sums), y.shape[-1])


def _new_product(
    rows: list[Tensor], stacks: list[Tensor], experts: list[int], bounds: Tensor, backward: bool
) -> Tensor:
    if not rows or len(rows) != len(stacks):
        raise BadValueError("`rows` and `stacks` must be equally many, and at least one")
    for x, stack in zip(rows, stacks, strict=True):
        expect("rows", x, (rows[0].shape[0], "D"), rows[0], [rows[0].dtype])
        expect("stacks", stack, "SOI", x, [x.dtype])
        cols = stacks[0].shape[1 + backward]
        expect("stacks", stack, ("S", x.shape[1], cols) if backward else ("S", cols, x.shape[1]))
    expect("rows", rows[0])
    expect("bounds", bounds, ["E + 1"], rows[0], INTEGERS)
    if len(experts) != sum(stack.shape[0] for stack in stacks):
        raise BadValueError("`experts` must have an entry for each matrix")
    return rows[0].new_empty(rows[0].shape[0], cols)


def _fill_product(
    y: Tensor, rows: list[Tensor], stacks: list[Tensor], experts: list[int], bounds: Tensor, backward: bool
) -> None:
    rows, stacks, listed = list(map(with_rows, rows)), list(map(with_rows, stacks)), iter(experts)
    places = [{expert: place for place, expert in enumerate(islice(listed, len(stack)))} for stack in stacks]
    spans = _spans(bounds, len(y), experts)
    if uses_gpu(y):
        return gpu_kernels().grouped_matmul(y, rows, [x if backward else x.mT for x in stacks], places, bounds)
    sums: list[Sum] = []
    products: list[Product] = []
    for expert, (start, end) in enumerate(spans):
        # A sum for each block of rows, so that one busy expert does not leave the others' items empty.
        for top in range(start, end, BLOCK_ROWS):
            first = len(products)
            products += [
                Product(_address(x, top), x.stride(0), _address(stack, place[expert]), stack.stride(1), x.shape[1])
                for x, stack, place in zip(rows, stacks, places, strict=True)
                if expert in place
            ] or [_ZERO]
            sums.append(
                Sum(_address(y, top), y.stride(0), min(end - top, BLOCK_ROWS), y.shape[1], first, len(products))
            )
    _launch(Layouts(True, not backward), rows[0], y, sums, products)


def _new_outer(dy: Tensor, x: Tensor, experts: list[int], bounds: Tensor, dtype: torch.dtype) -> Tensor:
    expect("dy", dy, "NO")
    expect("x", x, (dy.shape[0], "I"), dy, [dy.dtype])
    expect("bounds", bounds, ["E + 1"], dy, INTEGERS)
    expect("dtype", y := dy.new_empty(len(experts), dy.shape[1], x.shape[1], dtype=dtype))
    return y


def _fill_outer(y: Tensor, dy: Tensor, x: Tensor, experts: list[int], bounds: Tensor, dtype: torch.dtype) -> None:
    dy, x, spans = with_rows(dy), with_rows(x), _spans(bounds, len(x), experts)
    spans = [(0, 0) if expert == NO_EXPERT else spans[expert] for expert in experts]
    if uses_gpu(y):
        return gpu_kernels().grouped_outer(y, dy, x, spans)
    recycle_memory(y)
    products = [
        Product(_address(dy, start), dy.stride(0), _address(x, start), x.stride(0), end - start) for start, end in spans
    ]
    sums = [Sum(_address(y, n), y.stride(1), y.shape[1], y.shape[2], n, n + 1) for n in range(len(y))]
    _launch(Layouts(False, False), x, y, sums, products)


_SORT = define(
    "sort_by_expert(Tensor expert_ids, int start, int count) -> (Tensor, Tensor, Tensor)", _new_order, _fill_order
)
_MATMUL = define(
    "grouped_matmul(Tensor[] rows, Tensor[] stacks, int[] experts, Tensor bounds, bool backward) -> Tensor",
    _new_product,
    _fill_product,
)
_OUTER = define(
    "grouped_outer(Tensor dy, Tensor x, int[] experts, Tensor bounds, ScalarType dtype) -> Tensor",
    _new_outer,
    _fill_outer,
)
