"""Turns the same computation on several sets of weights into one computation on stacked weights."""

from collections.abc import Hashable, Sequence

from tensorlift.frontend import ops
from tensorlift.frontend.graph import COMMUTATIVE_OPS, FOLD_OPS, MAP_OPS, Node, ancestors, apply
from tensorlift.specs import token_axes


class Stacker:
    def __init__(self) -> None:
        self._forms: dict[Node, int] = {}
        self._numbers: dict[Hashable, int] = {}
        self._stacks: dict[tuple[Node, ...], Node] = {}

    def form(self, node: Node) -> int:
        """Equal for nodes that differ only in their leaves, and in where their slices start."""
        if node not in self._forms:
            for x in ancestors([node], stop_at=self._forms):
                if x not in self._forms:
                    attr = x.attr if x.op in FOLD_OPS or x.op in ("permute", "concat") else None
                    key = x.op, x.shape, attr, *(self._forms[operand] for operand in self._operands(x))
                    self._forms[x] = self._numbers.setdefault(key, len(self._numbers))
        return self._forms[node]

    def _operands(self, node: Node) -> Sequence[Node]:
        """Canonical order goes by age, and the first pass of a loop is the one that makes what all passes share."""
        return sorted(node.inputs, key=self.form) if node.op in COMMUTATIVE_OPS else node.inputs

    def stack(self, nodes: Sequence[Node]) -> Node:
        """[len(nodes), *shape]. Where they are not alike, that is a plain concatenation."""
        return ops.expand(self._stack(tuple(nodes)), (len(nodes), *nodes[0].shape))

    def _stack(self, nodes: tuple[Node, ...]) -> Node:
        """The first axis has size 1 if the nodes are all the same one."""
        if len(set(nodes)) == 1:
            return ops.unsqueeze(nodes[0], 0)
        if nodes not in self._stacks:
            joint = _as_one_slice(nodes) or self._batched(nodes)
            self._stacks[nodes] = joint or ops.concat([ops.unsqueeze(node, 0) for node in nodes], 0)
        return self._stacks[nodes]

    def _batched(self, nodes: tuple[Node, ...]) -> Node | None:
        first, count = nodes[0], len(nodes)
        if not first.inputs or len({(self.form(node), node.attr) for node in nodes}) > 1:
            return None
        columns = list(zip(*map(self._operands, nodes), strict=True))
        stacks = [self._stack(column) for column in columns]
        first.graph.location, first.graph.dtype = first.location, first.dtype
        # What all share is left to broadcasting, so that rules still know a scalar or a matrix when they see it.
        operands = [
            column[0] if x.shape[0] == 1 else ops.reshape(x, (count, *[1] * (1 + first.rank - x.rank), *x.shape[1:]))
            for column, x in zip(columns, stacks, strict=True)
            if first.op in MAP_OPS or first.op in ("matmul", "expand")
        ]
        match first.op, first.attr, stacks:
            case op, _, _ if op in MAP_OPS:
                return apply(op, *operands)
            case "matmul", _, _:
                return operands[0] @ operands[1]
            case "expand", _, _:
                return ops.expand(operands[0], (count, *first.shape))
            case op, axis, [x] if op in FOLD_OPS:
                return ops.fold(op, x, 1 + axis)
            case "reshape", _, [x]:
                return ops.reshape(x, (count, *first.shape))
            case "permute", axes, [x]:
                return ops.permute(x, (0, *(1 + axis for axis in axes)))
            case "slice", (axis, start, step), [x]:
                return ops.narrow(x, 1 + axis, start, first.shape[axis], step)
            case "take", (axis, indices), [x]:
                return ops.take(x, 1 + axis, indices)
            case "concat", axis, parts:
                return ops.concat([ops.expand(x, (count, *x.shape[1:])) for x in parts], 1 + axis)
        return None


def _as_one_slice(nodes: tuple[Node, ...]) -> Node | None:
    """cube[0], cube[1] and so on, stacked, are the cube."""
    first = nodes[0]
    if any((node.op, node.inputs, node.shape) != ("slice", first.inputs, first.shape) for node in nodes):
        return None
    (axis, start, _), source = first.attr, first.only_input
    size = first.shape[axis]
    if not isinstance(size, int) or axis in token_axes(source.shape):
        return None
    if any(node.attr != (axis, start + place * size, 1) for place, node in enumerate(nodes)):
        return None
    whole = ops.narrow(source, axis, start, len(nodes) * size)
    split = ops.reshape(whole, (*first.shape[:axis], len(nodes), *first.shape[axis:]))
    return ops.permute(split, (axis, *(other for other in range(split.rank) if other != axis)))
