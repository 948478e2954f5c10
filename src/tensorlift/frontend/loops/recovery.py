"""Finds the loops over tokens in code that is being traced, by standing in for Python's own ways to write them."""

import builtins
import dis
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import SymInt, Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from tensorlift.frontend.locations import Args, Kwargs, Op, source_line
from tensorlift.frontend.loops.index import Index, refuse, user_frame
from tensorlift.frontend.loops.loop import TURNS, Loop
from tensorlift.frontend.loops.python_state import JOINS
from tensorlift.specs import Refusal, RefusedError

# A loop's own ways to reach its tokens, which an unrolled trace spells otherwise.
_INDEXING = {"__getitem__", "__setitem__", "select", "narrow", "unbind", "split", "chunk", "__iter__"}


class _Called(NamedTuple):
    """Of a call's numbers, None stands for one that the tokens or a loop's index decide."""

    name: str
    numbers: tuple[object, ...]

    def fits(self, other: "_Called") -> bool:
        pairs = zip(self.numbers, other.numbers, strict=False)
        return self.name == other.name and all(a is None or b is None or repr(a) == repr(b) for a, b in pairs)


class CallLog(TorchFunctionMode):
    """Notes each call that makes a tensor, and the globals of the code that calls."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[_Called] = []
        self._stacked: Tensor | None = None  # the latest one that joins a loop's results
        self.namespaces: dict[int, dict[str, object]] = {}

    def __torch_function__(self, func: Op, types: object, args: tuple[Any, ...] = (), kwargs: Kwargs = None) -> object:
        result, name = self._call(func, args, kwargs or {}), getattr(func, "__name__", "")
        if isinstance(result, Tensor) and name not in _INDEXING:
            numbers = (x if type(x) in (int, float, bool) else None for x in (*args, *(kwargs or {}).values()))
            joined = len(args[0]) if name in JOINS and args and result is not self._stacked else None
            self.calls.append(_Called(name, (joined, *numbers)))
        return result

    def _call(self, func: Op, args: Args, kwargs: dict[str, object]) -> object:
        namespace = user_frame().f_globals
        self.namespaces[id(namespace)] = namespace
        return func(*args, **kwargs)


class Recovery(CallLog):
    """While it lasts, each module that took part in the `unrolled` trace has its own `range`, `zip` and so on."""

    def __init__(self, unrolled: CallLog) -> None:
        super().__init__()
        self._unrolled = unrolled
        self.loops: list[Loop] = []
        self._spans: list[tuple[int, int]] = []  # of each loop's turns among the calls
        self._line = ""
        self._is_open = False
        self._undo = ExitStack()

    def __enter__(self) -> None:
        for namespace in self._unrolled.namespaces.values():
            self._stand_in(namespace)
        super().__enter__()

    def __exit__(self, *exception: object) -> None:
        super().__exit__(*exception)
        self._undo.close()
        if self._is_open and not any(exception):
            raise RefusedError([Refusal("this loop over tokens is left early. Let it run to its end.", self._line)])

    def confirm(self, tokens: int) -> None:
        """The code, run as it is on so many tokens, must make the calls that its loops' turns foretell."""
        unrolled, foretold, end = self._unrolled, [], 0
        for start, stop in self._spans:
            foretold += self.calls[end:start] + self.calls[start:stop][: (stop - start) // TURNS] * tokens
            end = stop
        foretold += self.calls[end:]
        if len(foretold) != len(unrolled.calls) or not all(map(_Called.fits, foretold, unrolled.calls)):
            reason = f"on {tokens} tokens, the code does something else than repeat this loop's first turns."
            raise RefusedError([Refusal(reason, self._line, "ScanSpec")])

    def _call(self, func: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
        self._stand_in(user_frame().f_globals)  # Code that `exec` runs may have new ones.
        name = getattr(func, "__name__", "")
        if self._is_open and not self.loops[-1].is_in_turn:
            return func(*args, **kwargs)
        if self._is_open:
            return self.loops[-1].call(func, *self._afterwards((args, kwargs), self.loops[:-1]))
        if name in ("unbind", "split", "chunk") and (pieces := self._pieces(name, *args, **kwargs)) is not None:
            return pieces
        if name in JOINS and (joined := self._joined(name, *args, **kwargs)) is not None:
            self._stacked = joined
            return joined
        args, kwargs = self._afterwards((args, kwargs), self.loops)
        return func(*args, **kwargs)

    def _afterwards(self, arguments: Any, ended: list[Loop]) -> Any:
        return tree_map_only(Tensor, lambda x: reduce(lambda y, loop: loop.seen_afterwards(y), ended, x), arguments)

    def _pieces(self, name: str, x: Tensor, *options: Any, **named: Any) -> "Tokens | None":
        count = None if name == "unbind" else [*options, *named.values()][0]
        axis = named.get("dim", [*options[name != "unbind" :], 0][0]) % x.dim()
        size, before = x.shape[axis], (slice(None),) * axis
        if not isinstance(size, SymInt) or repr(count) != {"unbind": "None", "split": "1", "chunk": repr(size)}[name]:
            return None
        return Tokens(self, size, lambda t: x[(*before, t if name == "unbind" else slice(t, t + 1))])

    def _joined(self, name: str, tensors: list[Tensor], dim: int = 0, axis: int | None = None) -> Tensor | None:
        for loop in self.loops:
            if (stacked := loop.stacked(tensors)) is not None:
                dim = (dim if axis is None else axis) % (stacked.dim() - (name != "stack"))
                return stacked.movedim(0, dim) if name == "stack" else stacked.movedim(0, dim).flatten(dim, dim + 1)
        return None

    def run(self, tokens: "Tokens") -> Iterator[object]:
        if self._is_open:
            refuse("a loop over tokens inside another one holds a value for each pair of them. Use a matmul for that.")
        frame, loop, marks = user_frame(), self._unlogged(lambda: Loop(tokens.count)), []
        self._line, self._is_open = source_line(frame.f_code.co_filename, frame.f_lineno), True
        self.loops.append(loop)
        turns = loop.turns()
        while self._unlogged(lambda: next(turns, False)) is None:
            marks.append(len(self.calls))
            yield tokens.item(index := Index())
            index.is_past = True
        self._spans.append((marks[0], len(self.calls)))
        self._is_open = False

    def _unlogged(self, work: Callable[[], Any]) -> Any:
        logged = len(self.calls)
        result = work()
        del self.calls[logged:]
        return result

    def _stand_in(self, namespace: dict[str, object]) -> None:
        own = dict(range=self._range, zip=self._zip, enumerate=self._enumerate, len=self._len, min=_min, max=_max)
        for name in own.keys() - namespace.keys():
            namespace[name] = own[name]
            self._undo.callback(namespace.pop, name, None)

    def _len(self, sized: Any) -> object:
        """A list with an item from each turn stands for one with an item for each token."""
        counts = (loop.tokens for loop in self.loops if type(sized) in (list, tuple) and loop.has_each_turn(sized))
        return next(counts, _length(sized))

    def _range(self, *bounds: Any) -> "range | Tokens":
        if not any(isinstance(x, SymInt) and x.node.expr.free_symbols for x in bounds):
            return range(*bounds)
        start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
        if (repr(start), repr(step)) != ("0", "1") or not (isinstance(stop, SymInt) and stop.node.expr.is_Symbol):
            refuse("this loop does not take each token in turn from the first. Write it as `for t in range(T)`.")
        return Tokens(self, stop, lambda t: t)

    def _zip(self, *iterables: Any, **options: Any) -> Iterable[object]:
        parts = [self._as_tokens(x) for x in iterables]
        if not parts or not all(isinstance(x, Tokens) and repr(x.count) == repr(parts[0].count) for x in parts):
            return zip(*iterables, **options)  # noqa: B905
        return Tokens(self, parts[0].count, lambda t: tuple(x.item(t) for x in parts))

    def _enumerate(self, iterable: Any, start: int = 0) -> Iterable[object]:
        if not isinstance(tokens := self._as_tokens(iterable), Tokens):
            return enumerate(iterable, start)
        return Tokens(self, tokens.count, lambda t: (t + start, tokens.item(t)))

    def _as_tokens(self, iterable: Any) -> Any:
        return iterable.unbind() if isinstance(iterable, Tensor) and isinstance(_length(iterable), SymInt) else iterable


class Tokens:
    """Stands for a sequence with one item for each token."""

    __slots__ = "_recovery", "count", "item"  # So it is no part of a turn's Python state.

    def __init__(self, recovery: Recovery, count: SymInt, item: Callable[[Index], object]) -> None:
        self._recovery, self.count, self.item = recovery, count, item

    def __getitem__(self, index: object) -> object:
        if not isinstance(index, Index):
            refuse("this takes some of the tokens out of a list of them all. Loop over every token, in order.")
        return self.item(index)

    def __iter__(self) -> Iterator[object]:
        """Anything but a `for` could count the items, or stop at some number of them."""
        frame = user_frame()
        if dis.opname[frame.f_code.co_code[frame.f_lasti]] != "GET_ITER":
            self.__len__()
        return self._recovery.run(self)

    def __len__(self) -> int:
        refuse(
            "the tokens can be looped over only by `for`, forwards, and through `zip` and `enumerate` of them alone."
        )


def _length(sized: Any) -> object:
    if isinstance(sized, Tokens):
        return sized.count
    return sized.shape[0] if isinstance(sized, Tensor) and sized.dim() else len(sized)


def _min(*values: Any, **options: Any) -> object:
    match values:
        case (Index(shift=0 | 1) as index, SymInt() as size) if size.node.expr.is_Symbol:
            return index  # The end of a block of one token.
        case (Index() as index, other) | (other, Index() as index):
            return Index(torch.clamp_max, index, other)
    return builtins.min(*values, **options)


def _max(*values: Any, **options: Any) -> object:
    match values:
        case (Index() as index, other) | (other, Index() as index):
            return Index(torch.clamp_min, index, other)
    return builtins.max(*values, **options)
