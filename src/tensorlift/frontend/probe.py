"""Confirms a match: the matched code and the spec's reference must agree in float64."""

from collections import Counter
from collections.abc import Hashable

import msgspec
import numpy as np

from tensorlift import reference
from tensorlift.frontend.evaluate import evaluate
from tensorlift.frontend.graph import FOLD_OPS, LAYOUT_OPS, Node, ancestors, lookups
from tensorlift.frontend.rule import Match
from tensorlift.specs import Shape, Spec, Symbol, shape_at

SCALES = {"ordinary": 1.0, "small": 1e-3, "tiny": 1e-6, "zero": 0.0, "large": 50.0}
# Constants count as equal once they are equal in float32.
TOLERANCE = 1e-6
PROBE_TOKENS = 5


class Prober:
    """Remembers verdicts by structure, so that equal layers cost one probe."""

    def __init__(self) -> None:
        self.verdicts: dict[Hashable, str | None] = {}

    def disagreement(self, spec: Spec, match: Match) -> str | None:
        """The kind of input on which the spec differs from the matched code, if there is one."""
        probe = _Probe(spec, match)
        key = probe.structure()
        if key not in self.verdicts:
            self.verdicts[key] = next((kind for kind, scale in SCALES.items() if not probe.agrees(scale)), None)
        return self.verdicts[key]


class _Probe:
    def __init__(self, spec: Spec, match: Match) -> None:
        self._spec, self._match = spec, match
        self._positions = np.arange(min(PROBE_TOKENS, match.context))
        self._free = self._free_nodes()
        nodes = ancestors([match.node, *match.operands.values()], stop_at=self._free)
        self._inner = [node for node in nodes if node not in self._free]

    def _free_nodes(self) -> list[Node]:
        """The nodes to give values to. Canonical form may have moved an operand past layout ops at the edge."""
        edge = {node for node in self._match.edge if node.op != "scalar"}
        # Two permutations of one tensor, such as keys that are also the values, cannot vary apart.
        permuted = Counter(node.only_input for node in edge if node.op == "permute")
        edge = {node.only_input if node.op == "permute" and permuted[node.only_input] > 1 else node for node in edge}
        operands = self._match.operands.values()
        for node in sorted(edge, key=lambda node: node.index):
            behind = node
            while behind.op in LAYOUT_OPS and len(behind.inputs) == 1 and behind.only_input.op != "scalar":
                behind = behind.only_input
                if behind in ancestors(operands, stop_at=edge | {behind}):
                    edge = edge - {node} | {behind}
                    node = behind
        return sorted(edge, key=lambda node: node.index)

    def structure(self) -> Hashable:
        numbers: dict[Node, int] = {}
        forms: list[Hashable] = []

        def number(node: Node) -> int:
            if node not in numbers:
                form = () if node in self._free else (node.op, node.attr, *map(number, node.inputs))
                numbers[node] = len(forms)
                forms.append((node.shape, form))
            return numbers[node]

        def field(value: object) -> object:
            operands = self._match.operands
            return (number(operands[value]) if value in operands else None) if isinstance(value, Symbol) else value

        number(self._match.node)
        return type(self._spec), tuple(map(field, msgspec.structs.astuple(self._spec))), tuple(forms)

    def agrees(self, scale: float) -> bool:
        match = self._match
        assert match.result is not None and match.replacement is not None
        random = np.random.default_rng(0)
        given = {node: self._sample(node, random, scale) for node in self._free}

        def value(node: Node) -> np.ndarray:
            return evaluate(node, given, self._positions, match.context, self._sized)

        expected = value(match.node)
        shape = self._sized(match.result.shape)
        given[match.result] = reference.apply(self._spec, lambda symbol: value(match.operands[symbol]), shape)
        actual = value(match.replacement)
        # Where the code itself overflows or divides by zero, it gives nothing to agree with.
        defined = np.isfinite(expected)
        floor = TOLERANCE * np.abs(expected[defined]).max(initial=0.0)
        return actual.shape == expected.shape and np.allclose(actual[defined], expected[defined], TOLERANCE, floor)

    def _sample(self, node: Node, random: np.random.Generator, scale: float) -> np.ndarray:
        if tables := [table for _, table, ids in lookups(self._inner) if ids is node]:
            return random.integers(self._sized(tables[0].shape)[0], size=self._sized(node.shape))
        return random.standard_normal(self._sized(node.shape)) * scale

    def _sized(self, shape: Shape) -> tuple[int, ...]:
        """Shrinks large axes, unless an op of the match depends on their size."""
        sizes = shape_at(shape, len(self._positions))
        if any(node.op in ("reshape", "slice", "take", "concat", "constant", "conv") for node in self._inner):
            return sizes
        folded = {node.only_input.shape[node.attr] for node in self._inner if node.op in FOLD_OPS}
        return tuple(size if size <= 16 or size in folded else 9 + size % 7 for size in sizes)
