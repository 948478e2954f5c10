"""What is known of the values that a Program uses as indices."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from tensorlift.specs.base import Symbol, size_at
from tensorlift.specs.experts import TopKSpec
from tensorlift.specs.generic import LayoutSpec, MapSpec
from tensorlift.specs.program import Program
from tensorlift.specs.rows import EmbeddingSpec

# A formula may compute an index, in float32, which counts exactly this far.
MAX_INDEX = 1 << 24


class Bound(NamedTuple):
    """Each value is a whole number below `limit`, a token id if `has_ids`, or a value of one of the `marks`.

    `guarded` ones were chosen from.
    """

    limit: int = 0
    has_ids: bool = False
    guarded: bool = False
    marks: frozenset[Symbol] = frozenset()


class Indices:
    """`embeddings` are the tables that token ids index, and ids from `id_limit` on would be outside one.

    An encoder's inputs after the ids are its marks. The values of each must be below its entry in `mark_limits`.
    """

    def __init__(self, program: Program, read: Callable[[Symbol], np.ndarray] | None = None) -> None:
        """With `read`, stored values are bounded by looking at them."""
        self._bounds: dict[Symbol, Bound | None] = {program.inputs[0]: Bound(has_ids=True)}
        self._bounds |= {mark: Bound(marks=frozenset([mark])) for mark in program.inputs[1:]}
        self.mark_limits = dict.fromkeys(program.inputs[1:], MAX_INDEX)
        self._program, self._read = program, read
        rows: dict[bool, list[int]] = {False: [], True: []}
        self.embeddings: set[Symbol] = set()
        # A clamp bounds any integer: first from below, and then from above.
        never_negative: set[object] = set()
        for spec in program.specs:
            match spec:
                case TopKSpec():
                    self._bounds[spec.y] = Bound(size_at(program.shape(spec.x)[-1], 1))
                case LayoutSpec():
                    self._merge(spec.output, spec.inputs, guarded=False)
                case MapSpec("where", (_, *choices)):
                    self._merge(spec.output, choices, guarded=True)
                case MapSpec("max", (_, 0)):
                    never_negative.add(spec.output)
                case MapSpec("min", (x, float() as highest)) if x in never_negative and _of_number(highest):
                    self._bounds[spec.output] = Bound(int(highest) + 1)
                case EmbeddingSpec() if bound := self._bounds.get(spec.ids):
                    size = size_at(program.shape(spec.table)[0], 0)
                    self.mark_limits |= {mark: min(self.mark_limits[mark], size) for mark in bound.marks}
                    if bound.has_ids:
                        self.embeddings.add(spec.table)
                        rows[bound.guarded].append(size)
        # A guard may be there to keep valid ids out of a smaller table, which therefore sets no limit.
        self.id_limit = min(rows[False]) if rows[False] else max(rows[True], default=None)
        if read:
            # A pass checks its ids against the plan's limit, which is found without looking at any values.
            unread = Indices(program)
            self.id_limit, self.mark_limits = unread.id_limit, unread.mark_limits

    def _merge(self, output: Symbol, sources: Iterable[Symbol | float], guarded: bool) -> None:
        bounds = [self._bound(x) if isinstance(x, Symbol) else _of_number(x) for x in sources]
        if None not in bounds:
            limits, has_ids, guards, marks = zip(*filter(None, bounds), strict=True)
            self._bounds[output] = Bound(max(limits), any(has_ids), guarded or any(guards), frozenset().union(*marks))

    def _bound(self, symbol: Symbol) -> Bound | None:
        if self._read and symbol not in self._bounds and self._program[symbol].role != "value":
            values = self._read(symbol)
            are_whole = ((values >= 0) & (values < MAX_INDEX) & (values == np.floor(values))).all()
            self._bounds[symbol] = Bound(int(values.max()) + 1) if are_whole else None
        return self._bounds.get(symbol)

    def stay_below(self, indices: Symbol, size: int) -> bool:
        bound = self._bound(indices)
        if bound is None or bound.limit > size or any(self.mark_limits[mark] > size for mark in bound.marks):
            return False
        return not bound.has_ids or (self.id_limit is not None and self.id_limit <= size)


def _of_number(number: float) -> Bound | None:
    return Bound(int(number) + 1) if number >= 0 and number == int(number) else None
