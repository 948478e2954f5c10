"""Follows `ids == expert` through the graph, to learn what a value is for a token that did not choose its expert."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tensorlift.frontend import ops
from tensorlift.frontend.experts.facts import candidates, is_never_negative, known_values, only_moves
from tensorlift.frontend.graph import FOLD_OPS, LAYOUT_OPS, MAP_OPS, Node, ancestors
from tensorlift.frontend.reshapes import regrouped
from tensorlift.reference.pointwise import apply_map
from tensorlift.specs import shape_at, token_axes


class Guard(NamedTuple):
    """An element of the guarded node is `value` unless one of its `ids` equals its label.

    `labels` broadcasts against the node, and so does `ids` after a first axis of slots.
    """

    ids: Node
    labels: np.ndarray
    value: float

    @property
    def slots(self) -> int:
        return shape_at(self.ids.shape, 1)[0]

    def ranked(self, rank: int) -> "Guard":
        ones = (1,) * (rank - self.labels.ndim)
        ids = ops.reshape(self.ids, (self.slots, *ones, *self.ids.shape[1:]))
        return Guard(ids, self.labels.reshape(ones + self.labels.shape), self.value)

    def tests_as(self, other: "Guard") -> bool:
        return self.ids is other.ids and np.array_equal(self.labels, other.labels)


class Guards:
    def __init__(self) -> None:
        self._known: dict[Node, Guard | None] = {}
        self._gates: dict[Node, Node] = {}

    def of(self, node: Node) -> Guard | None:
        if node not in self._known:
            for x in ancestors([node], stop_at=self._known):
                if x not in self._known:
                    self._known[x] = self._derive(x)
                    self._note_gate(x)
        return self._known[node]

    def of_zero(self, node: Node) -> Guard | None:
        guard = self.of(node)
        return guard if guard and guard.value == 0 else None

    def ids_behind(self, node: Node) -> Node | None:
        """For a mask or a weight that is made from a comparison of ids, whether or not its value is known."""
        self.of(node)
        return self._gates.get(node)

    def _note_gate(self, node: Node) -> None:
        if node.op == "eq" and (guard := self._known[node]):
            self._gates[node] = guard.ids
        elif node.op in MAP_OPS or node.op in FOLD_OPS or node.op in LAYOUT_OPS:
            for x in node.inputs:
                # A map that spreads a gate over a token's channels has used it up.
                if x in self._gates and (node.op not in MAP_OPS or x.shape == node.shape):
                    self._gates[node] = self._gates[x]

    def _derive(self, node: Node) -> Guard | None:
        guards = [self._known[x] for x in node.inputs]
        if not any(guards):
            return _comparison(node) if node.op == "eq" else None
        if 0 in node.shape:
            return None
        if node.op in MAP_OPS:
            return _through_map(node, [guard and guard.ranked(node.rank) for guard in guards])
        if node.op == "concat":
            return _through_concat(node, guards)
        match guards[0]:
            case Guard() as guard if node.op in FOLD_OPS:
                return _through_fold(node, guard)
            case Guard() as guard if only_moves(node):
                return _through_layout(node, guard)
            case Guard(ids, labels, 0) as guard if node.op == "matmul" and ids.shape[-1] == labels.shape[-1] == 1:
                return guard.ranked(node.rank)
        return None


def _comparison(node: Node) -> Guard | None:
    for ids, labels in node.inputs, node.inputs[::-1]:
        if labels.fixed and candidates(ids) and (values := known_values(labels)) is not None:
            values = values.reshape((1,) * (node.rank - values.ndim) + values.shape)
            return Guard(ops.reshape(ids, (1,) * (1 + node.rank - ids.rank) + ids.shape), values, 0.0)
    return None


def _through_map(node: Node, guards: Sequence[Guard | None]) -> Guard | None:
    # With fewer slots, fewer experts have to run.
    for guard in sorted(filter(None, guards), key=lambda guard: guard.slots):
        values = [
            x.attr if x.op == "scalar" else own.value if own and own.tests_as(guard) else None
            for x, own in zip(node.inputs, guards, strict=True)
        ]
        match node.op, values:
            case "where", [condition, chosen, otherwise] if condition is not None:
                value = chosen if condition else otherwise
            case "mul", _ if 0 in values:
                value = 0.0
            case "min", _ if 0 in values and all(map(is_never_negative, node.inputs)):
                value = 0.0
            case _:
                known = [x for x in values if x is not None]
                value = float(apply_map(node.op, *known)) if known == values else None
        if value is not None:
            return guard._replace(value=value)
    return None


def _through_fold(node: Node, guard: Guard) -> Guard | None:
    axis, (ids, labels, value) = node.attr, guard
    size = node.only_input.shape[axis]
    if not isinstance(size, int) or labels.shape[axis] != 1:
        return None
    if ids.shape[1 + axis] != 1:
        if guard.slots != 1:
            return None
        ids = ops.transpose(ids, 0, 1 + axis)
    return Guard(ids, labels, value * size if node.op == "sum" else value)


def _through_layout(node: Node, guard: Guard) -> Guard | None:
    (ids, labels, value), source = guard, node.only_input
    match node.op, node.attr:
        case "expand", _:
            return guard.ranked(node.rank)
        case "permute", axes:
            return Guard(ops.permute(ids, (0, *(1 + axis for axis in axes))), labels.transpose(axes), value)
        case "reshape", _:
            expanded, reshaped = map(tuple, regrouped(labels.shape, source.shape, node.shape))
            if token_axes(expanded):
                return None
            labels = np.broadcast_to(labels, shape_at(expanded, 0)).reshape(shape_at(reshaped, 0))
            expanded, reshaped = map(tuple, regrouped(ids.shape[1:], source.shape, node.shape))
            return Guard(
                ops.reshape(ops.expand(ids, (guard.slots, *expanded)), (guard.slots, *reshaped)), labels, value
            )
        case "slice", (axis, start, step):
            kept = list(range(start, start + step * shape_at(node.shape, 0)[axis], step))
        case _, (axis, kept):
            pass
    ids = ids if ids.shape[1 + axis] == 1 else ops.take(ids, 1 + axis, kept)
    return Guard(ids, labels if labels.shape[axis] == 1 else labels.take(kept, axis), value)


def _through_concat(node: Node, guards: Sequence[Guard | None]) -> Guard | None:
    """As when the terms of a loop are stacked."""
    axis, known = node.attr, list(filter(None, guards))
    forms = {(ids, labels.shape, value) for ids, labels, value in known}
    if len(known) < len(guards) or len(forms) > 1 or any(x.shape[axis] != 1 for x in node.inputs):
        return None
    return known[0]._replace(labels=np.concatenate([guard.labels for guard in known], axis))
