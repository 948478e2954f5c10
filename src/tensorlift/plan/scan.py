"""Turns a scan's body into sweeps. Maps and layouts stay formulas over views until a fold or a state needs them."""

import math
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import msgspec
import numpy as np

from tensorlift import specs
from tensorlift.arithmetic import round_up
from tensorlift.plan.formula import Formula, X
from tensorlift.plan.scan_items import Items
from tensorlift.plan.steps import ScanStep
from tensorlift.plan.sweeps import AFTER, BEFORE, OUTPUT, SCRATCH, TOTAL, Access, Sweep, Sweeps
from tensorlift.plan.views import Buffer, Operands, View
from tensorlift.reference.layout import rearrange
from tensorlift.specs import ScanBody, Symbol

# A longer formula is stored, which bounds a sweep's code.
_MOST_TERMS = 48
_ALIGNMENT = 16


class _Value(NamedTuple):
    """All the views have the value's shape."""

    formula: Formula
    reads: Operands

    @staticmethod
    def of(view: View) -> "_Value":
        return _Value(X, Operands(x=view))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.reads["x"].shape

    def within(self, reads: Operands, shape: tuple[int, ...]) -> Formula:
        """Its formula as part of one that has these reads."""
        return self.formula.substituted({name: reads.read(x.broadcast(shape)) for name, x in self.reads.items()})


@dataclass
class _Loop:
    """A sweep over views. A fold runs along the last axis but one, and its result is broadcast there."""

    reads: Operands
    stored: tuple[Formula, View] | None = None
    folded: tuple[Formula, View] | None = None
    fold: str = "sum"


def scan_step(
    body: ScanBody,
    operands: Sequence[View],
    initial: Sequence[View],
    y: View,
    vectors_along: int | None = None,
    learned: Container[Symbol] = (),
) -> tuple[ScanStep, np.ndarray]:
    """With the column of y that holds each element of a token's output. Vectors may be given an axis of that.

    A state that starts as zeros needs no sweep for that, unless it is `learned`, since new weights keep the kernels.
    """
    items, firsts = Items(body, vectors_along), zip(body.states, initial, strict=True)
    plan = _Planner(body, items, operands, {x: view for x, view in firsts if x in learned or view.shared_values.any()})
    step = ScanStep(plan.sweeps, Operands(), {}, plan.replayed, output=y)
    for name, by_item in plan.operands.items():
        # Items may share their rows, as the heads of a group share a key.
        rows = {row.tobytes(): row for row in by_item.columns}
        numbers = {key: number for number, key in enumerate(rows)}
        step.groups[name] = tuple(numbers[row.tobytes()] for row in by_item.columns)
        step.operands[name] = View(by_item.buffer, np.stack(list(rows.values())))
    return step, np.argsort(items.split(body.output, np.arange(y.size)).ravel())


class _Planner:
    """`operands` are what the sweeps read from outside, each as [items, floats] in the order in which they read it."""

    def __init__(self, body: ScanBody, items: Items, operands: Sequence[View], initial: dict[Symbol, View]) -> None:
        self._items = items
        self._loops: list[_Loop] = []
        self._values: dict[Symbol, _Value] = {}
        self._outside: dict[Buffer, View] = {}
        self._places: dict[Buffer, tuple[str, int]] = {}
        self._floats = dict.fromkeys((BEFORE, SCRATCH), 0)
        self.operands, self.replayed = Operands(), set[str]()

        for symbol, view in zip(body.operands, operands, strict=True):
            self._values[symbol] = self._from_outside(symbol, view)
        self._into_state = {self._values[x].reads["x"].buffer for x in _behind_states(body) if x in body.operands}
        states = [self._fresh(symbol) for symbol in body.states]
        self._values |= zip(body.states, map(_Value.of, states), strict=True)
        following: dict[Symbol, View] = {}
        for spec in body.specs:
            self._values[spec.output] = self._compute(spec, items.shape(spec.output))
            if spec.output in body.next_states:
                following[spec.output] = self._store(spec.output)
        output = self._fresh(body.output)
        self._places[output.buffer] = OUTPUT, 0
        self._write(self._values[body.output], output)
        targets = self._carry(
            states, [following.pop(x) if x in following else self._store(x) for x in body.next_states]
        )
        each_token, self._loops = self._loops, []
        for symbol, target in zip(body.states, targets, strict=True):
            if symbol in initial:
                self._write(self._from_outside(symbol, initial[symbol]), target)

        first, later = (tuple(map(self._sweep, loops)) for loops in (self._loops, each_token))
        self.sweeps = Sweeps(items.count, self._floats[BEFORE], self._floats[SCRATCH], output.size, first, later)

    def _fresh(self, symbol: Symbol) -> View:
        return View.fresh(*self._items.shape(symbol))

    def _from_outside(self, symbol: Symbol, view: View) -> _Value:
        own = self._fresh(symbol)
        self._outside[own.buffer] = View(view.buffer, self._items.split(symbol, view.columns))
        return _Value.of(own)

    def _compute(self, spec: specs.Spec, shape: tuple[int, ...]) -> _Value:
        match spec:
            case specs.MapSpec():
                reads = Operands()
                terms = (self._term(x, shape).within(reads, shape) if type(x) is Symbol else x for x in spec.operands)
                return _Value(Formula.of(spec.op, *terms), reads)  # type: ignore[arg-type]
            case specs.FoldSpec():
                self._fold(spec.op, self._values[spec.x], result := View.fresh(*shape))
                return _Value.of(result)
            case specs.ConcatSpec():
                result = View.fresh(*shape)
                ends = np.cumsum([self._values[part].shape[spec.axis] for part in spec.parts])
                for part, columns in zip(spec.parts, np.split(result.columns, ends[:-1], spec.axis), strict=True):
                    self._write(self._values[part], View(result.buffer, columns))
                return _Value.of(result)
            case specs.PermuteSpec():
                spec = msgspec.structs.replace(spec, axes=(*spec.axes, len(spec.axes)))
        assert isinstance(spec, specs.LayoutSpec)
        (source,) = spec.inputs
        moved = _moved(spec, self._term(source, shape), shape)
        if not self._are_strided(moved.reads):
            self._store(source)
            moved = _moved(spec, self._values[source], shape)
        return moved

    def _term(self, symbol: Symbol, shape: tuple[int, ...]) -> _Value:
        """A value that is broadcast is stored first, or each element would compute it again."""
        value = self._values[symbol]
        if len(value.formula.terms) > (1 if math.prod(value.shape) < math.prod(shape) else _MOST_TERMS):
            self._store(symbol)
        return self._values[symbol]

    def _are_strided(self, reads: Operands) -> bool:
        return all(view.buffer in self._outside or _is_strided(view.columns) for view in reads.values())

    def _store(self, symbol: Symbol) -> View:
        self._write(self._values[symbol], target := self._fresh(symbol))
        self._values[symbol] = _Value.of(target)
        return target

    def _write(self, value: _Value, target: View) -> None:
        reads = Operands()
        self._loops.append(_Loop(reads, stored=(value.within(reads, target.shape), target)))

    def _fold(self, op: str, value: _Value, result: View) -> None:
        loop = _Loop(value.reads, folded=(value.formula, result.broadcast(value.shape)), fold=op)
        if self._loops and (joined := _joined(self._loops[-1], loop)) and self._are_strided(joined.reads):
            self._loops[-1] = joined
        else:
            self._loops.append(loop)

    def _carry(self, states: list[View], following: list[View]) -> list[View]:
        """Each next state is written in its own place if that is safe, and is otherwise copied there at the end."""
        targets = []
        for state, written in zip(states, following, strict=True):
            target = written if self._may_replace(state.buffer, written.buffer) else View.fresh(*state.shape)
            self._places[target.buffer] = AFTER, self._place(state.buffer, BEFORE)[1]
            if target is not written:
                self._write(_Value.of(written), target)
            targets.append(target)
        return targets

    def _may_replace(self, old: Buffer, new: Buffer) -> bool:
        """Whether each element of `old` has been read for the last time when that of `new` is written."""
        writes = ((n, loop.stored[1]) for n, loop in enumerate(self._loops) if loop.stored)
        position, target = next((n, view) for n, view in writes if view.buffer is new)
        return all(
            n == position and np.array_equal(view.columns, target.columns)
            for n, loop in enumerate(self._loops[position:], position)
            for view in loop.reads.values()
            if view.buffer is old
        )

    def _place(self, buffer: Buffer, array: str = SCRATCH) -> tuple[str, int]:
        if buffer not in self._places:
            self._places[buffer] = array, self._floats[array]
            self._floats[array] += round_up(buffer.width, _ALIGNMENT)
        return self._places[buffer]

    def _sweep(self, loop: _Loop) -> Sweep:
        order = _loop_order(loop)

        def arranged(view: View) -> np.ndarray:
            """[the outer axes, depth, lanes]"""
            columns = view.columns.transpose([x for x in order if x is not None] + _unused(view, order))
            return columns.reshape([1 if x is None else view.shape[x] for x in order])

        def access(view: View) -> Access:
            if view.buffer in self._outside:
                return self._operand(view.buffer, arranged(view))
            return _access(*self._place(view.buffer), arranged(view))

        *outer, depth, lanes = arranged(loop.reads["x"]).shape
        outputs = [loop.stored[0]] if loop.stored else []
        if loop.folded:
            outputs.append(Formula.of("add" if loop.fold == "sum" else "max", Formula.input(TOTAL), loop.folded[0]))
        return Sweep(
            shape=(*outer, lanes),
            depth=depth,
            formula=Formula.of("outputs", *outputs).contracted(),
            reads=tuple((name, access(view)) for name, view in loop.reads.items()),
            stored=loop.stored and access(loop.stored[1]),
            folded=loop.folded and access(loop.folded[1]),
            start=0.0 if loop.fold == "sum" else -math.inf,
        )

    def _operand(self, own: Buffer, columns: np.ndarray) -> Access:
        """Each way to read an outside value is an operand of its own, so that vectors are contiguous."""
        by_item, distinct = self._outside[own], columns
        for axis in range(columns.ndim):
            if (distinct == (first := distinct.take([0], axis))).all():
                distinct = first
        (name,) = self.operands.read(View(by_item.buffer, by_item.columns[:, distinct.ravel()])).inputs
        if own in self._into_state and not by_item.is_shared:
            self.replayed.add(name)
        return _access(name, 0, np.broadcast_to(np.arange(distinct.size).reshape(distinct.shape), columns.shape))


def _behind_states(body: ScanBody) -> set[Symbol]:
    read = set(body.next_states)
    for spec in reversed(body.specs):
        read.update(spec.inputs if spec.output in read else ())
    return read


def _moved(spec: specs.LayoutSpec, value: _Value, shape: tuple[int, ...]) -> _Value:
    def move(view: View) -> View:
        return View(view.buffer, rearrange(spec, lambda _: view.columns, shape))

    return _Value(value.formula, Operands({name: move(view) for name, view in value.reads.items()}))


def _joined(store: _Loop, fold: _Loop) -> _Loop | None:
    """One loop for both, if the fold reads each element that the store writes once, as an output reads a new state."""
    if store.folded or not store.stored or not fold.folded:
        return None
    (formula, target), (term, result) = store.stored, fold.folded
    match [view for view in fold.reads.values() if view.buffer is target.buffer]:
        case [seen] if target.is_whole and np.array_equal(np.sort(seen.columns, None), target.columns.ravel()):
            reads = Operands()
            through = {name: View(x.buffer, x.columns.ravel()[seen.columns]) for name, x in store.reads.items()}
            stored = _Value(formula, Operands(through)).within(reads, seen.shape)
            term = term.substituted({name: stored if x is seen else reads.read(x) for name, x in fold.reads.items()})
            joined = _Loop(reads, (stored, seen), (term, result), fold.fold)
            return joined if _is_strided(seen.columns) and _loop_order(joined) == _loop_order(fold) else None
    return None


def _loop_order(loop: _Loop) -> list[int | None]:
    """The axes that loops run over, of which the last two are the depth and the lanes. None stands for size 1."""
    shape, targets = loop.reads["x"].shape, [x[1] for x in (loop.stored, loop.folded) if x]
    depth = len(shape) - 2 if loop.folded else None
    axes = [axis for axis, size in enumerate(shape) if size > 1 and axis != depth]
    is_contiguous = axes and all(_strides(target.columns)[axes[-1]] == 1 for target in targets)
    lanes = axes.pop() if is_contiguous else None
    depth = axes.pop() if depth is None and axes else depth
    return [*axes, depth, lanes]


def _unused(view: View, order: list[int | None]) -> list[int]:
    return [axis for axis in range(view.columns.ndim) if axis not in order]


def _strides(columns: np.ndarray) -> list[int]:
    steps = np.eye(columns.ndim, dtype=int) * (np.array(columns.shape) > 1)
    return [int(columns[tuple(step)]) - int(columns.flat[0]) for step in steps]


def _is_strided(columns: np.ndarray) -> bool:
    return all((np.diff(columns, axis=axis) == stride).all() for axis, stride in enumerate(_strides(columns)))


def _access(array: str, offset: int, columns: np.ndarray) -> Access:
    *outer, step, lanes = _strides(columns)
    return Access(array, offset + int(columns.flat[0]), (*outer, lanes), step)
