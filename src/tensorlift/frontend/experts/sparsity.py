"""Finds where the results of all experts are combined, and combines those of the chosen ones instead."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from functools import reduce

import numpy as np

from tensorlift.frontend import ops
from tensorlift.frontend.experts.facts import are_distinct, candidates, source
from tensorlift.frontend.experts.guards import Guard, Guards
from tensorlift.frontend.experts.picking import Dense, Picker
from tensorlift.frontend.experts.stacking import Stacker
from tensorlift.frontend.graph import Node, ancestors, apply
from tensorlift.frontend.reshapes import ranked, regrouped_axis
from tensorlift.specs import Refusal, token_axes

# In a graph's facts, with a mask that stands for a selection of rows.
SELECTS = "selects rows"
_UNPROVEN = "their results are not provably dropped unless a top k or an argmax chose them"
_ADVICE = "Give all experts one shape, and add up each one's result under the mask `ids == expert`."


class Sparsifier:
    def __init__(self) -> None:
        self._guards, self._stacker = Guards(), Stacker()
        self._pickers: dict[Node, Picker] = {}
        self._given_up: set[Node] = set()
        self._reasons: dict[Picker, str] = {}

    def rewritten(self, node: Node) -> Node | None:
        """An equal node in which only chosen experts run, if this one combines the results of all."""
        result = None
        with suppress(Dense):
            match node:
                case Node("add"):
                    result = self._sum_of_terms(node)
                case Node("where"):
                    result = self._assignments(node)
                case Node("sum", (x,), axis):
                    result = self._attempt(x, lambda: self._summed(x, axis))
                case Node("matmul", (gates, results)) if token_axes(results.shape[:-2]):
                    terms = ops.unsqueeze(gates, -1) * ops.unsqueeze(results, -3)
                    total = self._attempt(terms, lambda: self._summed(terms, terms.rank - 2))
                    result = total and ops.reshape(total, node.shape)
                case Node("gather", (x, Node("expand", (ids,)))) if candidates(ids) == x.shape[-1]:
                    result = self._picked(x, ranked(ids, x.rank))
        return result and ops.expand(result, node.shape)

    def notice(self, node: Node) -> Refusal | None:
        """For a node that goes into the Program as it is: whether it masks what an expert computes for all tokens."""
        match node:
            case Node("matmul", (rows, weight)) if not token_axes(weight.shape):
                gated = (ids for ids, _ in self._gated(source(rows)) if candidates(ids))
                picker = next(map(self._picker, gated), None)
            case Node("gather", (results, Node("expand") as ids)) if candidates(ids):
                picker = self._picker(ids) if self._picker(ids).runs_experts(results) else None
            case _:
                gated = (ids for ids, value in self._gated(node) if self._picker(ids).runs_experts(value))
                picker = next(map(self._picker, gated), None)
        if picker is None:
            return None
        reason = f"these experts run on every token, chosen or not: {self._reasons.get(picker, _UNPROVEN)}."
        return Refusal(reason, node.location, "ExpertLinearSpec", _ADVICE)

    def _gated(self, node: Node) -> Iterator[tuple[Node, Node]]:
        """If the node is a token's channels under a gate: what decides the gate, and the channels."""
        pairs = {"mul": [node.inputs, node.inputs[::-1]], "where": [node.inputs[:2]]}
        for gate, value in pairs.get(node.op, ()):
            ids = self._guards.ids_behind(gate) or (gate if (SELECTS, gate) in node.graph.facts else None)
            if ids and gate.shape != node.shape:
                yield ids, value

    def _picker(self, ids: Node) -> Picker:
        choice = source(ids)
        if choice not in self._pickers:
            self._pickers[choice] = Picker(self._guards, self._stacker, set(ancestors([choice])))
        return self._pickers[choice]

    def _attempt(self, node: Node, rewrite: Callable[[], Node | None]) -> Node | None:
        """Only a guarded node that runs experts is worth a rewrite. Why one fails is kept for the notice."""
        guard = self._guards.of_zero(node)
        if guard is None or not (picker := self._picker(guard.ids)).runs_experts(node):
            return None
        try:
            return rewrite()
        except Dense as reason:
            self._reasons[picker] = str(reason)
            return None

    def _picked(self, results: Node, ids: Node) -> Node | None:
        picker = self._picker(ids)
        return picker.pick(results, results.rank - 1, ids) if picker.runs_experts(results) else None

    def _one_expert(self, node: Node) -> tuple[Node, float] | None:
        """The ids and the label, if the node is zero for any token that did not choose one expert."""
        guard = None if node in self._given_up else self._guards.of_zero(node)
        return (guard.ids, guard.labels.item()) if guard and guard.labels.size == 1 else None

    def _sum_of_terms(self, node: Node) -> Node | None:
        """y += f(x, weights) * (ids == expert), once for each expert."""
        families: dict[Hashable, list[tuple[float, Node]]] = defaultdict(list)
        rest, pending = [], [node]
        while pending:
            term = pending.pop()
            if term is not node and (expert := self._one_expert(term)):
                ids, label = expert
                families[ids, self._stacker.form(term)].append((label, term))
            elif term.op == "add" and any(map(self._one_expert, term.inputs)):
                pending += term.inputs
            else:
                rest.append(term)
        totals = []
        for family in families.values():
            terms = [term for _, term in sorted(family, key=lambda member: member[0])]
            if total := self._sum_of_family(terms):
                totals.append(total)
            else:
                self._given_up.update(terms)
                rest += terms
        return reduce(Node.__add__, rest + totals) if totals else None

    def _sum_of_family(self, terms: Sequence[Node]) -> Node | None:
        def total() -> Node | None:
            if len(terms) < 2:
                raise Dense("they are not all alike")
            summed = self._summed(self._stacker.stack(terms), 0)
            return summed and ops.reshape(summed, terms[0].shape)

        return self._attempt(terms[0], total)

    def _assignments(self, node: Node) -> Node | None:
        """y = where(ids == expert, f(x, weights), y), once for each expert. A row has one id, so one of them counts."""
        steps: dict[float, Node] = {}
        first, base = self._one_expert(node.inputs[0]), node
        if first is None or first[0].shape[0] != 1:
            return None
        while base.op == "where" and (expert := self._one_expert(base.inputs[0])):
            ids, label = expert
            if ids is not first[0] or label in steps:
                break
            steps[label], base = base, base.inputs[2]
        picker, ordered = self._picker(first[0]), [steps[label] for label in sorted(steps)]
        masks, values, _ = zip(*(step.inputs for step in ordered), strict=True)
        if len(steps) < 2 or len({x.shape for x in values}) > 1 or not picker.runs_experts(values[0]):
            return None
        mask, value = (self._stacker.stack([ranked(x, node.rank) for x in column]) for column in (masks, values))
        try:
            ids, _ = _places(self._guards.of_zero(mask), 0)
            return ops.reshape(
                ops.expand(picker.pick(ops.where(mask, value, base), 0, ids), (1, *node.shape)), node.shape
            )
        except Dense as reason:
            self._reasons[picker] = str(reason)
            self._given_up.update(masks)
            return None

    def _summed(self, node: Node, axis: int) -> Node | None:
        """The sum along an axis of experts, which keeps size 1."""
        guard = self._guards.of_zero(node)
        if guard is None or guard.labels.shape[axis] == 1:
            return None
        # A sum over slots is taken last, since before it each element has one id and needs one expert.
        match node:
            case _ if guard.slots == 1:
                pass
            case Node("sum", (x,), other) if total := self._summed(x, axis):
                return ops.fold("sum", total, other)
            case Node("permute", (x,), axes) if total := self._summed(x, axes[axis]):
                return ops.permute(total, axes)
            case Node("reshape", (x,)) if (own := regrouped_axis(axis, node.shape, x.shape)) is not None:
                if total := self._summed(x, own):
                    return ops.reshape(total, ops.resized(node, axis, 1))
        ids, counts = _places(guard, axis)
        terms = self._picker(guard.ids).pick(node, axis, ids)
        if guard.slots == 1:
            return terms
        node.graph.dtype = node.dtype
        return ops.fold("sum", ops.where(counts, terms, 0) if counts else terms, axis)


def _places(guard: Guard | None, axis: int) -> tuple[Node, Node | None]:
    """Where each slot's expert is along the axis, with the slots on that axis; and which slots count, if not all do."""
    if guard is None or guard.labels.size != guard.labels.shape[axis] or guard.ids.shape[1 + axis] != 1:
        raise Dense(_UNPROVEN)
    labels = guard.labels.ravel()
    first, last = int(labels[0]), int(labels[-1])
    if not np.array_equal(labels, np.arange(first, last + 1)):
        raise Dense("their numbers do not count up one by one")
    moved = ops.transpose(guard.ids, 0, 1 + axis)
    ids = places = ops.reshape(moved, moved.shape[1:])
    ids.graph.dtype, tests = "int64", []
    if first != 0 or last + 1 < (candidates(ids) or np.inf):
        # An id that has no expert here reads the nearest one.
        places = ops.minimum(ops.maximum(ids - first, 0), last - first)
        tests.append(apply("eq", places + first, ids))
    if not are_distinct(ids, axis):
        slots = [ops.narrow(ids, axis, slot, 1) for slot in range(guard.slots)]
        repeats = [sum((apply("eq", x, y) for y in slots[:place]), x * 0) for place, x in enumerate(slots)]
        tests.append(apply("eq", ops.concat(repeats, axis), 0))
    return places, reduce(Node.__mul__, tests) if tests else None
