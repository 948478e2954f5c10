"""Chooses the kernels for each step of a plan, and gives them their weights and state."""

from collections.abc import Callable, Hashable
from typing import NamedTuple, Protocol

import numpy as np

from tensorlift.backends import costs
from tensorlift.backends.cpu.kernels.attention import AttentionKernel, MergeKernel, partial_floats
from tensorlift.backends.cpu.kernels.blocks import Routing
from tensorlift.backends.cpu.kernels.conv import ConvKernel
from tensorlift.backends.cpu.kernels.delta import DeltaKernel
from tensorlift.backends.cpu.kernels.lookup import LookupKernel, SelectKernel
from tensorlift.backends.cpu.kernels.matmul import MatmulKernel
from tensorlift.backends.cpu.kernels.pages import PageLayout, StoreKernel
from tensorlift.backends.cpu.kernels.pointwise import MapKernel
from tensorlift.backends.cpu.kernels.ring import RememberKernel, Ring
from tensorlift.backends.cpu.kernels.routing import CoresetKernel, GatherKernel, TopKKernel
from tensorlift.backends.cpu.kernels.rows import RowKernel
from tensorlift.backends.cpu.kernels.runs import Runs
from tensorlift.backends.cpu.targets import Target
from tensorlift.backends.cpu.values import CACHE_LINE
from tensorlift.backends.image import MAX_ROWS, Argument, Cost, Stream
from tensorlift.backends.state import StateLayout
from tensorlift.plan import Plan, steps
from tensorlift.plan.steps import Buffer, Step, View
from tensorlift.weights.packing import FloatType
from tensorlift.weights.precision import quantised_bits
from tensorlift.weights.store import WeightStore

_SEGMENTS = [Argument("segment_count"), Argument("segments")]
# A convolution's channels are shared out in groups of about this many.
_CONV_GROUP = 256


class KernelDescription(Hashable, Protocol):
    @property
    def name(self) -> str: ...

    @property
    def emit(self) -> Callable[..., None]: ...


class Launch(NamedTuple):
    kernel: KernelDescription
    arguments: list[Argument]
    cost: Cost = Cost()
    stream: Stream = Stream()


class Launcher:
    def __init__(self, plan: Plan, target: Target, store: WeightStore, weights: str) -> None:
        self._plan, self._target, self._store = plan, target, store
        self._bits = quantised_bits(plan, weights)
        self.state = StateLayout(CACHE_LINE)
        self.arena_bytes = 4 * MAX_ROWS * plan.schedule.width
        # Keys and values are cached in the type of the weights that came before them.
        self._cache_type: FloatType = "float32"

    def launches(self, step: Step, rows: Argument) -> list[Launch]:
        """Each launch after the first waits for the one before it."""
        y, x = self.address(step.output.buffer), step.inputs[0]
        match step:
            case steps.MapStep():
                operands = [self._operand(view) for view in step.inputs]
                output = step.output.buffer.width, step.output.columns.ravel()
                kernel = MapKernel.over(step.formula, output, [(stride, columns) for _, stride, columns in operands])
                return [Launch(kernel, [rows, y, *(address for address, _, _ in operands)])]
            case steps.RowStep():
                arguments = [rows, y, self.address(x.buffer), *map(self._start, step.inputs[1:])]
                return [Launch(RowKernel(step.op, _runs(x, step.op.cols)), arguments)]
            case steps.SelectStep():
                return [Launch(SelectKernel(x.buffer.width), [rows, y, self._start(x), Argument("wanted")])]
            case steps.LookupStep():
                table = self._store.matrices([step.table], self._bits.get(step))
                arguments = [rows, y, self._start(x), Argument("weights", table.offset)]
                return [Launch(LookupKernel(table.panels, x.columns.size, x.buffer.width), arguments)]
            case steps.TopKStep():
                top_k = TopKKernel(_runs(x), x.columns.shape[1], step.output.columns.shape[-1])
                return [Launch(top_k, [rows, y, *self._buffers(x)])]
            case steps.GatherStep(inputs=[_, indices]):
                gather = GatherKernel(_runs(x), _runs(indices), indices.columns.shape[1])
                return [Launch(gather, [rows, y, *self._buffers(x, indices)])]
            case steps.CoresetStep():
                coreset = CoresetKernel(_runs(x), x.columns.shape[1], step.count, step.top_p)
                return [Launch(coreset, [*_SEGMENTS, y, *self._buffers(x)])]
            case steps.MatmulStep():
                return [self._matmul(step, rows, y)]
            case steps.AttentionStep():
                return self._attention(step, y)
            case steps.ConvStep():
                return self._conv(step, y)
            case steps.DeltaStep():
                return self._delta(step, y)
        raise TypeError(f"{type(step).__name__} has no CPU kernel")

    def _matmul(self, step: steps.MatmulStep, rows: Argument, y: Argument) -> Launch:
        offset, self._cache_type, panels, outputs, experts = self._store.matrices(step.matrices, self._bits.get(step))
        sources, products = step.inputs[: 1 + step.routed], len(step.matrices)
        routing = Routing(experts, _runs(sources[1], 1)) if step.routed else None
        source, strides = _runs(sources[0], panels.depth), steps.row_strides(step.epilogue_inputs)
        kernel = MatmulKernel(panels, outputs, source, products, step.norm, step.epilogue, strides, routing)
        dtype = "int8" if step in self._bits else panels.dtype
        cost = costs.matmul(step, experts, outputs, panels.depth, panels.bytes / panels.width, dtype)
        others = map(self._start, step.inputs[len(sources) :])
        known_panels = 0 if step.routed else panels.count(outputs)
        stream = Stream(offset + panels.header_bytes, known_panels, products * panels.bytes)
        return Launch(kernel, [rows, y, Argument("weights", offset), *self._buffers(*sources), *others], cost, stream)

    def _attention(self, step: steps.AttentionStep, y: Argument) -> list[Launch]:
        q, k, v, *sinks = step.inputs
        (heads, size), (key_heads, value_size) = q.columns.shape, v.columns.shape
        layout = PageLayout(self._cache_type, self._target.panel_width, key_heads, size, value_size)
        cost = costs.attention(step, layout.dtype)
        pool = Argument("integer", self.state.pool(cost.reach))
        state = [*_SEGMENTS, pool, self.state.reserve_in_pages(cost.reach, layout.bytes)]
        attend = AttentionKernel(layout, _runs(q), step.scale, step.mask, step.softcap)
        # Layers share this room after the buffers: between two attentions there is always a barrier.
        partials, vectors = Argument("arena", 4 * MAX_ROWS * self._plan.schedule.width), list(map(self._start, sinks))
        self.arena_bytes = max(
            self.arena_bytes, partials.value + 4 * partial_floats(heads, value_size, self._plan.context)
        )
        return [
            Launch(StoreKernel(layout, _runs(k), _runs(v)), [*state, *self._buffers(k, v)]),
            Launch(attend, [*state, y, partials, *self._buffers(q), *vectors], cost),
            Launch(MergeKernel(heads, value_size, step.mask), [*_SEGMENTS, y, partials, *vectors]),
        ]

    def _conv(self, step: steps.ConvStep, y: Argument) -> list[Launch]:
        x, weights, *operands = step.inputs
        taps, channels = len(weights.columns) - step.right_taps, weights.columns.shape[1]
        size = _CONV_GROUP if channels % _CONV_GROUP == 0 else channels
        ring = Ring(((_runs(x, size), size),), history=taps - 1)
        state = [*_SEGMENTS, self.state.reserve_recurrent(ring.floats)]
        arguments = [*state, y, *self._buffers(x), *map(self._start, step.inputs[1:])]
        return [
            Launch(
                ConvKernel(ring, step.epilogue, steps.row_strides(operands), step.right_taps),
                arguments,
                costs.conv(step),
            ),
            Launch(RememberKernel(ring), [*state, *self._buffers(x)]),
        ]

    def _delta(self, step: steps.DeltaStep, y: Argument) -> list[Launch]:
        q, *remembered = step.inputs[:5]
        ring = Ring(tuple((_runs(view), view.columns.shape[1]) for view in remembered), history=0)
        kernel = DeltaKernel(ring, _runs(q), step.scale, self._target.lanes, step.decay_history)
        state = [*_SEGMENTS, self.state.reserve_recurrent(ring.floats)]
        matrices = self.state.reserve_recurrent(kernel.matrix_floats)
        arguments = [*state, matrices, y, *self._buffers(q, *remembered), *map(self._start, step.inputs[5:])]
        return [
            Launch(kernel, arguments, costs.delta(step)),
            Launch(RememberKernel(ring), [*state, *self._buffers(*remembered)]),
        ]

    def address(self, buffer: Buffer, column: int = 0) -> Argument:
        if buffer is self._plan.logits:
            return Argument("logits")
        return Argument("arena", 4 * (MAX_ROWS * self._plan.schedule.offsets[buffer] + column))

    def _buffers(self, *views: View) -> list[Argument]:
        return [self.address(view.buffer) for view in views]

    def _start(self, view: View) -> Argument:
        """The address of a view that is contiguous, or is shared and can be stored so."""
        if view.is_shared:
            return Argument("weights", self._store.vector(view.shared_values))
        assert view.is_contiguous
        return self.address(view.buffer, int(view.columns.flat[0]))

    def _operand(self, view: View) -> tuple[Argument, int, np.ndarray]:
        if view.is_shared:
            return self._start(view), 0, np.arange(view.columns.size)
        return self.address(view.buffer), view.buffer.width, view.columns.ravel()


def _runs(view: View, length: int | None = None) -> Runs:
    starts = view.runs(length or view.columns.shape[-1])
    assert starts is not None
    return Runs(view.buffer.width, starts)
