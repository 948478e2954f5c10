"""The graph that rules read: a few primitive ops, in which equal expressions are one node.

| op                                            | attr                                  |
|-----------------------------------------------|---------------------------------------|
| input, parameter, result, variable            | a name                                |
| constant                                      | a `Constant`                          |
| scalar                                        | its value                             |
| any map op                                    |                                       |
| sum, amax                                     | the axis, which keeps size 1          |
| matmul, embedding, reshape, expand            |                                       |
| permute, slice, take, concat                  | as in the layout specs                |
| conv                                          | the padding before the first token    |
| top_k, gather, gated_delta                    | as in their specs                     |
| pool                                          | its spec's op                         |
| scan                                          | its `ScanBody`                        |
| score_bias                                    | a `BiasForm`                          |
| unlowered                                     | an `Unlowered`                        |
"""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable, Iterable
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, NamedTuple, get_args

from tensorlift.specs import Mask, Shape, Size
from tensorlift.specs.generic import FoldOp, MapOp

MAP_OPS = frozenset(get_args(MapOp))
FOLD_OPS = frozenset(get_args(FoldOp))
COMMUTATIVE_OPS = frozenset({"add", "mul", "max", "min"})
LAYOUT_OPS = frozenset({"reshape", "expand", "permute", "slice", "take", "concat"})


class Unlowered(NamedTuple):
    op: str
    reason: str | None  # None where an earlier op is to blame
    identity: Hashable


class BiasForm(NamedTuple):
    """The fields of an AttentionSpec that say what a `score_bias` node adds. `names` are those of its inputs."""

    mask: Mask
    names: tuple[str, ...]
    padding: tuple[int, ...]
    buckets: tuple[int, ...]


@dataclass(eq=False, repr=False, slots=True)
class Node:
    op: str
    inputs: tuple[Node, ...]
    attr: Any
    shape: Shape
    dtype: str
    location: str
    graph: Graph
    index: int
    fixed: bool  # depends on neither inputs nor parameters
    pooled: bool  # depends on a pool, so it differs from text to text even without a token axis

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def only_input(self) -> Node:
        (x,) = self.inputs
        return x

    def __repr__(self) -> str:
        return f"%{self.index}={self.op}{list(self.shape)}"

    def __add__(self, other: Operand) -> Node:
        return apply("add", self, other)

    def __mul__(self, other: Operand) -> Node:
        return apply("mul", self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Node:
        return self * -1

    def __sub__(self, other: Operand) -> Node:
        return self + -other

    def __rsub__(self, other: Operand) -> Node:
        return -self + other

    def __pow__(self, exponent: Operand) -> Node:
        return apply("pow", self, exponent)

    def __truediv__(self, other: Operand) -> Node:
        return self * self.graph.lift(other) ** -1

    def __rtruediv__(self, other: Operand) -> Node:
        return self**-1 * other

    def __matmul__(self, other: Node) -> Node:
        batch = broadcast(self.shape[:-2], other.shape[:-2])
        return self.graph.node("matmul", (self, other), (*batch, *self.shape[-2:-1], *other.shape[-1:]))


Operand = Node | float


class Graph:
    """Makes nodes. `simplify` gives a node's canonical form, or None if it is canonical already.

    An encoder's graph sees all of a text at once, so it may look ahead and pool.
    """

    def __init__(self, simplify: Callable[[Node], Node | None], is_encoder: bool = False) -> None:
        self._simplify, self.is_encoder = simplify, is_encoder
        self._nodes: dict[Hashable, Node] = {}
        self._made = 0
        # What rules have worked out about nodes. It goes when the graph does.
        self.facts: dict[Hashable, Any] = {}
        # What new nodes are stamped with.
        self.location = ""
        self.dtype = "float32"

    def node(self, op: str, inputs: Iterable[Node], shape: Iterable[Size], attr: Hashable = None) -> Node:
        inputs, shape = tuple(inputs), tuple(shape)
        key = (op, inputs, attr, shape)
        if key not in self._nodes:
            self._made += 1
            fixed = all(x.fixed for x in inputs) if inputs else op in ("scalar", "constant")
            fixed &= op not in ("unlowered", "scan", "pool")
            pooled = op == "pool" or any(x.pooled for x in inputs)
            dtype = next(x.dtype for x in inputs) if op in LAYOUT_OPS else self.dtype
            node = Node(op, inputs, attr, shape, dtype, self.location, self, self._made, fixed, pooled)
            self._nodes[key] = self._simplify(node) or node
        return self._nodes[key]

    def lift(self, value: Operand) -> Node:
        return value if isinstance(value, Node) else self.node("scalar", (), (), float(value))


def broadcast(*shapes: Shape) -> Shape:
    columns = zip_longest(*(reversed(shape) for shape in shapes), fillvalue=1)
    return tuple(next((size for size in sizes if size != 1), 1) for sizes in columns)[::-1]


def apply(op: str, *operands: Operand) -> Node:
    """A pointwise op. At least one operand is a node."""
    graph = next(operand.graph for operand in operands if isinstance(operand, Node))
    inputs = [graph.lift(operand) for operand in operands]
    return graph.node(op, inputs, broadcast(*(x.shape for x in inputs)))


def lookups(nodes: Iterable[Node]) -> list[tuple[Node, ...]]:
    """Each embedding among the nodes, with its table and its ids."""
    return [(node, *node.inputs) for node in nodes if node.op == "embedding"]


def ancestors(roots: Iterable[Node], stop_at: Container[Node] = ()) -> list[Node]:
    """The roots and all that they read, inputs first. Nodes in `stop_at` are listed, but not looked into."""
    seen = set(roots)
    pending = list(seen)
    while pending:
        node = pending.pop()
        fresh = set() if node in stop_at else set(node.inputs) - seen
        seen |= fresh
        pending += fresh
    return sorted(seen, key=lambda node: node.index)
