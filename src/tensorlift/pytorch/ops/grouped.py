"""Matmuls over rows that are sorted by expert. Expert e has rows bounds[e] to bounds[e + 1]."""

from collections.abc import Iterator, Sequence
from itertools import islice, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from tensorlift.backends.cpu.ops.grouped import Product, Storage, Sum, product_sums
from tensorlift.backends.cpu.ops.matmul import BLOCK_ROWS
from tensorlift.errors import BadValueError
from tensorlift.pytorch.ops.checks import INTEGERS, expect
from tensorlift.pytorch.ops.devices import gpu_kernels, uses_gpu
from tensorlift.pytorch.ops.launch import launch, threads_for, with_rows
from tensorlift.pytorch.ops.memory import recycle_memory
from tensorlift.pytorch.ops.registry import define

NO_EXPERT = -1
_ZERO = Product(0, 0, 0, 0, 0)


class ByExpert(NamedTuple):
    """Each row times its expert's matrix. It adds nothing to the rows of an expert that has none."""

    rows: Tensor
    matrices: Tensor  # [S, O, I]
    experts: Sequence[int]  # of each matrix


def grouped_matmul(terms: Sequence[ByExpert], bounds: Tensor, backward: bool = False) -> Tensor:
    """Σ rows [N, I]·matrixᵀ, or for a `backward` pass Σ rows [N, O]·matrix."""
    experts = [expert for term in terms for expert in term.experts]
    return _grouped_matmul([x.rows for x in terms], [x.matrices for x in terms], experts, bounds, backward)


@define
def sort_by_expert(expert_ids: Tensor, start: int, count: int) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """The stable order of the rows, its inverse, and the bounds."""
    expect("expert_ids", expert_ids, "N", dtypes=INTEGERS)
    rows = expert_ids.shape[0]
    order, inverse, bounds = (expert_ids.new_empty(size, dtype=torch.int64) for size in (rows, rows, count + 1))
    yield order, inverse, bounds
    ids, places = expert_ids.long().sort(stable=True)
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


def _launch(factors: Tensor, y: Tensor, sums: list[Sum[int]], products: list[Product[int]], **layouts: bool) -> None:
    if sums:
        storage = Storage(str(factors.dtype).removeprefix("torch."), str(y.dtype).removeprefix("torch."), **layouts)
        threads = threads_for(y.numel() * max(term.depth for term in products) // 16)
        tables = dict(sums=torch.tensor(sums, device="cpu"), products=torch.tensor(products, device="cpu"))
        sizes = dict(most_rows=max(job.rows for job in sums), most_cols=y.shape[-1])
        launch(product_sums, threads, storage=storage, **tables, **sizes)


@define
def _grouped_matmul(
    rows: list[Tensor], stacks: list[Tensor], experts: list[int], bounds: Tensor, backward: bool
) -> Iterator[Tensor]:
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
    yield (y := rows[0].new_empty(rows[0].shape[0], cols))
    rows, stacks, listed = list(map(with_rows, rows)), list(map(with_rows, stacks)), iter(experts)
    places = [{expert: place for place, expert in enumerate(islice(listed, len(stack)))} for stack in stacks]
    spans = _spans(bounds, len(y), experts)
    if uses_gpu(y):
        stacks = [x if backward else x.mT for x in stacks]
        return gpu_kernels().grouped_matmul(y=y, rows=rows, stacks=stacks, places=places, bounds=bounds)
    sums: list[Sum[int]] = []
    products: list[Product[int]] = []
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
    _launch(rows[0], y, sums, products, left_along_depth=True, right_along_depth=not backward)


@define
def grouped_outer(dy: Tensor, x: Tensor, experts: list[int], bounds: Tensor, dtype: torch.dtype) -> Iterator[Tensor]:
    """[S, O, I]: dy [N, O]ᵀ·x [N, I] over the rows of each of the experts."""
    expect("dy", dy, "NO")
    expect("x", x, (dy.shape[0], "I"), dy, [dy.dtype])
    expect("bounds", bounds, ["E + 1"], dy, INTEGERS)
    expect("dtype", y := dy.new_empty(len(experts), dy.shape[1], x.shape[1], dtype=dtype))
    yield y
    dy, x, spans = with_rows(dy), with_rows(x), _spans(bounds, len(x), experts)
    spans = [(0, 0) if expert == NO_EXPERT else spans[expert] for expert in experts]
    if uses_gpu(y):
        return gpu_kernels().grouped_outer(y=y, dy=dy, x=x, spans=spans)
    recycle_memory(y)
    products = [
        Product(_address(dy, start), dy.stride(0), _address(x, start), x.stride(0), end - start) for start, end in spans
    ]
    sums = [Sum(_address(y, n), y.stride(1), y.shape[1], y.shape[2], n, n + 1) for n in range(len(y))]
    _launch(x, y, sums, products, left_along_depth=False, right_along_depth=False)
