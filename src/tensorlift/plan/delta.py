"""The gated delta rule as a scan, for a backend that has no chunked kernel for it."""

import numpy as np

from tensorlift.plan.scan import scan_step
from tensorlift.plan.steps import DeltaStep, ScanStep
from tensorlift.plan.views import View
from tensorlift.specs import FoldSpec, MapSpec, ScanBody, Symbol
from tensorlift.specs.generic import MapOp
from tensorlift.specs.scan import BodySpec


def as_scan(step: DeltaStep) -> ScanStep:
    """An item is a slab of a head's matrix: all its keys, for a few neighbouring values."""
    heads, values = step.v.shape
    operands = {
        name: View(view.buffer, view.columns.repeat(heads // len(view.columns), 0)[:, None])
        for name, view in dict(q=step.q, k=step.k, g=step.g, beta=step.beta).items()
    }
    operands["v"] = step.v.reshaped(heads, values, 1)
    body = _Body({Symbol(name): view.shape for name, view in operands.items()})
    q, k, g, beta, v = body.operands
    before = body.value(heads, values, step.q.shape[1])

    decay = body.map("exp", g)
    recalled = body.map("mul", body.sum(body.map("mul", before, k)), decay)
    error = body.map("mul", body.map("add", v, body.map("mul", recalled, -1.0)), beta)
    after = body.map("add", body.map("mul", before, decay), body.map("mul", error, k))
    y = body.map("mul", body.sum(body.map("mul", after, q)), step.scale)

    whole = ScanBody(tuple(body.shapes.items()), body.operands, (before,), tuple(body.specs), (after,), y)
    zeros = View.shared(np.zeros(1)).broadcast(body.shapes[before])
    scan, _ = scan_step(whole, list(operands.values()), [zeros], step.output, vectors_along=1)
    return scan


class _Body:
    def __init__(self, shapes: dict[Symbol, tuple[int, ...]]) -> None:
        self.operands, self.shapes = tuple(shapes), shapes
        self.specs: list[BodySpec] = []

    def value(self, *shape: int) -> Symbol:
        self.shapes[symbol := Symbol(f"%{len(self.shapes)}")] = shape
        return symbol

    def map(self, op: MapOp, *operands: Symbol | float) -> Symbol:
        shape = np.broadcast_shapes(*(self.shapes[x] for x in operands if isinstance(x, Symbol)))
        self.specs.append(MapSpec(op, operands, y := self.value(*shape)))
        return y

    def sum(self, x: Symbol) -> Symbol:
        self.specs.append(FoldSpec("sum", x, y := self.value(*self.shapes[x][:-1], 1)))
        return y
