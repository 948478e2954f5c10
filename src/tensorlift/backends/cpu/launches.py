"""Chooses the kernels for each step of a plan, and gives them their weights and state."""

from collections.abc import Callable, Hashable
from typing import NamedTuple, Protocol

import numpy as np

from tensorlift.backends import costs
from tensorlift.backends.cpu.arguments import Named
from tensorlift.backends.cpu.kernels.attention import AttentionKernel
from tensorlift.backends.cpu.kernels.blocks import Routing
from tensorlift.backends.cpu.kernels.conv import ConvKernel
from tensorlift.backends.cpu.kernels.delta import DeltaKernel
from tensorlift.backends.cpu.kernels.lookup import LookupKernel, SelectKernel
from tensorlift.backends.cpu.kernels.matmul import MatmulKernel
from tensorlift.backends.cpu.kernels.page_softmax import MergeKernel, Splitting
from tensorlift.backends.cpu.kernels.pages import PageLayout, StoreKernel
from tensorlift.backends.cpu.kernels.pointwise import MapKernel
from tensorlift.backends.cpu.kernels.products import tile_for
from tensorlift.backends.cpu.kernels.ring import RememberKernel, Ring
from tensorlift.backends.cpu.kernels.routing import CoresetKernel, GatherKernel, TopKKernel
from tensorlift.backends.cpu.kernels.rows import RowKernel
from tensorlift.backends.cpu.kernels.runs import Runs
from tensorlift.backends.cpu.kernels.staging import StageKernel
from tensorlift.backends.cpu.targets import Target
from tensorlift.backends.cpu.values import CACHE_LINE
from tensorlift.backends.image import MAX_ROWS, PAGE_TOKENS, Argument, Cost, Stream
from tensorlift.backends.state import StateLayout
from tensorlift.plan import Plan, steps
from tensorlift.plan.steps import Buffer, RowOp, Step, View
from tensorlift.weights.packing import FloatType
from tensorlift.weights.precision import quantised_bits
from tensorlift.weights.store import WeightStore

_SEGMENTS = {"segment_count": Argument("segment_count"), "segments": Argument("segments")}
# A convolution's channels are shared out in groups of about this many.
_CONV_GROUP = 256


class KernelDescription(Hashable, Protocol):
    @property
    def name(self) -> str: ...

    @property
    def emit(self) -> Callable[..., None]: ...


class Launch(NamedTuple):
    """One that `waits` does so even if its step need not."""

    kernel: KernelDescription
    arguments: Named[Argument]
    cost: Cost = Cost()
    stream: Stream = Stream()
    waits: bool = False


class Launcher:
    def __init__(self, plan: Plan, target: Target, store: WeightStore, weights: str) -> None:
        self._plan, self._target, self._store = plan, target, store
        self._bits = quantised_bits(plan, weights)
        self.state = StateLayout(CACHE_LINE)
        self.arena_bytes = 4 * MAX_ROWS * plan.schedule.width
        # Keys and values are cached in the type of the weights that came before them.
        self._cache_type: FloatType = "float32"

    def launches(self, step: Step, rows: Argument) -> list[Launch]:
        y, x = self.address(step.output.buffer), step.inputs[0]
        match step:
            case steps.MapStep():
                addresses, strides, columns = zip(*map(self._operand, step.inputs), strict=True)
                output = step.output.buffer.width, step.output.columns.ravel()
                kernel = MapKernel.over(step.formula, output, list(zip(strides, columns, strict=True)))
                return [Launch(kernel, dict(rows=rows, y=y, inputs=addresses))]
            case steps.RowStep():
                arguments = dict(rows=rows, y=y, x=self._buffer(x), **self._norm_vectors(step.op, step.inputs))
                return [Launch(RowKernel(step.op, _runs(x, step.op.cols)), arguments)]
            case steps.SelectStep():
                select = SelectKernel(x.buffer.width)
                return [Launch(select, dict(rows=rows, y=y, x=self._start(x), chosen=Argument("wanted")))]
            case steps.LookupStep():
                table = self._store.matrices([step.table], self._bits.get(step))
                lookup = LookupKernel(table.panels, x.columns.size, x.buffer.width)
                return [
                    Launch(lookup, dict(rows=rows, y=y, ids=self._start(x), table=Argument("weights", table.offset)))
                ]
            case steps.TopKStep():
                top_k = TopKKernel(_runs(x), x.columns.shape[1], step.output.columns.shape[-1])
                return [Launch(top_k, dict(rows=rows, y=y, x=self._buffer(x)))]
            case steps.GatherStep(inputs=[_, indices]):
                gather = GatherKernel(_runs(x), _runs(indices), indices.columns.shape[1])
                return [Launch(gather, dict(rows=rows, y=y, x=self._buffer(x), indices=self._buffer(indices)))]
            case steps.CoresetStep():
                coreset = CoresetKernel(_runs(x), x.columns.shape[1], step.count, step.top_p)
                return [Launch(coreset, dict(_SEGMENTS, y=y, x=self._buffer(x)))]
            case steps.MatmulStep():
                return self._matmul(step, rows, y)
            case steps.AttentionStep():
                return self._attention(step, y)
            case steps.ConvStep():
                return self._conv(step, y)
            case steps.DeltaStep():
                return self._delta(step, y)
        raise TypeError(f"{type(step).__name__} has no CPU kernel")

    def _matmul(self, step: steps.MatmulStep, tokens: Argument, y: Argument) -> list[Launch]:
        offset, self._cache_type, panels, outputs, experts = self._store.matrices(step.matrices, self._bits.get(step))
        x, weights, is_quantised = step.inputs[0], Argument("weights", offset), step in self._bits
        source, routing, expert_ids = _runs(x, panels.depth), None, None
        if step.routed:
            ids = step.inputs[1]
            routing = Routing(experts, _runs(ids, 1), share_input=len(set(source.starts)) == 1)
            source = Runs(source.stride, source.starts[:1]) if routing.share_input else source
            expert_ids = self._buffer(ids)
        staged = self.workspace(tile_for(self._target, panels).staged_bytes(MAX_ROWS * len(source)))
        stage = Launch(
            StageKernel(panels, source, step.norm),
            dict(
                tokens=tokens,
                staged=staged,
                x=self._buffer(x),
                factors=weights if is_quantised else None,
                **self._norm_vectors(step.norm, step.inputs),
            ),
            waits=True,
        )
        matrices, strides = len(step.matrices), steps.row_strides(step.epilogue_inputs)
        operands = tuple(map(self._start, step.epilogue_inputs))
        known_panels = 0 if step.routed else panels.count(outputs)
        multiply = Launch(
            MatmulKernel(panels, outputs, step.repeat, matrices, step.epilogue, strides, routing),
            dict(tokens=tokens, y=y, weights=weights, staged=staged, expert_ids=expert_ids, operands=operands),
            costs.matmul(step, experts, outputs, panels.depth, panels.bytes / panels.width, panels.dtype),
            Stream(offset + panels.header_bytes, known_panels, matrices * panels.bytes),
            waits=True,
        )
        return [stage, multiply]

    def _attention(self, step: steps.AttentionStep, y: Argument) -> list[Launch]:
        q, k, v, *sinks = step.inputs
        (heads, size), (key_heads, value_size) = q.columns.shape, v.columns.shape
        keys, values = (self._target.panels(self._cache_type, depth) for depth in (size, PAGE_TOKENS))
        layout = PageLayout(keys, values, key_heads, value_size)
        cost = costs.attention(step, layout.dtype)
        pool = Argument("integer", self.state.pool(cost.reach))
        pages = dict(_SEGMENTS, pool=pool, page_offset=self.state.reserve_in_pages(cost.reach, layout.bytes))
        splitting = Splitting(heads, value_size, step.mask, self._plan.context)
        results = dict(y=y, partials=self.workspace(splitting.bytes), sinks=self._start(*sinks) if sinks else None)
        attend = AttentionKernel(layout, _runs(q), step.scale, step.softcap, splitting)
        return [
            Launch(StoreKernel(layout, _runs(k), _runs(v)), dict(pages, keys=self._buffer(k), values=self._buffer(v))),
            Launch(attend, dict(pages, q=self._buffer(q), **results), cost, waits=True),
            Launch(MergeKernel(splitting), dict(_SEGMENTS, **results), waits=True),
        ]

    def _conv(self, step: steps.ConvStep, y: Argument) -> list[Launch]:
        x, weights, *operands = step.inputs
        taps, channels = len(weights.columns) - step.right_taps, weights.columns.shape[1]
        size = _CONV_GROUP if channels % _CONV_GROUP == 0 else channels
        ring = Ring(((_runs(x, size), size),), history=taps - 1)
        state: Named[Argument] = dict(_SEGMENTS, ring_offset=self.state.reserve_recurrent(ring.floats))
        kernel = ConvKernel(ring, step.epilogue, steps.row_strides(operands), step.right_taps)
        inputs: Named[Argument] = dict(
            x=self._buffer(x), weights=self._start(weights), operands=tuple(map(self._start, operands))
        )
        return [
            Launch(kernel, dict(state, y=y, **inputs), costs.conv(step)),
            Launch(RememberKernel(ring), dict(state, sources=(self._buffer(x),)), waits=True),
        ]

    def _delta(self, step: steps.DeltaStep, y: Argument) -> list[Launch]:
        q, k, v, g, beta, *preview = step.inputs
        ring = Ring(tuple((_runs(view), view.columns.shape[1]) for view in (k, v, g, beta)), history=0)
        kernel = DeltaKernel(ring, _runs(q), step.scale, self._target.lanes, step.decay_history)
        sources = tuple(map(self._buffer, (k, v, g, beta)))
        state: Named[Argument] = dict(_SEGMENTS, ring_offset=self.state.reserve_recurrent(ring.floats), sources=sources)
        arguments: Named[Argument] = dict(
            state,
            matrices_offset=self.state.reserve_recurrent(kernel.matrix_floats),
            y=y,
            q=self._buffer(q),
            preview_weights=self._start(*preview) if preview else None,
        )
        return [Launch(kernel, arguments, costs.delta(step)), Launch(RememberKernel(ring), state, waits=True)]

    def address(self, buffer: Buffer, column: int = 0) -> Argument:
        if buffer is self._plan.logits:
            return Argument("logits")
        return Argument("arena", 4 * (MAX_ROWS * self._plan.schedule.offsets[buffer] + column))

    def workspace(self, size: int) -> Argument:
        """Memory between the launches of one step. All steps share it, so a launch that writes it must wait."""
        offset = 4 * MAX_ROWS * self._plan.schedule.width
        self.arena_bytes = max(self.arena_bytes, offset + size)
        return Argument("arena", offset)

    def _norm_vectors(self, op: RowOp | None, inputs: list[View]) -> Named[Argument]:
        vectors = map(self._start, inputs[1:])
        weight = next(vectors) if op and op.weighted else None
        return dict(norm_weight=weight, norm_bias=next(vectors) if op and op.biased else None)

    def _buffer(self, view: View) -> Argument:
        return self.address(view.buffer)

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
