"""Moves a choice among experts from their results down to their weights."""

import numpy as np

from tensorlift.frontend import ops
from tensorlift.frontend.experts import facts
from tensorlift.frontend.experts.facts import known_values, same_elements
from tensorlift.frontend.experts.guards import Guards
from tensorlift.frontend.experts.stacking import Stacker
from tensorlift.frontend.graph import FOLD_OPS, MAP_OPS, Node, ancestors, apply, broadcast
from tensorlift.frontend.reshapes import ranked, regrouped, regrouped_axis
from tensorlift.specs import token_axes


class Dense(Exception):
    """Says why every expert has to run."""


class Picker:
    """`routing` is what the choice itself was computed from, so that any other product is an expert's."""

    def __init__(self, guards: Guards, stacker: Stacker, routing: set[Node]) -> None:
        self._guards, self._stacker, self._routing = guards, stacker, routing
        self._picked: dict[tuple[Node, int, Node], Node] = {}

    def runs_experts(self, node: Node) -> bool:
        return any(x.op == "matmul" and x not in self._routing for x in ancestors([node], stop_at=self._routing))

    def pick(self, node: Node, axis: int, ids: Node) -> Node:
        """The node's elements at `ids` along the axis. On the other axes, the ids broadcast against it."""
        if axis < ids.rank - node.rank or node.shape[axis - ids.rank] == 1:
            return node
        key = node, axis, ids
        if key not in self._picked:
            node = ranked(node, ids.rank)
            shape = broadcast(tuple(ops.resized(node, axis, 1)), ids.shape)
            self._picked[key] = ops.expand(self._pick(node, axis, ids), shape)
        return self._picked[key]

    def _pick(self, node: Node, axis: int, ids: Node) -> Node:
        rows = [other for other, size in enumerate(ids.shape) if size != 1 and other != axis]
        shared = [other for other in rows if node.shape[other] == 1]
        if shared == rows and not token_axes(node.shape):
            return _looked_up(node, axis, ids)
        if len(shared) == 1 and ids.shape[axis] == 1:
            # An expert's result is the same for all of a token's slots, so the slots can take the experts' axis.
            return ops.transpose(self.pick(node, axis, ops.transpose(ids, axis, *shared)), axis, *shared)
        is_score = all(size == 1 or other in (axis, *rows) for other, size in enumerate(node.shape))
        runs_experts = self.runs_experts(node)
        if is_score and not runs_experts and not self._guards.of(node):
            return _gathered(node, axis, ids)
        if not shared and (pushed := self._pushed(node, axis, ids)):
            return pushed
        if runs_experts and not (is_score and node.op == "matmul"):
            unlike = node.op == "concat" and node.attr == axis
            raise Dense("they are not all alike" if unlike else f"their `{node.op}` does not keep them apart")
        return _gathered(node, axis, ids)

    def _pushed(self, node: Node, axis: int, ids: Node) -> Node | None:
        """The node's op on its picked operands, if it treats each expert and each row on its own."""
        if node.op == "reshape":
            return self._through_reshape(node, axis, ids)
        if node.op == "permute":
            inverse = np.argsort(node.attr).tolist()
            return ops.permute(self.pick(node.only_input, node.attr[axis], ops.permute(ids, inverse)), node.attr)
        if node.op == "matmul":
            return self._through_product(node, axis, ids)
        if node.op == "concat" and node.attr == axis:
            return self._through_stack(node, axis, ids)
        if node.op in FOLD_OPS or node.op in ("slice", "take", "concat"):
            along = node.attr[0] if node.op in ("slice", "take") else node.attr
            if along == axis or ids.shape[along] != 1:
                return None
        elif node.op not in MAP_OPS and node.op != "expand":
            return None
        operands = [self.pick(x, axis, ids) for x in node.inputs]
        node.graph.location, node.graph.dtype = node.location, node.dtype
        match node.op, [x.only_input if x.op == "expand" else x for x in operands]:
            case "expand", [x]:
                return x
            case "eq", _ if same_elements(*operands):
                return node.graph.lift(1)
            case "where", [Node("scalar", (), 1), chosen, _]:
                return chosen
            case op, _ if op in MAP_OPS:
                return apply(op, *operands)
        return node.graph.node(node.op, operands, ops.resized(node, axis, ids.shape[axis]), node.attr)

    def _through_reshape(self, node: Node, axis: int, ids: Node) -> Node | None:
        source, slots = node.only_input, ids.shape[axis]
        if (own_axis := regrouped_axis(axis, node.shape, source.shape)) is None:
            return None
        expanded, reshaped = regrouped(ops.resized(ids, axis, 1), node.shape, source.shape)
        expanded[axis] = reshaped[own_axis] = slots
        picked = self.pick(source, own_axis, ops.reshape(ops.expand(ids, expanded), reshaped))
        return ops.reshape(picked, ops.resized(node, axis, slots))

    def _through_stack(self, node: Node, axis: int, ids: Node) -> Node | None:
        if len(node.inputs) != node.shape[axis] or len(set(map(self._stacker.form, node.inputs))) > 1:
            return None
        stack = self._stacker.stack(node.inputs)
        behind = facts.source(stack)
        # Stacking gives a concatenation back if it can do no better.
        if behind.op == "concat" and len(behind.inputs) == len(node.inputs) and behind.attr == 0:
            return None
        return self.pick(ops.reshape(ops.transpose(stack, 0, 1 + axis), node.shape), axis, ids)

    def _through_product(self, node: Node, axis: int, ids: Node) -> Node | None:
        x, weight = node.inputs
        last = node.rank - 1
        if axis == last or ids.shape[last] != 1 or token_axes(weight.shape):
            return None
        if weight.rank == 2:
            rows = self.pick(x, axis, ids)
            node.graph.location, node.graph.dtype = node.location, node.dtype
            return rows @ weight
        weight = ranked(weight, node.rank)
        if axis == last - 1 or any(size != 1 and other != axis for other, size in enumerate(weight.shape[:-2])):
            return None
        rows = self.pick(x, axis, ids)
        node.graph.location, node.graph.dtype = node.location, node.dtype
        if weight.shape[axis] == 1:
            return rows @ ops.reshape(weight, weight.shape[-2:])
        return times_chosen(rows, ops.reshape(weight, (weight.shape[axis], *weight.shape[-2:])), ids)


def times_chosen(rows: Node, cube: Node, ids: Node) -> Node:
    """Each of rows [..., I] times the matrix of cube [E, I, O] that ids [..., 1] choose, as the rule reads it."""
    batch = broadcast(rows.shape[:-1], ids.shape[:-1])
    matrices = ops.embedding(cube, ops.expand(ops.reshape(ids, ids.shape[:-1]), batch))
    product = ops.unsqueeze(ops.expand(rows, (*batch, rows.shape[-1])), -2) @ matrices
    return ops.reshape(product, (*batch, cube.shape[-1]))


def _looked_up(node: Node, axis: int, ids: Node) -> Node:
    """For a bias or a scale of each expert's own, or its number."""
    own = [other for other, size in enumerate(node.shape) if size != 1 and other != axis]
    if not own and (values := known_values(node)) is not None and (values.ravel() == np.arange(values.size)).all():
        return ids
    rest = [other for other in range(node.rank) if other not in own]
    table = ops.reshape(ops.permute(node, rest + own), [node.shape[other] for other in (axis, *own)])
    node.graph.dtype = node.dtype
    rows = ops.embedding(table, ops.reshape(ids, [ids.shape[other] for other in rest]))
    return ops.permute(rows, np.argsort(rest + own).tolist())


def _gathered(node: Node, axis: int, ids: Node) -> Node:
    x, ids = ops.transpose(node, axis, -1), ops.transpose(ids, axis, -1)
    batch = broadcast(x.shape[:-1], ids.shape[:-1])
    x, ids = (ops.expand(operand, (*batch, operand.shape[-1])) for operand in (x, ids))
    node.graph.dtype = node.dtype
    return ops.transpose(node.graph.node("gather", (x, ids), ids.shape), axis, -1)
