"""One projection of every expert: a cube, with the operands that can train in its place."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tensorlift.errors import BadTypeError, BadValueError
from tensorlift.pytorch.ops.checks import expect, given, number
from tensorlift.pytorch.ops.grouped import NO_EXPERT, Term, grouped_matmul, grouped_outer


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


class Parts(NamedTuple):
    """Something for each of a cube's tensors: the tensor, its gradient, or whether that is wanted."""

    weight: Any = None
    a: Any = None
    b: Any = None
    matrices: Any = None

    @property
    def need_input(self) -> bool:
        """Whether the wanted gradients read the rows that the cube was given."""
        return bool(self.weight or self.a or self.matrices)


class Cube(NamedTuple):
    """Experts count from the first that is owned, and all tensors have the rows' type."""

    tensors: Parts
    adapted: tuple[int, ...] = ()
    overridden: tuple[int, ...] = ()

    @staticmethod
    def checked(name: str, weight: Tensor, start: int, adapter: Any = None, override: Any = None) -> "Cube":
        count, outputs, inputs = weight.shape
        cube = Cube(Parts(weight))
        if adapter is not None:
            a, b, scale, experts = _unpacked(f"adapters[{name!r}]", adapter, LowRank)
            given(**{f"{name}'s a": a, f"{name}'s b": b})
            adapted = tuple(range(count)) if experts is None else _owned(f"adapters[{name!r}]", experts, start, count)
            expect(f"{name}'s a", a, (len(adapted), "R", inputs), weight)
            expect(f"{name}'s b", b, (len(adapted), outputs, a.shape[1]), weight)
            a = a * number("scale", scale)
            cube = Cube(Parts(weight, a.to(weight.dtype), b.to(weight.dtype)), adapted)
        if override is not None:
            experts, matrices = _unpacked(f"overrides[{name!r}]", override, Override)
            given(**{f"{name}'s matrices": matrices})
            overridden = _owned(f"overrides[{name!r}]", experts, start, count)
            expect(f"{name}'s matrices", matrices, (len(overridden), outputs, inputs), weight)
            cube = Cube(cube.tensors._replace(matrices=matrices.to(weight.dtype)), cube.adapted, overridden)
        return cube

    def forward(self, x: Tensor, bounds: Tensor) -> tuple[Tensor, Tensor | None]:
        """The result, and the rows between the two low-rank factors."""
        _, a, b, _ = self.tensors
        if a is None:
            return grouped_matmul(self._whole(x), bounds), None
        narrow = grouped_matmul([Term(x, a, self.adapted)], bounds)
        return grouped_matmul([*self._whole(x), Term(narrow, b, self.adapted)], bounds), narrow

    def backward(
        self, dy: Tensor, x: Any, narrow: Any, bounds: Tensor, wanted: Parts, wants_input: bool, dtype: torch.dtype
    ) -> tuple[list[Term], Parts]:
        """The terms of the input's gradient, and the gradients that are wanted."""
        _, a, b, _ = self.tensors
        terms, dnarrow = self._whole(dy), None
        if a is not None and (wants_input or wanted.a):
            dnarrow = grouped_matmul([Term(dy, b, self.adapted)], bounds, backward=True)
            terms.append(Term(dnarrow, a, self.adapted))
        return terms, Parts(
            grouped_outer(dy, x, self._in_use(), bounds, dtype) if wanted.weight else None,
            grouped_outer(dnarrow, x, self.adapted, bounds, dtype) if wanted.a and dnarrow is not None else None,
            # Transposed, since a tile is wider than it is tall.
            grouped_outer(narrow, dy, self.adapted, bounds, dtype).mT if wanted.b else None,
            grouped_outer(dy, x, self.overridden, bounds, dtype) if wanted.matrices else None,
        )

    def _whole(self, rows: Tensor) -> list[Term]:
        weight, _, _, matrices = self.tensors
        return [Term(rows, weight, self._in_use())] + [Term(rows, matrices, self.overridden)] * (matrices is not None)

    def _in_use(self) -> list[int]:
        overridden = set(self.overridden)
        return [NO_EXPERT if expert in overridden else expert for expert in range(self.tensors.weight.shape[0])]


def _unpacked(name: str, value: Any, kind: Any) -> Any:
    if not isinstance(value, tuple | list) or not 2 <= len(value) <= len(kind._fields):
        raise BadTypeError(f"`{name}` must be a tuple ({', '.join(kind._fields)})")
    return kind(*value)


def _owned(name: str, experts: Any, start: int, count: int) -> tuple[int, ...]:
    ids = experts.tolist() if isinstance(experts, Tensor) else experts
    if not isinstance(ids, Sequence) or not all(isinstance(x, Integral) for x in ids):
        raise BadTypeError(f"`{name}` must name its experts by a list of integers")
    if len(set(ids)) < len(ids) or not all(start <= x < start + count for x in ids):
        raise BadValueError(f"`{name}` must name distinct experts in [{start}, {start + count}), not {list(ids)}")
    return tuple(int(x) - start for x in ids)
