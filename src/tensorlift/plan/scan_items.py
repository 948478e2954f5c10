"""Cuts a scan into items that never read each other's state, such as a few columns of one head's matrix."""

import math
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from tensorlift import specs
from tensorlift.specs import ScanBody, Symbol

# An item is this many columns wide, or wider if its state would be smaller than so many floats. Both stay in the
# first-level cache.
_WIDTH, _STATE_FLOATS = 32, 4096
# Wider items would be too few to go round a team.
_MOST_WIDTH = 256
_FEWEST_LANES = 16

Axis = tuple[Symbol, int]
Shapes = dict[Symbol, tuple[int, ...]]


class Items:
    """An item has one index of each independent axis, but `width` of the one along which vectors run.

    In an item's shape, the independent axes have size 1, and one more axis at the end holds that width. A state that
    lacks an independent axis is kept, and computed, by each item for itself.
    """

    def __init__(self, body: ScanBody, vectors_along: int | None = None) -> None:
        """Vectors run along that axis of the output, or else its last long one, which is likely to be contiguous."""
        self._shapes = dict(body.shapes)
        largest = max(body.states, key=lambda state: math.prod(self._shapes[state]))
        axes = [x for x in _independent_axes(body, self._shapes) if largest in x and body.output in x]
        self._axes = sorted(axes, key=lambda x: x[body.output])
        allowed = (x for x in reversed(self._axes) if vectors_along in (None, x[body.output]))
        self._lanes = max(allowed, key=lambda x: min(self._size(x), _FEWEST_LANES), default={})
        count, self._width = math.prod(map(self._size, axes)), 1
        if self._lanes:
            rows = math.prod(self._shapes[largest]) // count
            self._width = _divisor_near(self._size(self._lanes), min(max(_WIDTH, _STATE_FLOATS // rows), _MOST_WIDTH))
        self.count = count // self._width

    def _size(self, axis: dict[Symbol, int]) -> int:
        symbol, position = next(iter(axis.items()))
        return self._shapes[symbol][position]

    def shape(self, symbol: Symbol) -> tuple[int, ...]:
        split = {axis.get(symbol) for axis in self._axes}
        sizes = (1 if position in split else size for position, size in enumerate(self._shapes[symbol]))
        return *sizes, self._width if symbol in self._lanes else 1

    def split(self, symbol: Symbol, whole: np.ndarray) -> np.ndarray:
        """[items, the elements that each has] of an array like this value."""
        parts = whole.reshape(1, *self._shapes[symbol], 1)
        for axis in self._axes:
            width = self._width if axis is self._lanes else 1
            count = self._size(axis) // width
            if symbol in axis:
                pieces = np.stack(np.split(parts, count, 1 + axis[symbol]), 1)
                parts = pieces.reshape(-1, *pieces.shape[2:])
                parts = parts.swapaxes(1 + axis[symbol], -1) if width > 1 else parts
            else:
                parts = parts.repeat(count, 0)
        return parts.reshape(self.count, -1)


def _divisor_near(size: int, wanted: int) -> int:
    divisors = [x for x in range(1, size + 1) if size % x == 0]
    whole_vectors = [x for x in divisors if x % _FEWEST_LANES == 0]
    return min(whole_vectors or divisors, key=lambda x: max(x / wanted, wanted / x))


def _independent_axes(body: ScanBody, shapes: Shapes) -> Iterator[dict[Symbol, int]]:
    """Those along which no element reads another. Each is given by its position in every value that has it."""
    links: dict[Axis | None, set[Axis | None]] = defaultdict(set)
    carried = zip(body.states, body.next_states, strict=True)
    pairs = [pair for state, following in carried for pair in _broadcast(state, following, shapes)]
    for first, second in [*pairs, *(pair for spec in body.specs for pair in _links(spec, shapes))]:
        if all(axis is None or shapes[axis[0]][axis[1]] > 1 for axis in (first, second)):
            links[first].add(second)
            links[second].add(first)
    while links:
        same, pending = set(), {next(iter(links))}
        while pending:
            same |= pending
            pending = {other for axis in pending for other in links.pop(axis)} - same
        positions = dict(axis for axis in same if axis)
        if len(positions) == len(same):  # Neither mixed, nor twice in one value.
            yield positions


def _links(spec: specs.Spec, shapes: Shapes) -> Iterator[tuple[Axis, Axis | None]]:
    """Pairs of axes that are the same. An axis whose elements get mixed is paired with None."""
    y = spec.output
    for x in spec.inputs:
        match spec:
            case specs.PermuteSpec():
                yield from (((x, source), (y, target)) for target, source in enumerate(spec.axes))
            case specs.ReshapeSpec():
                before, after = _extents(x, shapes), _extents(y, shapes)
                yield from ((axis, after.get(extent)) for extent, axis in before.items())
                yield from ((axis, before.get(extent)) for extent, axis in after.items())
            case specs.FoldSpec() | specs.SliceSpec() | specs.ConcatSpec():
                mixed = len(shapes[x]) - 1 if isinstance(spec, specs.FoldSpec) else spec.axis
                yield from [*_broadcast(x, y, shapes), ((x, mixed), None), ((y, mixed), None)]
            case _:
                yield from _broadcast(x, y, shapes)


def _broadcast(x: Symbol, y: Symbol, shapes: Shapes) -> list[tuple[Axis, Axis | None]]:
    added = len(shapes[y]) - len(shapes[x])
    return [((x, axis), (y, axis + added)) for axis in range(len(shapes[x]))]


def _extents(symbol: Symbol, shapes: Shapes) -> dict[tuple[int, int], Axis]:
    """A reshape keeps an axis that has the same size, and as many elements before it."""
    return {(math.prod(shapes[symbol][:axis]), size): (symbol, axis) for axis, size in enumerate(shapes[symbol])}
