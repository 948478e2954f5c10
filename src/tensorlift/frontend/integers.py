"""The ranges of integers that are computed from token ids or chosen indices.

Kernels hold integers as float32, so they must stay small enough to be exact. An index must also stay inside its table.
"""

import math
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from tensorlift.frontend.evaluate import evaluate_in_blocks
from tensorlift.frontend.experts.facts import is_truth
from tensorlift.frontend.graph import LAYOUT_OPS, Node, lookups
from tensorlift.frontend.lengths import Limit
from tensorlift.specs import MapSpec, Refusal, ScanBody, Symbol, size_at
from tensorlift.specs.indices import MAX_INDEX

_ARITHMETIC = ("add", "mul", "pow", "sum", "pool")


class Range(NamedTuple):
    low: float = -math.inf
    high: float = math.inf

    @staticmethod
    def around(*ranges: "Range") -> "Range":
        return Range(min(x.low for x in ranges), max(x.high for x in ranges))

    @property
    def magnitude(self) -> float:
        return max(-self.low, self.high)

    def plus(self, other: "Range") -> "Range":
        return Range(self.low + other.low, self.high + other.high)

    def times(self, other: "Range") -> "Range":
        corners = [x * y if x and y else 0 for x in self for y in other]
        return Range(min(corners), max(corners))


class Ranges:
    """For up to `context` tokens, whose ids and marks are below their `limits`."""

    def __init__(self, context: int, limits: Mapping[Symbol, int] | None = None) -> None:
        self._context, self._limits = context, limits or {}
        self._known: dict[Node, Range] = {}

    def of(self, node: Node) -> Range:
        if node not in self._known:
            self._known[node] = self._derive(node)
        return self._known[node]

    def fit(self, indices: Node, size: int) -> bool:
        low, high = self.of(indices)
        return low >= 0 and high < size

    def _derive(self, node: Node) -> Range:
        if node.fixed:
            blocks = (block for block in evaluate_in_blocks(node, self._context) if block.size)
            return Range.around(*[Range(float(x.min()), float(x.max())) for x in blocks] or [Range(0, 0)])
        if is_truth(node):
            return Range(0, 1)
        match node.op, node.inputs:
            case _ if "float" in node.dtype:
                return Range()
            case "input", _:
                return Range(0, self._limits.get(Symbol(node.attr), MAX_INDEX) - 1)
            case "top_k", [x]:
                return Range(0, size_at(x.shape[-1], 1) - 1)
            case "where", [_, *choices]:
                return Range.around(*map(self.of, choices))
            case "gather" | "embedding", [x, _]:
                return self.of(x)
            case op, inputs if op in LAYOUT_OPS or op == "amax":
                return Range.around(*map(self.of, inputs))
            case "max" | "min", [x, y]:
                return Range(*map(max if node.op == "max" else min, self.of(x), self.of(y)))
            case "abs", [x]:
                return Range(0, self.of(x).magnitude)
            case "add", [x, y]:
                return self.of(x).plus(self.of(y))
            case "mul", [x, y]:
                return self.of(x).times(self.of(y))
            case "pow", [base, exponent]:
                largest = self.of(base).magnitude ** min(self.of(exponent).magnitude, 32)
                return Range(0 if self.of(base).low >= 0 else -largest, largest)
            case "sum", [x]:
                count = size_at(x.shape[node.attr], 1)
                return self.of(x).times(Range(count, count))
            case "pool", [x]:
                return self.of(x).times(Range(1, self._context if node.attr == "sum" else 1))
            case "scan", [x, initial] if _is_running_sum(node.attr):
                return self.of(x).times(Range(1, self._context)).plus(self.of(initial))
            case "scan", inputs if not node.attr.specs:  # It only hands values on, as a shift does.
                return Range.around(*map(self.of, inputs))
        return Range(0, 1) if node.dtype == "bool" else Range()


def _is_running_sum(body: ScanBody) -> bool:
    match body.specs:
        case [MapSpec("add", operands, total)]:
            return set(operands) == {*body.operands, *body.states} and body.next_states == (body.output,) == (total,)
    return False


def inexact_integers(nodes: list[Node], limits: Mapping[Symbol, int], context: int) -> Iterator[Refusal]:
    """`nodes` come after their inputs."""
    ranges = Ranges(context, limits)
    for node in nodes:
        is_arithmetic = node.op in _ARITHMETIC or (node.op == "scan" and _is_running_sum(node.attr))
        if node.fixed or "int" not in node.dtype or not is_arithmetic:
            continue
        if ranges.of(node).magnitude > min(MAX_INDEX, np.iinfo(node.dtype).max):
            yield Refusal("this integer may grow too large to be exact in float32.", node.location)
            return


def counted_length(nodes: list[Node], limit: Limit) -> Limit:
    """The greatest length for which no running sum, such as a position that skips padding, leaves a table."""
    for node, table, ids in lookups(nodes):
        size = table.shape[0]
        if isinstance(size, int) and not ids.fixed and (longest := _longest_fit(ids, size, limit.tokens)):
            cause = Refusal(f"a running sum may count past this table's {size:,} rows.", node.location)
            limit = limit.at_most(longest, cause)
    return limit


def _longest_fit(indices: Node, size: int, context: int) -> int:
    return bisect_left(range(1, context + 1), True, key=lambda length: not Ranges(length).fit(indices, size))
