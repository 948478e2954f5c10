"""Proves what tracing assumed of a loop over experts. Each claim of `holding/routing/claims.py` has a function here."""

from collections import defaultdict
from collections.abc import Callable

import numpy as np

from tensorlift.frontend.canonical import fill_value
from tensorlift.frontend.experts import facts
from tensorlift.frontend.experts.facts import is_never_negative, known_values, origins, sample_shape
from tensorlift.frontend.experts.guards import Guards
from tensorlift.frontend.graph import FOLD_OPS, MAP_OPS, Node, ancestors
from tensorlift.reference.pointwise import apply_map


class _Assumptions:
    """What follows when a test for any rows comes out false. Arrays are samples, with NaN for what is not known."""

    def __init__(self, test: Node) -> None:
        self._zeros: dict[Node, np.ndarray] = {}
        # For a tensor of ids: index + label·i, for each label that the id at that flat index is not.
        self._avoided: dict[Node, list[np.ndarray]] = defaultdict(list)
        self._assume(test, np.ones(sample_shape(test), bool), 0)
        self._oldest = min(node.index for node in (test, *self._zeros, *self._avoided))

    def forget(self) -> None:
        self._zeros.clear()
        self._avoided.clear()

    def _assume(self, node: Node, where: np.ndarray, value: int) -> None:
        root, indices = origins(node)
        node, where = root, np.isin(np.arange(np.prod(sample_shape(root), dtype=int)), indices[where])
        where = where.reshape(sample_shape(node))
        if value == 0:
            self._zeros[node] = where | self._zeros.get(node, False)
        if opposite := facts.negated(node):
            return self._assume(opposite, where, 1 - value)
        if value == 0 and (compared := _compared_ids(node)):
            choice, pairs = compared
            return self._avoided[choice].append(pairs[where])
        match value, node:
            case 1, Node("eq", (x, Node("scalar", (), 0))):
                self._assume(x, where, 0)
            case 0, Node("eq", (x, Node("scalar", (), 0))) if facts.is_truth(x):
                self._assume(x, where, 1)
            case 0, Node("where", (x, Node("scalar", (), chosen), Node("scalar", (), 0))) if chosen != 0:
                self._assume(x, where, 0)
            case (0, Node("lt", (Node("scalar", (), 0), x))) | (1, Node("le", (x, Node("scalar", (), 0)))):
                if is_never_negative(x):
                    self._assume(x, where, 0)
            case (0, Node("le", (Node("scalar", (), 1), x))) | (1, Node("lt", (x, Node("scalar", (), 1)))):
                if is_never_negative(x) and facts.is_whole(x):
                    self._assume(x, where, 0)
            case 0, Node("sum" | "amax", (x,)) if is_never_negative(x):
                self._assume(x, np.broadcast_to(where, sample_shape(x)), 0)

    def __contains__(self, node: object) -> bool:
        """Whether the node is too old for anything to follow about it."""
        return isinstance(node, Node) and node.index < self._oldest

    def is_zero(self, node: Node) -> bool:
        known: dict[Node, np.ndarray] = {}
        for x in ancestors([node], stop_at=self):
            values = self._derive(x, known)
            if x in self._zeros:
                values = np.where(self._zeros[x], 0.0, np.nan if values is None else values)
            if values is not None and not np.isnan(values).all():
                known[x] = np.broadcast_to(values, sample_shape(x))
        return node in known and not known[node].any()

    def _derive(self, node: Node, known: dict[Node, np.ndarray]) -> np.ndarray | None:
        if node.op == "scalar":
            return np.array(node.attr)
        if compared := _compared_ids(node):
            choice, pairs = compared
            avoided = np.isin(pairs, np.concatenate([[], *self._avoided.get(choice, ())]))
            return np.where(avoided | (pairs.imag >= (facts.candidates(choice) or np.inf)), 0.0, np.nan)
        if not any(x in known for x in node.inputs):
            return None
        operands = [known.get(x, np.array(np.nan)) for x in node.inputs]
        match node.op, operands:
            case "where", [condition, chosen, otherwise]:
                return np.where(np.isnan(condition), np.nan, np.where(condition != 0, chosen, otherwise))
            case op, [x, y] if op == "mul" or (op == "min" and all(map(is_never_negative, node.inputs))):
                return np.where((x == 0) | (y == 0), 0.0, apply_map(op, x, y))
            case op, _ if op in MAP_OPS:
                return np.where(np.isnan(sum(0 * x for x in operands)), np.nan, apply_map(op, *operands))
            case op, [x] if op in FOLD_OPS:
                return np.where(x.any(node.attr, keepdims=True), np.nan, 0.0)
            case "matmul", [x, _] if x.ndim:
                return np.where(x.any(-1, keepdims=True), np.nan, 0.0)
            case _, [x] if facts.only_moves(node):
                return facts.moved(node, x)
        return None

    def are_equal(self, new: Node, old: Node) -> bool:
        match new:
            case _ if new is old:
                return True
            case Node("add", (x, y)):
                for kept, added in (x, y), (y, x):
                    if kept.index >= old.index and self.are_equal(kept, old) and self.is_zero(added):
                        return True
            case Node("where", (mask, _, kept)) if self.are_equal(kept, old) and self.is_zero(mask):
                return True
            case Node("reshape", (x,)) if old.op == "reshape" and old.only_input.shape == x.shape:
                return self.are_equal(x, old.only_input)
        return fill_value(old) == 0 and self.is_zero(new)


def _compared_ids(node: Node) -> tuple[Node, np.ndarray] | None:
    """For `ids == labels`: the tensor that the ids are from, and for each element index + label·i."""
    for ids, labels in (node.inputs, node.inputs[::-1]) if node.op == "eq" else ():
        if labels.fixed and facts.candidates(ids) and (values := known_values(labels)) is not None:
            choice, indices = origins(ids)
            return choice, indices + 1j * values
    return None


def unchanged(new: Node, old: Node, test: Node) -> bool:
    """The two are equal whenever the test is false."""
    return new.shape == old.shape and _Assumptions(test).are_equal(new, old)


def never(test: Node) -> bool:
    assumptions = _Assumptions(test)
    assumptions.forget()
    return assumptions.is_zero(test)


def same(first: Node, second: Node) -> bool:
    """Two masks of one shape are equal."""
    (root, indices), (other_root, other_indices) = origins(first), origins(second)
    if (compared := _compared_ids(root)) and (other := _compared_ids(other_root)):
        return compared[0] is other[0] and np.array_equal(compared[1].flat[indices], other[1].flat[other_indices])
    return facts.same_elements(first, second)


def once(mask: Node) -> bool:
    """At most one element along the last axis is true."""
    guard = mask.graph.facts.setdefault(Guards, Guards()).of_zero(mask)
    if guard is None or guard.slots != 1 or guard.labels.shape[-1] != 1:
        return False
    return guard.ids.shape[-1] == mask.shape[-1] and facts.are_distinct(guard.ids, -1)


def tally(counts: Node, ids: Node) -> bool:
    """counts[e] is how many of the ids are e, and no id lies beyond the counts."""
    node, targets = counts, np.arange(sample_shape(counts)[0])
    if (facts.candidates(ids) or np.inf) > len(targets):
        return False
    # Walks back to the comparison, with the count that each element is added to.
    while not (compared := _compared_ids(node)):
        match node:
            case Node("reshape", (x,)):
                targets = targets.reshape(sample_shape(x))
            case Node("permute", (x,), axes):
                targets = targets.transpose(np.argsort(axes))
            case Node("sum", (x,)):
                targets = np.broadcast_to(targets, sample_shape(x))
            case Node("amax", (x,), axis) if axis == x.rank - 1 and once(x):
                targets = np.broadcast_to(targets, sample_shape(x))
            case Node("where", (x, Node("scalar", (), 1), Node("scalar", (), 0))) if facts.is_truth(x):
                pass
            case _:
                return False
        node = x
    (choice, pairs), (own_choice, indices) = compared, origins(ids)
    wanted = indices.reshape(-1, 1) + 1j * np.arange(sample_shape(counts)[0])
    is_complete = choice is own_choice and np.array_equal(np.sort(pairs, None), np.sort(wanted, None))
    return is_complete and np.array_equal(pairs.imag, targets)


PROOFS: dict[str, Callable[..., bool]] = {x.__name__: x for x in (unchanged, never, same, once, tally)}
