"""Stand-ins for how many rows experts have, and for the experts that have any."""

import operator
from collections import Counter
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import accumulate
from typing import Any, Self

import torch
from torch import Tensor

from tensorlift.frontend.holding.routing.claims import refuse
from tensorlift.frontend.holding.routing.standins import StandIn, method, replaced
from tensorlift.frontend.locations import Op

# These say "there are no rows" by being true. A wrong guess only leaves a claim unproven.
NEGATIONS = frozenset({"eq", "le", "lt", "less", "logical_not", "invert", "bitwise_not", "all"})
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_COPIES = ("cpu", "detach", "long", "int", "contiguous")


class Source:
    """A tensor of counts, or a mask whose true elements are counted."""

    __slots__ = ("tensor",)

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def read(self, place: int | None) -> Tensor:
        if place is not None:
            return self.tensor[place]
        return self.tensor.sum() if self.tensor.dtype == torch.bool else self.tensor.reshape(())


Term = tuple[Source, int | None]


class Test(StandIn):
    """Only its truth can be asked for."""

    __slots__ = "is_negated", "tensor"

    def __init__(self, tensor: Tensor, is_negated: bool) -> None:
        self.tensor, self.is_negated = tensor, is_negated

    def real_type(self) -> type:
        refuse("the type of this test is not known while it is traced.", "Use it only in an `if`.")

    def answer(self, func: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
        return self if func.__name__ == "item" else _on_tensors(func, args, kwargs)


class Count(StandIn):
    """A constant plus whole multiples of counts."""

    __slots__ = "constant", "is_tensor", "terms"

    def __init__(self, terms: dict[Term, int], constant: int = 0, is_tensor: bool = False) -> None:
        self.terms = {term: factor for term, factor in terms.items() if factor}
        self.constant, self.is_tensor = constant, is_tensor

    def real_type(self) -> type:
        return Tensor if self.is_tensor else int

    @staticmethod
    def of(value: object) -> "Count | None":
        return value if isinstance(value, Count) else Count({}, int(value)) if isinstance(value, int) else None

    @property
    def tensor(self) -> Tensor:
        parts = [source.read(place) * factor for (source, place), factor in self.terms.items()]
        return reduce(operator.add, parts) + self.constant if parts else torch.full((), self.constant)

    def plus(self, other: "Count", sign: int = 1) -> "Count":
        terms = Counter(self.terms)
        terms.update({term: sign * factor for term, factor in other.terms.items()})
        return Count(terms, self.constant + sign * other.constant, self.is_tensor or other.is_tensor)

    def answer(self, func: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
        name = func.__name__.strip("_")
        match name, [Count.of(x) for x in args]:
            case "iadd" | "isub", _ if self.is_tensor:
                refuse("this changes a tensor of counts in place.", "Write it as `start = start + count`.")
            case "add" | "radd" | "iadd", [Count() as x, Count() as y]:
                return x.plus(y)
            case "sub" | "isub", [Count() as x, Count() as y]:
                return x.plus(y, -1)
            case "rsub", [Count() as x, Count() as y]:
                return y.plus(x, -1)
            case _, [Count() as x, Count() as y] if name in _COMPARISONS:
                return x.plus(y, -1).compared_with_zero(name)
            case "item" | "tolist", [_]:
                return Count(self.terms, self.constant)
            case _, [_] if name in _COPIES:
                return self
        return _on_tensors(func, args, kwargs)

    def compared_with_zero(self, name: str) -> Test | bool:
        if not self.terms:
            return getattr(operator, name)(self.constant, 0)
        if all(factor < 0 for factor in self.terms.values()):
            return Count({}).plus(self, -1).compared_with_zero(name.translate(str.maketrans("lg", "gl")))
        return Test(getattr(operator, name)(Count(self.terms).tensor, -self.constant), name in NEGATIONS)


class Counts(StandIn):
    """A vector of them. If it `is_open`, the real one ends after the last expert that has rows."""

    __slots__ = "counts", "is_open", "items", "real"

    def __init__(self, items: Sequence[Count], counts: Source, real: Callable[[], Tensor], is_open: bool) -> None:
        self.items, self.counts, self.real, self.is_open = list(items), counts, real, is_open

    @staticmethod
    def of(tensor: Tensor, real: Callable[[], Tensor] | None = None) -> "Counts":
        """`real` makes the vector that the code asked for, if that may be shorter than the tensor."""
        source = Source(tensor.clone())
        items = [Count({(source, place): 1}, is_tensor=True) for place in range(len(tensor))]
        return Counts(items, source, real or (lambda: source.tensor), is_open=real is not None)

    @property
    def tensor(self) -> Tensor:
        return self.real()

    def real_type(self) -> type:
        if not all(x.is_tensor for x in self.items):
            refuse("the type of these counts is not known while they are traced.", "Remove the test of their type.")
        return Tensor

    @property
    def shape(self) -> tuple[int]:
        return (len(self),)

    def __len__(self) -> int:
        if self.is_open:
            refuse(
                "the number of these counts depends on the tokens.", "Give bincount the number of experts as minlength."
            )
        return len(self.items)

    def answer(self, func: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
        name = func.__name__.strip("_")

        def like(items: Sequence[Count]) -> Counts:
            return Counts(items, self.counts, lambda: _on_tensors(func, args, kwargs), self.is_open)

        match name, args:
            case _, [Counts()] if name in _COPIES:
                return self
            case "tolist" | "numpy", _:
                numbers = [Count(x.terms, x.constant) for x in self.items]
                is_list = name == "tolist" and not self.is_open
                return numbers if is_list else Counts(numbers, self.counts, self.real, self.is_open)
            case "cumsum", _:
                return like(list(accumulate(self.items, Count.plus)))
            case "getitem", [Counts(), int() as place]:
                return self.items[place if place >= 0 else place + len(self)]
            case "getitem", [Counts(), slice() as part] if len(self):
                return like(self.items[part])
            case "unbind", _ if len(self):
                return tuple(self.items)
            case "iter", _:
                return iter(self.items)
            case "sub", [Counts() as x, Counts() as y] if x.counts is y.counts and len(x.items) == len(y.items):
                return like([first.plus(second, -1) for first, second in zip(x.items, y.items, strict=True)])
            case "pad", [Counts(), (1, 0)] if len(self) and kwargs.get("mode", "constant") == "constant":
                if not kwargs.get("value"):
                    return like([Count({}, is_tensor=True), *self.items])
        return _on_tensors(func, args, kwargs)


def _on_tensors(func: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Counts may also feed a statistic, which is then traced like any other value."""
    if func.__name__.startswith("__i") and func.__name__ not in ("__invert__", "__iter__"):
        func = method(f"__{func.__name__[3:]}")
    args, kwargs = replaced((args, kwargs), lambda x: x.tensor if isinstance(x, Test | Count | Counts) else x)
    return func(*args, **kwargs)


class Hit(int):
    """The number of an expert, where the code expects a tensor of so many axes with that one element."""

    rank: int

    def __new__(cls, expert: int, rank: int) -> Self:
        hit = super().__new__(cls, expert)
        hit.rank = rank
        return hit

    def __getitem__(self, place: int) -> "Hit":
        return [Hit(self, 0)][: self.rank][place]

    def squeeze(self, dim: int = 0) -> "Hit":
        return Hit(self, 0)

    def item(self) -> int:
        return int(self)
