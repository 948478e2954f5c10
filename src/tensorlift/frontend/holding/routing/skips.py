"""Proves that skipping an expert without rows changes nothing, so that a trace may always run it.

The trace takes the side that runs the expert, and is watched until it reaches the instruction at which a skip would
go on. Python's state must then be as it was, but for variables that are never read again. Of each tensor that was
written or replaced on the way, it is claimed that it keeps its values if the expert has no rows.
"""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from types import FrameType
from typing import Any, NoReturn

import torch
from torch import Tensor

from tensorlift.frontend.holding.routing.bytecode import Bytecode
from tensorlift.frontend.holding.routing.claims import claim, refuse
from tensorlift.frontend.holding.routing.counts import Count
from tensorlift.frontend.holding.routing.rows import Rows, Selection
from tensorlift.frontend.holding.routing.standins import is_users, same_sizes, storage_of
from tensorlift.frontend.locations import source_line
from tensorlift.frontend.untouched import Contents, holders_from

_ADVICE = "Remove the test, and loop over all experts: one without tokens is never read anyway."
_UNPROVEN = "the code's control flow depends on the values in a tensor, and is not provably a harmless skip"
# These put a value where no variable shows it.
_COLLECTING = ("LIST_APPEND", "SET_ADD", "MAP_ADD")
# A `while` would open one skip after another for ever.
_MOST_OPEN = 8
_UNBOUND = object()


def user_frame() -> FrameType:
    frame = sys._getframe()
    while frame.f_back and not is_users(frame):
        frame = frame.f_back
    return frame


def _holders(value: object) -> list[tuple[object, Contents]]:
    """A module's children are left out, or each expert would look at all others. They count once they are called."""
    if not isinstance(value, torch.nn.Module):
        return holders_from(value)
    _, *holders = holders_from([type(value), *(x for name, x in vars(value).items() if name != "_modules")])
    return [(vars(value), dict(vars(value))), *holders]


class _Region:
    """The code that runs only if `test` holds, from the instruction `start` of a frame up to `join`."""

    def __init__(self, frame: FrameType, code: Bytecode, start: int, join: int, test: Tensor) -> None:
        self.frame, self.code, self.start, self.join, self.test = frame, code, start, join, test
        self.line = source_line(frame.f_code.co_filename, frame.f_lineno)
        self.variables = self._variables()
        self.made: dict[int, Tensor] = {}  # by storage
        self._roots: dict[int, object] = {}
        self._held: dict[int, tuple[object, Contents]] = {}
        self.watch(frame)

    def _variables(self) -> dict[str, object]:
        return {f"global {name}": self.frame.f_globals.get(name) for name in self.frame.f_code.co_names} | {
            name: value for name, value in self.frame.f_locals.items() if name.isidentifier()
        }

    def watch(self, frame: FrameType) -> None:
        """Remembers all that the frame's code can change."""
        values = [x for name, x in frame.f_locals.items() if name.isidentifier()]
        if any(isinstance(x, Iterator) for x in values):
            self.refuse("the code that it guards can advance an iterator")
        for value in *values, *map(frame.f_globals.get, frame.f_code.co_names):
            if id(value) not in self._roots:
                self._roots[id(value)] = value
                self._held = {id(holder): (holder, contents) for holder, contents in _holders(value)} | self._held

    def refuse(self, why: str) -> NoReturn:
        refuse(f"{_UNPROVEN}: {why}.", _ADVICE, self.line)

    def claim_unchanged(self, new: Tensor, old: Tensor, what: str) -> None:
        reason = f"{_UNPROVEN}: {what} may change even if the expert has no rows."
        claim("unchanged", new, old, self.test, reason=reason, advice=_ADVICE, line=self.line)

    def claim_empty(self, selection: Selection, what: str) -> None:
        if selection.mask is None:
            self.refuse(f"the code that it guards changes {what}")
        self.claim_unchanged(selection.mask, torch.zeros_like(selection.mask), what)

    def close(self) -> list[tuple[Tensor, Tensor]]:
        """Gives each tensor that took the place of another, with that one."""
        now, replaced = self._variables(), []
        for name in sorted(now.keys() | self.variables.keys()):
            new, old = now.get(name, _UNBOUND), self.variables.get(name, _UNBOUND)
            if new is old or not (name.startswith("global ") or self.code.is_live(name, self.join)):
                continue
            counts = Count.of(new), Count.of(old)
            if isinstance(new, Tensor) and isinstance(old, Tensor):
                if new.dtype != old.dtype or not same_sizes(new.shape, old.shape):
                    self.refuse(f"the code that it guards gives `{name}` another type or shape")
                self.claim_unchanged(new, old, f"`{name}`")
                replaced.append((new, old))
            elif counts[0] is not None and counts[1] is not None:
                difference = counts[0].plus(counts[1], -1).tensor
                self.claim_unchanged(difference, torch.zeros_like(difference), f"`{name}`")
            else:
                self.refuse(f"the code that it guards sets `{name}`, which is read later")
        for holder, contents in (x for root in self._roots.values() for x in _holders(root)):
            if id(holder) in self._held and not _is_same(before := self._held[id(holder)][1], contents):
                self._check_growth(holder, before, contents)
        return replaced

    def _check_growth(self, holder: object, before: Contents, after: Contents) -> None:
        """A list may collect the experts' rows, if all that reads it is a concatenation."""
        name = next((name for name, x in self.variables.items() if x is holder and type(x) is list), None)
        items = list(after.values())
        added = [x for x in items[len(before) :] if isinstance(x, Rows)]
        only_grew = _is_same(before, dict(enumerate(items[: len(items) - len(added)])))
        if not (name and only_grew and self.code.is_only_joined(name)):
            self.refuse("the code that it guards changes a list, a dict or an attribute")
        for rows in added:
            self.claim_empty(rows.selection, f"`{name}`")


def _is_same(first: Contents, second: Contents) -> bool:
    return first.keys() == second.keys() and all(first[key] is second[key] for key in first)


class Skips:
    def __init__(self) -> None:
        self._open: list[_Region] = []
        self._bytecode = cache(Bytecode)
        self._raised = False
        self._outer_tracer: Any = None
        self._outer_local_tracers: dict[FrameType, Any] = {}
        # After a skip, a variable is the tensor that it was before, and a write to one would show in the other.
        self._twins: dict[int, dict[int, Tensor]] = {}
        self._stale: dict[int, str] = {}

    def branch(self, test: Tensor, is_negated: bool) -> bool:
        """The truth value that runs the expert."""
        frame = user_frame()
        code = self._bytecode(frame.f_code)
        start = code.at(frame.f_lasti)
        if (join := code.other_side(start, truth=not is_negated)) is None:
            refuse(f"{_UNPROVEN}: it is not the test of an `if`.", _ADVICE)
        self._begin(_Region(frame, code, start, join, ~test.bool() if is_negated else test.clone()))
        return not is_negated

    def each(self, turns: Iterable[tuple[object, Callable[[], Tensor]]], is_direct: bool) -> Iterator[object]:
        """For a loop that leaves out the turns whose tests fail. Only a `for` directly over it cannot count them."""
        frame = user_frame()
        code = self._bytecode(frame.f_code)
        if is_direct and code.name(code.at(frame.f_lasti)) != "GET_ITER":
            refuse(f"{_UNPROVEN}: the experts that have rows are not the subject of a plain `for`.", _ADVICE)
        return self._turns(turns)

    def _turns(self, turns: Iterable[tuple[object, Callable[[], Tensor]]]) -> Iterator[object]:
        for item, test in turns:
            frame = user_frame()
            code = self._bytecode(frame.f_code)
            if code.name(start := code.at(frame.f_lasti)) != "FOR_ITER":
                refuse(f"{_UNPROVEN}: how many items there are depends on the tokens.", _ADVICE)
            self._begin(_Region(frame, code, start, start, test()))
            yield item

    def _begin(self, region: _Region) -> None:
        if len(self._open) == _MOST_OPEN:
            region.refuse("it is made again and again")
        if not self._open:
            self._outer_tracer = sys.gettrace()
        self._open.append(region)
        self._outer_local_tracers.setdefault(region.frame, region.frame.f_trace)
        region.frame.f_trace, region.frame.f_trace_opcodes = self._on_step, True
        sys.settrace(self._on_call)

    def _on_call(self, frame: FrameType, event: str, argument: object) -> None:
        # An object that is being made has no state from before.
        if is_users(frame) and frame.f_code.co_name not in ("__init__", "<genexpr>"):
            for region in self._open:
                region.watch(frame)

    def _on_step(self, frame: FrameType, event: str, argument: Any) -> Any:
        if event == "exception":  # The code's own error says more than a refusal of its skip would.
            self._raised = self._raised or not issubclass(argument[0], StopIteration)
        for region in [x for x in reversed(self._open) if x.frame is frame and not self._raised]:
            number = region.code.at(frame.f_lasti)
            if event == "opcode" and number == region.join:
                self._open.remove(region)
                for new, old in region.close():
                    twins = self._twins.setdefault(storage_of(old), {storage_of(old): old})
                    twins[storage_of(new)] = new
                    self._twins[storage_of(new)] = twins
            elif event == "return" or (event == "opcode" and number < region.start):
                region.refuse("its two sides do not go on at the same place")
            elif region.code.name(number) in _COLLECTING:
                region.refuse("the code that it guards collects values")
        if not self._open:
            self.stop()
        return frame.f_trace

    def stop(self) -> None:
        """Gives a debugger its hooks back."""
        if self._outer_local_tracers:
            sys.settrace(self._outer_tracer)
        for frame, tracer in self._outer_local_tracers.items():
            frame.f_trace, frame.f_trace_opcodes = tracer, False
        self._outer_local_tracers.clear()

    def claim_empty(self, selection: Selection) -> None:
        """For rows that are written where no tensor shows it."""
        for region in self._open:
            region.claim_empty(selection, "the sorted rows")

    def check_closed(self) -> None:
        for region in self._open:
            region.refuse("its two sides do not go on at the same place")

    @contextmanager
    def around_call(self, operands: list[Tensor], target: object) -> Iterator[list[Tensor]]:
        """`target` is what the call writes, if anything. The caller lists the call's results in what this gives."""
        for x in operands if self._stale else ():
            if line := self._stale.get(storage_of(x)):
                refuse(f"{_UNPROVEN}: whether {line} changes this tensor depends on it.", _ADVICE)
        written = target.dense if isinstance(target, Rows) else target if isinstance(target, Tensor) else None
        regions = [x for x in self._open if written is not None and storage_of(written) not in x.made]
        if written is not None and (twins := self._twins.get(storage_of(written))):
            frame = user_frame()
            line = source_line(frame.f_code.co_filename, frame.f_lineno)
            self._stale |= dict.fromkeys(twins.keys() - {storage_of(written)}, line)
        results: list[Tensor] = []
        if not self._open:
            yield results
            return
        # PyTorch's own Python code needs no watching, and runs far faster without.
        tracer = sys.gettrace()
        sys.settrace(None)
        try:
            old = target.clone() if regions and isinstance(target, Tensor) else None
            yield results
            for region in regions:
                if isinstance(target, Rows):
                    region.claim_empty(target.selection, "some rows")
                elif isinstance(target, Tensor) and old is not None:
                    region.claim_unchanged(target, old, "a tensor that is written in place")
            given = set(map(storage_of, operands))
            for region in self._open:
                region.made |= {storage_of(x): x for x in results if storage_of(x) not in given}
        finally:
            sys.settrace(tracer)
