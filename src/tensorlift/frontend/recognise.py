"""Turns a canonical graph into a Program: idioms where a rule and its probe agree, generic specs elsewhere."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from tensorlift.frontend import ops
from tensorlift.frontend.constants import Constant, number
from tensorlift.frontend.experts.facts import candidates
from tensorlift.frontend.experts.sparsity import Sparsifier
from tensorlift.frontend.graph import FOLD_OPS, Node
from tensorlift.frontend.integers import Ranges
from tensorlift.frontend.lowering import Lowered
from tensorlift.frontend.matcher import matches
from tensorlift.frontend.probe import Prober
from tensorlift.frontend.products import within_tokens
from tensorlift.frontend.rule import Match, NearMiss, NoMatch, Rule, generic_spec, symbol_of
from tensorlift.frontend.rules import RULES
from tensorlift.specs import EmbeddingSpec, ExpertLinearSpec, Program, Refusal, Spec, Symbol, Tensor, product
from tensorlift.specs.program import Role

_LEAVES: dict[str, Role] = {"input": "input", "parameter": "parameter", "constant": "constant", "scalar": "constant"}


class Recognised(NamedTuple):
    program: Program
    constants: dict[Symbol, Constant]
    fatal: list[Refusal]  # those of the Program's refusals that left an op unlowered


def recognise(lowered: Lowered, context: int = 0) -> Recognised:
    """`context` is the greatest token count, for a graph that has one."""
    return _Recogniser(context).run(lowered)


class Idiom(NamedTuple):
    spec: Spec
    match: Match


def find_idiom(rules: Sequence[Rule], node: Node, prober: Prober, context: int = 0) -> Idiom | Refusal | None:
    """The first match that its probe confirms, or else the first near miss."""
    near_miss = None
    for rule in rules:
        for pattern in rule.patterns:
            for bindings in matches(pattern, node):
                match = Match(node, pattern, bindings, context)
                try:
                    spec = rule.build(match)
                    if inputs := prober.disagreement(spec, match):
                        raise NearMiss(f"it differs from the spec's reference on {inputs} inputs")
                    return Idiom(spec, match)
                except NoMatch:
                    pass
                except NearMiss as reason:
                    near_miss = near_miss or Refusal(f"not {rule.idiom}: {reason}.", node.location, rule.nearest)
    return near_miss


class _Recogniser:
    def __init__(self, context: int) -> None:
        self._context = context
        self._prober, self._sparsifier = Prober(), Sparsifier()
        self._ranges = Ranges(context)
        self._nodes: dict[Symbol, Node] = {}
        self._specs: dict[Node, Spec] = {}
        self._replacements: dict[Node, Node] = {}
        self._refusals: list[Refusal] = []
        self._fatal: list[Refusal] = []

    def run(self, lowered: Lowered) -> Recognised:
        """Works back from the outputs, so a value inside a match is computed again if something else reads it."""
        order: dict[Node, Spec | None] = {}  # None for a leaf
        pending = [self._resolved(node) for node in reversed(lowered.inputs + lowered.outputs)]
        while pending:
            node = pending[-1]
            if node in order or node.op in _LEAVES:
                order.setdefault(pending.pop())
                continue
            spec = self._specs[node]
            waiting = [x for x in (self._resolved(self._nodes[symbol]) for symbol in spec.inputs) if x not in order]
            if waiting:
                pending += reversed(waiting)
            else:
                order[pending.pop()] = spec.renamed(self._final)
        computed = {node: spec for node, spec in order.items() if spec is not None}
        program = Program(
            tensors=tuple(Tensor(symbol_of(x), x.shape, x.dtype, _LEAVES.get(x.op, "value")) for x in order),
            inputs=tuple(map(symbol_of, lowered.inputs)),
            outputs=tuple(symbol_of(self._resolved(node)) for node in lowered.outputs),
            specs=tuple(computed.values()),
            locations=tuple(node.location for node in computed),
            refusals=tuple(dict.fromkeys(reversed(self._refusals))),
            context=self._context or None,
            is_encoder=any(x.graph.is_encoder for x in lowered.inputs),
        )
        constants = {symbol_of(node): _constant(node) for node in order if _LEAVES.get(node.op) == "constant"}
        return Recognised(program, constants, self._fatal[::-1])

    def _final(self, symbol: Symbol) -> Symbol:
        return symbol_of(self._resolved(self._nodes[symbol])) if symbol in self._nodes else symbol

    def _resolved(self, node: Node) -> Node:
        """The node that stands for this one in the Program, and that has a spec unless it is a leaf."""
        while node.op not in _LEAVES and node not in self._specs:
            if node not in self._replacements:
                node.graph.location, node.graph.dtype = node.location, node.dtype
                self._define(node)
            node = self._replacements.get(node, node)
        return node

    def _define(self, node: Node) -> None:
        if sparse := self._sparsifier.rewritten(node):
            self._replacements[node] = sparse
            return None
        node.graph.location, node.graph.dtype = node.location, node.dtype
        if dense := self._sparsifier.notice(node):
            self._refusals.append(dense)
        found = find_idiom(RULES, node, self._prober, self._context)
        if not isinstance(found, Idiom):
            if node.op == "matmul" and not found and (respelled := within_tokens(node)):
                self._replacements[node] = respelled
                return None
            return self._define_generically(node, found)
        spec, match = found
        assert match.result is not None and match.replacement is not None
        self._nodes |= match.operands
        self._specs[match.result] = self._with_safe_indices(spec)
        self._replacements[match.node] = match.replacement

    def _with_safe_indices(self, spec: Spec) -> Spec:
        """Clamps computed indices that are known to fit. That changes none, and shows in the Program that they do."""
        if not isinstance(spec, EmbeddingSpec | ExpertLinearSpec):
            return spec
        ids = self._nodes[spec.ids]
        size = self._nodes[spec.table if isinstance(spec, EmbeddingSpec) else spec.weight].shape[0]
        if ids.fixed or candidates(ids) or not (isinstance(size, int) and self._ranges.fit(ids, size)):
            return spec
        ids.graph.dtype = ids.dtype
        clamped = ops.minimum(ops.maximum(ids, 0), size - 1)
        self._nodes[symbol_of(clamped)] = clamped
        return replace(spec, ids=symbol_of(clamped))

    def _define_generically(self, node: Node, near_miss: Refusal | None) -> None:
        if node.op in ("matmul", "conv", "unlowered"):
            self._refuse(node, near_miss)
        elif near_miss and not node.pooled:  # One row for each text costs nothing that is worth a notice.
            outcome = "Compiled as generic maps and reductions."
            self._refusals.append(Refusal(f"{near_miss.reason} {outcome}", near_miss.location, near_miss.nearest))
        match node:
            case Node(op, (x,), axis) if op in FOLD_OPS and axis != node.rank - 1:
                along_rows = ops.fold(op, ops.transpose(x, axis, -1), -1)
                self._replacements[node] = ops.transpose(along_rows, axis, -1)
            case Node("embedding", (table, ids)) if table.rank != 2:
                rows = ops.reshape(table, (table.shape[0], product(table.shape[1:])))
                self._replacements[node] = ops.reshape(ops.embedding(rows, ids), node.shape)
            case _:
                self._nodes |= {symbol_of(x): x for x in node.inputs}
                self._specs[node] = generic_spec(node)

    def _refuse(self, node: Node, near_miss: Refusal | None) -> None:
        if node.op != "unlowered":
            if not near_miss and self._fatal and self._fatal[-1].nearest == "AttentionSpec":
                return  # The scores of the attention that was just refused.
            reason = "`matmul` is not supported here: it is neither a linear layer nor part of attention."
            refusal = near_miss or Refusal(reason, node.location)
        elif node.attr.reason:
            refusal = Refusal(f"`{node.attr.op}` is not supported: {node.attr.reason}.", node.location)
        else:
            return
        self._refusals.append(refusal)
        self._fatal.append(refusal)


def _constant(node: Node) -> Constant:
    return number(node.attr) if node.op == "scalar" else node.attr
