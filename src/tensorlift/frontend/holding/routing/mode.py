"""Answers with stand-ins the calls that would make a shape or a branch depend on a router's choice."""

import builtins
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from itertools import count
from typing import Any, NamedTuple, Self, TypeGuard
from unittest import mock

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from tensorlift.frontend.holding.routing import indexing
from tensorlift.frontend.holding.routing.claims import claim, refuse
from tensorlift.frontend.holding.routing.counts import NEGATIONS, Count, Counts, Hit, Source, Test
from tensorlift.frontend.holding.routing.rows import Position, Rows, Selection, joined
from tensorlift.frontend.holding.routing.rowwise import on_rows
from tensorlift.frontend.holding.routing.skips import Skips, user_frame
from tensorlift.frontend.holding.routing.standins import (
    PLAIN_LOOP,
    StandIn,
    is_writing,
    leaves,
    method,
    replaced,
    same_sizes,
)
from tensorlift.frontend.locations import Args, Kwargs, Op

_CHOOSING = ("topk", "argmax", "argmin", "max", "min")
_INTEGERS = (torch.int64, torch.int32)
_DESCRIBING = ("__get__", "size", "dim")
# A traced tensor's `tolist` is `unbind` and `item`.
_ON_COUNTS = ("numpy", "cumsum", "unbind", "__getitem__")
_ON_INTEGERS = ("item", "unique", "bincount", "sort", "argsort", *_ON_COUNTS)


class _Choice(NamedTuple):
    """The latest one that a tensor depends on. What follows from `candidates` is always claimed, never trusted."""

    number: int
    candidates: int


class _Sorted(NamedTuple):
    values: Rows
    indices: Rows


def _tolist(x: Any) -> object:
    """From torch 2.16 on, a traced tensor's own is native code, whose reads no mode sees."""
    return [_tolist(row) for row in x] if x.dim() else x.item()


class Routing(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._numbers = count()
        self._choices: Any = WeakIdKeyDictionary()
        self._latest: _Choice | None = None
        self._negated: Any = WeakIdKeyDictionary()
        # Bounds are compared by which counts they are made of, so a vector keeps its stand-in until it is written.
        self._counts: Any = WeakIdKeyDictionary()
        # Tensors that are filled with sorted rows piece by piece.
        self._filled: Any = WeakIdKeyDictionary()
        self._skips, self._undo = Skips(), ExitStack()

    def __enter__(self) -> Self:
        self._undo.enter_context(mock.patch.object(FakeTensor, "tolist", _tolist))
        return super().__enter__()

    def __exit__(self, *exception: object) -> None:
        super().__exit__(*exception)
        self._skips.stop()
        self._undo.close()
        if not any(exception):
            self._skips.check_closed()

    def __torch_function__(self, func: Op, types: object, args: Args = (), kwargs: Kwargs = None) -> object:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if self._latest is None and name not in _CHOOSING:
            return func(*args, **kwargs)
        if name in ("__bool__", "__iter__") and (answer := self._control(name, args[0])) is not None:
            return answer
        match name, args:
            case "__setitem__", [Tensor() as x, slice() as part, Rows() as rows]:
                self._fill(x, part, rows)
                return None
        if self._filled and name not in _DESCRIBING:
            args, kwargs = replaced((args, kwargs), self._as_sorted_rows)
        given = list(leaves((args, kwargs)))
        target = kwargs.get("out", args[0] if args and is_writing(func, kwargs) else None)
        with self._skips.around_call(_tensors(given), target) as results:
            result = self._answer(name, func, args, kwargs, given)
            results += _tensors(list(leaves(result)))
        self._follow(name, given, [*results, *_tensors([target])])
        if any(isinstance(x, StandIn) for x in leaves(result)):
            self._replace_len()
        return result

    def _is_routed(self, x: object) -> bool:
        return isinstance(x, Tensor) and x in self._choices

    def _is_mask(self, x: object) -> bool:
        return isinstance(x, Tensor) and x in self._choices and x.dtype == torch.bool and x.dim() > 0

    def _follow(self, name: str, given: list[object], results: list[Tensor]) -> None:
        """Keeps track of which tensors depend on a choice."""
        if not results:
            return
        choices = [self._choices[x] for x in given if self._is_routed(x)]
        choices += [self._latest for x in given if isinstance(x, StandIn)]
        scores, ids = given[0] if given else None, results[-1]
        if name in _CHOOSING and ids.dtype == torch.int64 and _holds_scores(scores):
            self._latest = _Choice(next(self._numbers), scores.shape[-1])
            choices = [self._latest]
        for x in results if choices else ():
            self._choices[x] = max(choices)
            self._negated[x] = name.strip("_") in NEGATIONS

    def _control(self, name: str, x: object) -> object:
        """Answers an `if` or a `for`. None if no choice decides it."""
        match name, x:
            case "__bool__", Test():
                return self._skips.branch(x.tensor, x.is_negated)
            case "__bool__", Count():
                test = x.compared_with_zero("ne")
                return test if isinstance(test, bool) else self._control(name, test)
            case "__bool__", Tensor() if self._is_routed(x) and same_sizes([x.numel()], [1]):
                return self._skips.branch(x, self._negated[x])
            case "__iter__", Counts(is_open=True):
                tests = (partial(x.counts.read, place) for place in range(len(x.items)))
                return self._skips.each(zip(x.items, tests, strict=True), is_direct=False)
            case "__iter__", Rows(positions=(Position(0, 1),), features=() | (1,)):
                mask = x.selection.mask
                if mask is not None and mask.dim() == 1 and isinstance(mask.shape[0], int) and not x.selection.whole:
                    return self._skips.each(self._hits(mask, len(x.features)), is_direct=True)
        return None

    def _hits(self, mask: Tensor, rank: int) -> Iterator[tuple[Hit, Any]]:
        assert self._latest is not None
        # Code may count one class more than it has experts, and would fail if that one had rows.
        if (experts := self._latest.candidates) < len(mask):
            reason = f"this loop may run for more than the {experts} experts that the router chooses from."
            claim("never", mask[experts:], reason=reason, advice=PLAIN_LOOP)
        return ((Hit(e, rank), partial(mask.select, 0, e)) for e in range(min(experts, len(mask))))

    def _answer(self, name: str, func: Op, args: tuple[Any, ...], kwargs: dict[str, Any], given: list[Any]) -> object:
        x = args[0] if args else None
        if name in ("__getitem__", "__setitem__") and isinstance(x, Tensor):
            index: Any = indexing.with_hits(args[1])
            args = x, index, *args[2:]
            if any(isinstance(entry, Rows) or self._is_mask(entry) for entry in leaves(index)):
                if name == "__getitem__":
                    return indexing.read(x, index, self._is_mask)
                if isinstance(args[2], Rows) or not (self._is_mask(index) and same_sizes(index.shape, x.shape)):
                    indexing.write(x, index, args[2], self._is_mask)
                    return None
        if any(isinstance(value, Rows) for value in given):
            if name == "bincount" and isinstance(x, Rows) and x.selection.keys is not None and not x.positions:
                return self._bincount(x.dense_for(x.selection), *args[1:], **kwargs)
            result = indexing.by_function(name, args, kwargs) if isinstance(x, Tensor) else None
            return on_rows(func, args, kwargs) if result is None else result
        if stand_ins := [value for value in given if isinstance(value, StandIn)]:
            return stand_ins[0].answer(func, args, kwargs)
        result = self._stand_in(name, x, args[1:], kwargs) if isinstance(x, Tensor) and self._is_routed(x) else None
        return func(*args, **kwargs) if result is None else result

    def _stand_in(self, name: str, x: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
        """For a call on a tensor that a choice decides. None if PyTorch can trace it."""
        match name:
            case "where" | "nonzero" | "argwhere" if not args and kwargs.keys() <= {"as_tuple"} and x.dim():
                selection = Selection(x.clone() if x.dtype == torch.bool else x != 0)
                columns = tuple(Rows.indices(selection, axis) for axis in range(x.dim()))
                if name == "where" or kwargs.get("as_tuple"):
                    return columns
                dense = torch.stack(torch.broadcast_tensors(*(column.dense for column in columns)), -1)
                return Rows(selection, dense, tuple(map(Position, range(x.dim()))))
            case "item" if x.dtype == torch.bool and same_sizes([x.numel()], [1]):
                return Test(x.clone(), self._negated[x])
            case _ if name not in _ON_INTEGERS or x.dtype not in _INTEGERS:
                pass
            case "item" if same_sizes([x.numel()], [1]):
                return Count({(Source(x.clone()), None): 1})
            case "unique" if not args and not any(kwargs.get(y) for y in ("return_inverse", "return_counts")):
                if kwargs.get("dim") is None:
                    return Rows.indices(Selection(self._counted(x.flatten(), self._choices[x].candidates) > 0), 0)
            case _ if x.dim() != 1:
                pass
            case "bincount":
                return self._bincount(x, *args, **kwargs)
            case "sort" | "argsort" if not any(args[1:]) and not kwargs.get("descending"):
                selection = Selection(None, keys=x.clone())
                order = Rows.indices(selection, 0)
                return order if name == "argsort" else _Sorted(Rows(selection, x.clone()), order)
            case "__getitem__" if not isinstance(args[0], int):
                pass
            case _ if name in _ON_COUNTS and isinstance(x.shape[0], int):
                version, counts = self._counts.get(x, (None, None))
                if version != x._version:
                    self._counts[x] = x._version, (counts := Counts.of(x))
                return counts.answer(method(name), (counts, *args), kwargs)
        return None

    def _bincount(self, ids: Tensor, weights: object = None, minlength: int = 0) -> Counts | None:
        assert self._latest is not None
        if weights is not None:
            return None
        experts = self._choices.get(ids, self._latest).candidates
        real = partial(torch.bincount, ids.clone(), minlength=minlength) if minlength < experts else None
        return Counts.of(self._counted(ids, max(experts, minlength)), real)

    def _counted(self, ids: Tensor, experts: int) -> Tensor:
        counts = (ids[:, None] == torch.arange(experts)).sum(0)
        reason = "these are not provably the indices of a top k or an argmax."
        claim("tally", counts, ids, reason=reason, advice=PLAIN_LOOP)
        return counts

    def _fill(self, x: Tensor, part: slice, rows: Rows) -> None:
        """x[start:end] = rows. From then on, x stands for sorted rows."""
        whole = rows.selection.whole
        if whole is None or part.step is not None or whole.piece(part.start, part.stop) is not rows.selection:
            refuse("these are not provably the bounds of the rows that are written there.", PLAIN_LOOP)
        if not same_sizes(x.shape, (*whole.shape, *rows.features)):
            refuse("this tensor has no room for just the sorted rows.", PLAIN_LOOP)
        self._skips.claim_empty(rows.selection)
        self._filled.setdefault(x, []).append(Rows(rows.selection, rows.dense_for(rows.selection).to(x.dtype)))
        # Nothing may read the tensor itself any more, and whatever reads these values is refused.
        x.copy_(torch.empty_like(x))

    def _as_sorted_rows(self, x: object) -> object:
        if isinstance(x, Tensor) and isinstance(pieces := self._filled.get(x), list):
            self._filled[x] = joined(pieces)
        return self._filled.get(x, x) if isinstance(x, Tensor) else x

    def _replace_len(self) -> None:
        """Python's own `len` must give a number, so the module that got a stand-in gets another."""
        namespace = user_frame().f_globals
        own = namespace.get("len", builtins.len)
        if not isinstance(own, _Length):
            self._undo.callback(
                *((namespace.__setitem__, "len", own) if "len" in namespace else (namespace.pop, "len"))
            )
            namespace["len"] = _Length(own)


class _Length:
    __slots__ = ("_own",)

    def __init__(self, own: Op) -> None:
        self._own = own

    def __call__(self, sized: object) -> object:
        return sized.shape[0] if isinstance(sized, Rows) else self._own(sized)


def _holds_scores(x: object) -> TypeGuard[Tensor]:
    return isinstance(x, Tensor) and x.is_floating_point() and x.dim() > 1 and isinstance(x.shape[-1], int)


def _tensors(values: list[Any]) -> list[Tensor]:
    return [x.dense if isinstance(x, Rows) else x for x in values if isinstance(x, Tensor | Rows)]
