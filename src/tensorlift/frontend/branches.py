"""Follows code that branches on the number of tokens, as one does that builds a longer table when it needs one.

A trace holds only for the lengths that take its branches. Other lengths get traces of their own, and one graph stands
for them all if they differ only in how they come by the same constants.
"""

import math
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Self

import numpy as np
import sympy
import torch
from torch.utils._sympy.functions import Max, Min

from tensorlift.frontend.biases import with_biases
from tensorlift.frontend.caches import without_caches
from tensorlift.frontend.constants import agree, checked_lengths, position_blocks
from tensorlift.frontend.evaluate import evaluate
from tensorlift.frontend.graph import COMMUTATIVE_OPS, Node, ancestors
from tensorlift.frontend.last_token import for_every_token
from tensorlift.frontend.lengths import TRACED_TOKENS, WHOLE_MASK_TOKENS, Limit
from tensorlift.frontend.lowering import Lowered, Marks, lower
from tensorlift.frontend.sparse import dense_length
from tensorlift.frontend.trace import UNKNOWN_SIZE, LengthRange, Trace, trace
from tensorlift.specs import RefusedError, Size, Tokens, shape_at, token_axes

# Enough for a table that is kept for one length, or doubles twice before it follows the tokens.
MAX_TRACES = 4
_SPARE_GUARDS = 64


class _Branch:
    def __init__(
        self, module: torch.nn.Module, length: int, context: int, marks: Marks, most_guards: float = math.inf
    ) -> None:
        self._marks = marks
        examples = [torch.zeros(1, length, dtype=torch.int64) for _ in range(1 + len(marks or ()))]
        self._trace = trace(module, examples, token_axis=1, most_guards=most_guards)
        self.lengths = self._trace.lengths(length, context)

    @property
    def most_guards_of_others(self) -> float:
        """A branch with the same ops needs about as many. Sparse blocks need far more, and trace very slowly."""
        return math.inf if self.lengths.is_fixed else 2 * len(self._trace.origins) + _SPARE_GUARDS

    @cached_property
    def lowered(self) -> Lowered:
        return lower(_Within.of(self._trace, self.lengths), self._marks)

    def dense_limit(self) -> Limit:
        return dense_length(ancestors(self.lowered.outputs), self.lengths.first, Limit(self.lengths.last))

    def for_the_rules(self, limit: Limit) -> tuple[Lowered, Limit]:
        """With logits for every token, and attention in the form that its rule reads."""
        outputs = without_caches(self.lowered.outputs, {x.name for x in self._trace.buffers}, limit.tokens)
        outputs, limit = with_biases(outputs, limit)
        return self.lowered._replace(outputs=for_every_token(outputs)), limit


@dataclass(frozen=True)
class _Within(Trace):
    """Knows which side a `min` or `max` takes at all the lengths of its branch, and indices that count from the end."""

    ends: tuple[int, int] = (0, 0)

    @classmethod
    def of(cls, trace: Trace, lengths: LengthRange) -> Self:
        return cls(**{x.name: getattr(trace, x.name) for x in fields(trace)}, ends=(lengths.first, lengths.last))

    def size(self, size: int | torch.SymInt) -> Size:
        if (plain := super().size(size)) != UNKNOWN_SIZE or isinstance(size, int) or not self.is_size(size):
            return plain
        symbol = next(iter(size.node.expr.free_symbols), None)

        def decided(choice: sympy.Expr) -> sympy.Expr:
            """A line that wins at both ends wins between them."""
            if not all(side.is_polynomial(symbol) and sympy.degree(side, symbol) <= 1 for side in choice.args):
                return choice
            wins = (x for x in choice.args if all(x.subs(symbol, end) == choice.subs(symbol, end) for end in self.ends))
            return next(wins, choice)

        expression = size.node.expr.replace(lambda x: isinstance(x, Min | Max), decided)
        sign = -1 if (-expression).is_positive else 1
        found = super().size(size.node.shape_env.create_symintnode(sign * expression, hint=None))
        if sign > 0:
            return found
        return Tokens(-found.times, -found.plus) if isinstance(found, Tokens) else UNKNOWN_SIZE


def lower_longest(module: torch.nn.Module, context: int, marks: Marks = None) -> tuple[Lowered, Limit]:
    """A graph that is the module's for every length up to its limit."""
    branches = [_Branch(module, TRACED_TOKENS, context, marks)]
    # A length that cannot be traced is where the context ends.
    with suppress(RefusedError):
        while len(branches) < MAX_TRACES and sum(x.lengths.is_fixed for x in branches) < 2:
            if (length := _first_uncovered(branches)) > max(context, 2):
                break
            branches.append(_Branch(module, length, context, marks, branches[0].most_guards_of_others))
    for branch in sorted(branches, key=lambda branch: -branch.lengths.last):
        first, last, _, after, is_fixed = branch.lengths
        shorter = [other for other in branches if other.lengths.last < last]
        reaches = last >= min(context, TRACED_TOKENS) and _first_uncovered(shorter) >= first
        if reaches and not is_fixed and all(_stands_for(branch, other) for other in shorter):
            limit = Limit(context).at_most(last, after)
            for dense in (x.dense_limit() for x in (branch, *shorter)):
                limit = limit.at_most(*dense) if dense.cause else limit
            return branch.for_the_rules(limit)
    assert branches[0].lengths.before is not None
    raise RefusedError([branches[0].lengths.before])


def _first_uncovered(branches: list[_Branch]) -> int:
    length = 2
    for first, last in sorted((x.lengths.first, x.lengths.last) for x in branches):
        length = max(length, last + 1) if first <= length else length
    return length


def _stands_for(branch: _Branch, other: _Branch) -> bool:
    forms = _Forms(checked_lengths(other.lengths.first, other.lengths.last))
    try:
        return forms.of(branch.lowered.outputs) == forms.of(other.lowered.outputs)
    except Exception:  # Outside its own lengths, the user's arithmetic may fail in any way.
        return False


class _Forms:
    """Gives nodes of any graph the same number if they compute the same for these numbers of tokens."""

    def __init__(self, lengths: list[int]) -> None:
        self._lengths = lengths
        self._numbers: dict[Hashable, int] = {}
        self._fixed: dict[Hashable, list[Node]] = {}

    def of(self, outputs: list[Node]) -> list[int]:
        numbers: dict[Node, int] = {}
        for node in ancestors(outputs, stop_at={x for x in ancestors(outputs) if x.fixed}):
            shapes = tuple(shape_at(node.shape, length) for length in self._lengths)
            if node.fixed and node.op != "scalar":
                form: Hashable = self._first_equal(node, self._fixed.setdefault(shapes, []))
            else:
                inputs = [numbers[x] for x in node.inputs]
                form = node.op, node.attr, shapes, *(sorted(inputs) if node.op in COMMUTATIVE_OPS else inputs)
            numbers[node] = self._numbers.setdefault(form, len(self._numbers))
        return [numbers[node] for node in outputs]

    def _first_equal(self, node: Node, earlier: list[Node]) -> Node:
        for other in earlier:
            if all(_equal(node, other, length) for length in self._lengths):
                return other
        earlier.append(node)
        return node


def _equal(first: Node, second: Node, length: int) -> bool:
    if any(len(token_axes(x.shape)) > 1 for x in (first, second)) and length > WHOLE_MASK_TOKENS:
        return False
    # A trace for a single length has no token axes to cut.
    blocks = position_blocks(first.shape, length) if first.shape == second.shape else [np.arange(length)]
    return all(agree(evaluate(first, {}, block, length), evaluate(second, {}, block, length)) for block in blocks)
