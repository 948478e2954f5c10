"""One projection of every expert: a cube, with the operands that can train in its place."""

from collections.abc import Collection, Sequence
from numbers import Integral
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from tensorlift.errors import BadTypeError, BadValueError
from tensorlift.pytorch.ops.checks import expect, given, number
from tensorlift.pytorch.ops.grouped import NO_EXPERT, ByExpert, grouped_matmul, grouped_outer
from tensorlift.pytorch.ops.registry import Tensors


class LowRank(NamedTuple):
    """Adds scale·b [S, O, R]·a [S, R, I] to the matrices of S experts: all that are owned, or those with these ids."""

    a: Tensor
    b: Tensor
    scale: float = 1.0
    experts: Sequence[int] | None = None


class Override(NamedTuple):
    """The matrices [S, O, I] stand in for those of the experts with these ids."""

    experts: Sequence[int]
    matrices: Tensor


Extra = TypeVar("Extra", LowRank, Override)


class Cube(NamedTuple):
    """The names of its tensors among a call's, which all have the rows' type. Experts count from the first owned."""

    input: str
    weight: str
    a: str
    b: str
    matrices: str
    narrow: str  # the rows between a and b
    adapted: tuple[int, ...] = ()
    overridden: tuple[int, ...] = ()

    def needs_input(self, wanted: Collection[str]) -> bool:
        return any(name in wanted for name in (self.weight, self.a, self.matrices))

    def trains(self, wanted: Collection[str]) -> bool:
        return self.needs_input(wanted) or self.b in wanted

    def forward(self, x: Tensor, kept: Tensors, wanted: Collection[str]) -> Tensor:
        """Adds the narrow rows to what is `kept`, if a gradient needs them."""
        terms = self._whole(x, kept)
        if self.a in kept:
            narrow = grouped_matmul([ByExpert(x, kept[self.a], self.adapted)], kept["bounds"])
            terms.append(ByExpert(narrow, kept[self.b], self.adapted))
            if self.b in wanted:
                kept[self.narrow] = narrow
        return grouped_matmul(terms, kept["bounds"])

    def backward(
        self, dy: Tensor, kept: Tensors, wanted: Collection[str], wants_input: bool, dtype: torch.dtype
    ) -> tuple[list[ByExpert], Tensors]:
        """The terms of the input's gradient, and the cube's own gradients that are wanted."""
        terms, bounds, found = self._whole(dy, kept), kept["bounds"], {}
        if self.a in kept and (wants_input or self.a in wanted):
            dnarrow = grouped_matmul([ByExpert(dy, kept[self.b], self.adapted)], bounds, backward=True)
            terms.append(ByExpert(dnarrow, kept[self.a], self.adapted))
        if self.weight in wanted:
            found[self.weight] = grouped_outer(dy, kept[self.input], self._in_use(kept), bounds, dtype)
        if self.a in wanted:
            found[self.a] = grouped_outer(dnarrow, kept[self.input], list(self.adapted), bounds, dtype)
        if self.b in wanted:  # Transposed, since a tile is wider than it is tall.
            found[self.b] = grouped_outer(kept[self.narrow], dy, list(self.adapted), bounds, dtype).mT
        if self.matrices in wanted:
            found[self.matrices] = grouped_outer(dy, kept[self.input], list(self.overridden), bounds, dtype)
        return terms, found

    def _whole(self, rows: Tensor, kept: Tensors) -> list[ByExpert]:
        terms = [ByExpert(rows, kept[self.weight], self._in_use(kept))]
        return [*terms, ByExpert(rows, kept[self.matrices], self.overridden)] if self.matrices in kept else terms

    def _in_use(self, kept: Tensors) -> list[int]:
        overridden = set(self.overridden)
        return [NO_EXPERT if expert in overridden else expert for expert in range(kept[self.weight].shape[0])]


def checked_cube(name: str, tensors: Tensors, start: int, adapter: object, override: object) -> Cube:
    """For the weight of this name. The adapter's and the override's tensors join it in `tensors`."""
    weight = tensors[name]
    count, outputs, inputs = weight.shape
    cube = Cube("A" if name == "down" else "x", name, f"{name}'s a", f"{name}'s b", f"{name}'s matrices", f"{name}'s R")
    if adapter is not None:
        a, b, scale, experts = _unpacked(f"adapters[{name!r}]", adapter, LowRank)
        given((), **{cube.a: a, cube.b: b})
        adapted = tuple(range(count)) if experts is None else _owned(f"adapters[{name!r}]", experts, start, count)
        expect(cube.a, a, (len(adapted), "R", inputs), weight)
        expect(cube.b, b, (len(adapted), outputs, a.shape[1]), weight)
        tensors[cube.a] = (a * number("scale", scale)).to(weight.dtype)
        tensors[cube.b] = b.to(weight.dtype)
        cube = cube._replace(adapted=adapted)
    if override is not None:
        experts, matrices = _unpacked(f"overrides[{name!r}]", override, Override)
        given((), **{cube.matrices: matrices})
        cube = cube._replace(overridden=_owned(f"overrides[{name!r}]", experts, start, count))
        expect(cube.matrices, matrices, (len(cube.overridden), outputs, inputs), weight)
        tensors[cube.matrices] = matrices.to(weight.dtype)
    return cube


def _unpacked(name: str, value: object, kind: type[Extra]) -> Extra:
    if not isinstance(value, tuple | list) or not 2 <= len(value) <= len(kind._fields):
        raise BadTypeError(f"`{name}` must be a tuple ({', '.join(kind._fields)})")
    return kind(*value)


def _owned(name: str, experts: object, start: int, count: int) -> tuple[int, ...]:
    ids = experts.tolist() if isinstance(experts, Tensor) else experts
    if not isinstance(ids, Sequence) or not all(isinstance(x, Integral) for x in ids):
        raise BadTypeError(f"`{name}` must name its experts by a list of integers")
    if len(set(ids)) < len(ids) or not all(start <= x < start + count for x in ids):
        raise BadValueError(f"`{name}` must name distinct experts in [{start}, {start + count}), not {list(ids)}")
    return tuple(int(x) - start for x in ids)
