"""The nodes that a match covers, and whether one op may stand in for them."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import fx

from tensorlift.frontend.graph import Node
from tensorlift.pytorch.backend.reading import Reading, example, hint, storages
from tensorlift.pytorch.op_calls import OpCall
from tensorlift.pytorch.ops.checks import unsupported


class Region(NamedTuple):
    root: fx.Node
    inner: set[fx.Node]
    sources: dict[str, set[fx.Node]]  # for each operand, the nodes that supply it

    @staticmethod
    def between(root: fx.Node, operands: Mapping[str, Node], reading: Reading) -> "Region | None":
        """None if an operand exists only inside a call, as the centred rows of a layer norm do."""
        sources: dict[Node, set[fx.Node]] = {operand: set() for operand in operands.values()}
        inner: set[fx.Node] = set()
        pending = [root]
        while pending:
            for node, value in reading.reads[pending.pop()].items():
                if value in sources and not _only_widens(node, value, reading):
                    sources[value].add(node)
                elif reading.values.get(node) is value and node not in inner:
                    inner.add(node)
                    pending.append(node)
        return (
            Region(root, inner, {name: sources[x] for name, x in operands.items()}) if all(sources.values()) else None
        )

    @property
    def operands(self) -> dict[str, fx.Node]:
        return {name: node for name, (node,) in self.sources.items()}

    def obstacle(self, reading: Reading) -> str | None:
        """Why this code, which has an op's formula, would not behave like that op."""
        if any(len(nodes) > 1 for nodes in self.sources.values()):
            return "it reads one operand from two tensors, which may be rounded differently"
        ends = *self.operands.values(), self.root
        outside, inside = ([example(node) for node in nodes] for nodes in (ends, self.inner))
        if kind := unsupported(*outside, *inside):
            return f"it computes in {kind}"
        if rounding := {x.dtype for x in inside} - {x.dtype for x in outside} - {torch.float32}:
            return f"it rounds to {min(map(str, rounding))} on the way"
        if example(self.root).requires_grad:
            # An op may save for its backward what the code did not.
            if any(self.root < reading.last_write.get(storage, self.root) for storage in storages(*ends)):
                return "its operand or result is later changed in place"
            if (storages(*self.inner) - storages(*ends)) & reading.exposed:
                return "a value inside it is handed on, and its gradient would be missed"
        shared = [node for node in self.inner if not {self.root, *self.inner}.issuperset(node.users)]
        return "its result shares memory with another tensor" if storages(self.root) & storages(*shared) else None

    def guard(self, call: OpCall[Node], reading: Reading) -> None:
        """A match sees one call's sizes. Reading a symbol, or comparing two, makes Dynamo check that in each call."""
        # The code may spell these sizes as constants: the divisor of a mean, and the padding for the taps.
        spelled = [example(self.operands["x"]).shape[call.options["axis"]]] if call.op == "rms_norm" else []
        spelled += example(self.operands["weight"]).shape if call.op == "causal_conv" else []
        for number in (*spelled, *(x for node in (self.root, *self.inner) for x in reading.numbers[node])):
            type(hint(number))(number)
        first: dict[int, int | torch.SymInt] = {}
        for node in (*self.operands.values(), self.root, *self.inner):
            for size in example(node).shape:
                bool(first.setdefault(hint(size), size) == size)

    def layout(self) -> tuple[int, ...]:
        """The result's axes from the outermost in memory, which a later `view` may rely on."""
        strides = [hint(stride) for stride in example(self.root).stride()]
        return tuple(sorted(range(len(strides)), key=lambda axis: -strides[axis]))


def _only_widens(node: fx.Node, value: Node, reading: Reading) -> bool:
    """Whether the node is a copy or a lossless cast, which the op can do without."""
    if reading.values.get(node) is not value or list(reading.reads[node].values()) != [value]:
        return False
    (source,) = reading.reads[node]
    before, after = example(source), example(node)
    return bool(
        before.device == after.device and after.dtype in (before.dtype, torch.float32) and not unsupported(before)
    )
