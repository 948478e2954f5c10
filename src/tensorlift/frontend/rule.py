"""What a rule is written with."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import numpy as np

from tensorlift import specs
from tensorlift.frontend import ops
from tensorlift.frontend.graph import FOLD_OPS, MAP_OPS, Node
from tensorlift.frontend.matcher import Bindings
from tensorlift.specs import Epsilon, Size, Spec, Symbol, product


class NearMiss(Exception):
    """The code resembles the rule's idiom, and is not that idiom for the given reason."""


class NoMatch(Exception):
    """The pattern fits by accident, which is not worth a word to the user."""


@dataclass
class Match:
    """One way in which `node` fits a pattern, and the spec's operands as the rule names them."""

    node: Node
    pattern: Node
    bindings: Bindings
    context: int
    operands: dict[Symbol, Node] = field(default_factory=dict)
    # The spec's output, and the matched node in terms of that output.
    result: Node | None = None
    replacement: Node | None = None
    # Where the match ends: the probe computes both the matched code and the operands from here on.
    edge: list[Node] = field(default_factory=list)

    def __contains__(self, variable: Node) -> bool:
        return variable in self.bindings

    def __getitem__(self, variable: Node) -> Node:
        return self.bindings[variable]

    def constant(self, variable: Node, default: float) -> float:
        return self[variable].attr if variable in self else default

    def epsilon(self, variable: Node) -> Epsilon:
        value = self.constant(variable, 0.0)
        if not 0 <= value < np.inf:
            raise NearMiss(f"eps is {value}")
        return Epsilon(value)

    def operand(self, node: Node, *made_from: Node) -> Symbol:
        """Names an operand of the spec. One that the rule derived names the nodes that it was made from."""
        self.edge += made_from or (node,)
        self.operands[symbol_of(node)] = node
        return symbol_of(node)

    def output(self, like: Node | None = None, restore: Callable[[Node], Node] = lambda y: y) -> Symbol:
        """Names the spec's output. If it is shaped `like` another node, `restore` makes the matched node of it."""
        shape = (like or self.node).shape
        self.result = self.node.graph.node("result", (), shape, self.node.index)
        self.replacement = restore(self.result)
        return symbol_of(self.result)

    @property
    def axis(self) -> int:
        """The axis of the match's folds, counted from the end."""
        axes = {node.attr - node.rank for pattern, node in self.bindings.items() if pattern.op in FOLD_OPS}
        if len(axes) > 1:
            raise NearMiss("its reductions run along different axes")
        return axes.pop()

    def row_view(self, variable: Node) -> tuple[Symbol, Symbol, Size, int]:
        """The input, the output, and the rows and columns of an idiom that works along the folds' axis."""
        x, axis = self[variable], self.axis
        rows = ops.transpose(x, axis, -1)
        cols = rows.shape[-1]
        if x.shape != self.node.shape or not isinstance(cols, int):
            raise NoMatch
        try:
            count = product(rows.shape[:-1])
        except ValueError:
            raise NoMatch from None
        return self.operand(rows, x), self.output(rows, lambda y: ops.transpose(y, axis, -1)), count, cols

    def per_column(self, variable: Node) -> Symbol | None:
        """An optional weight or bias, which must vary along the folds' axis and no other."""
        if variable not in self:
            return None
        vector, cols = self[variable], self.node.shape[self.axis]
        expected = (1,) * (vector.rank + self.axis) + (cols,) + (1,) * (-self.axis - 1)
        if vector.shape != expected or vector.pooled:
            raise NoMatch
        return self.operand(ops.reshape(vector, (cols,)), vector)


class Rule(NamedTuple):
    nearest: str
    idiom: str
    patterns: tuple[Node, ...]
    build: Callable[[Match], Spec]


def rule(nearest: str, idiom: str, *patterns: Node) -> Callable[[Callable[[Match], Spec]], Rule]:
    """`nearest` names the spec and `idiom` completes "not …" in a refusal. Earlier patterns take precedence."""
    return lambda build: Rule(nearest, idiom, patterns, build)


def near_miss(like: Rule, reason: str, *patterns: Node) -> Rule:
    """A form that users mistake for an idiom."""

    def refuse(match: Match) -> NoReturn:
        raise NearMiss(reason)

    return like._replace(patterns=patterns, build=refuse)


def symbol_of(node: Node) -> Symbol:
    return Symbol(node.attr if node.op in ("input", "parameter") else f"%{node.index}")


_GENERIC: dict[str, Callable[..., Spec]] = {
    "reshape": specs.ReshapeSpec,
    "expand": specs.ExpandSpec,
    "permute": specs.PermuteSpec,
    "slice": specs.SliceSpec,
    "take": specs.TakeSpec,
    "top_k": specs.TopKSpec,
    "gather": specs.GatherSpec,
    "gated_delta": specs.GatedDeltaSpec,
}


def generic_spec(node: Node) -> Spec:
    """For a node that no rule has taken."""
    inputs, y = tuple(map(symbol_of, node.inputs)), symbol_of(node)
    op: Any = node.op
    if op in MAP_OPS:
        # JSON has no infinity, so such a scalar is a constant tensor.
        inline = (x.attr if x.op == "scalar" and np.isfinite(x.attr) else symbol_of(x) for x in node.inputs)
        return specs.MapSpec(op, tuple(inline), y)
    if op in FOLD_OPS:
        return specs.FoldSpec(op, symbol_of(node.only_input), y)
    if op == "pool":
        return specs.PoolSpec(node.attr, symbol_of(node.only_input), y)
    if op == "concat":
        return specs.ConcatSpec(inputs, y, node.attr)
    if op == "scan":
        operands = len(node.attr.operands)
        return specs.ScanSpec(inputs[:operands], inputs[operands:], y, node.attr)
    if op in _GENERIC:
        options = node.attr if op in ("slice", "take") else () if node.attr is None else (node.attr,)
        return _GENERIC[op](*inputs, y, *options)
    return specs.UnloweredSpec(node.attr.op if op == "unlowered" else op, inputs, y)


def same_in_float32(x: float, y: float) -> bool:
    with np.errstate(over="ignore"):
        return bool(np.float32(x) == np.float32(y))
