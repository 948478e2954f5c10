"""Chooses the CPU's kernels for each step of a plan."""

from collections.abc import Callable, Hashable
from typing import Protocol

from tensorlift.backends import costs
from tensorlift.backends.arguments import Named, mapped
from tensorlift.backends.cpu.builder import Module
from tensorlift.backends.cpu.dispatch import add_team_functions
from tensorlift.backends.cpu.kernels.attention import AttentionKernel
from tensorlift.backends.cpu.kernels.blocks import Routing
from tensorlift.backends.cpu.kernels.conv import ConvKernel
from tensorlift.backends.cpu.kernels.delta import DeltaKernel
from tensorlift.backends.cpu.kernels.formulas import Epilogue
from tensorlift.backends.cpu.kernels.lookup import LookupKernel, SelectKernel
from tensorlift.backends.cpu.kernels.matmul import MatmulKernel
from tensorlift.backends.cpu.kernels.page_softmax import MergeKernel, Splitting
from tensorlift.backends.cpu.kernels.pages import PageLayout, StoreKernel
from tensorlift.backends.cpu.kernels.preview import CoresetKernel
from tensorlift.backends.cpu.kernels.products import tile_for
from tensorlift.backends.cpu.kernels.ring import RememberKernel, Ring
from tensorlift.backends.cpu.kernels.routing import GatherKernel, TopKKernel
from tensorlift.backends.cpu.kernels.rows import RowKernel
from tensorlift.backends.cpu.kernels.runs import Runs
from tensorlift.backends.cpu.kernels.staging import StageKernel
from tensorlift.backends.cpu.targets import Target
from tensorlift.backends.cpu.values import CACHE_LINE, Int, Pointer
from tensorlift.backends.image import MAX_ROWS, PAGE_TOKENS, Argument, Stream
from tensorlift.backends.launcher import Description, Launch, Launcher
from tensorlift.plan import Plan, steps
from tensorlift.plan.previews import CoresetStep
from tensorlift.plan.views import View
from tensorlift.weights.store import WeightStore

_SEGMENTS = {"segment_count": Argument("segment_count"), "segments": Argument("segments")}
# A convolution's channels are shared out in groups of about this many.
_CONV_GROUP = 256


class Emitter(Description, Protocol):
    @property
    def emit(self) -> Callable[..., None]: ...


Launches = list[Launch[Emitter]]


class CpuLauncher(Launcher[Emitter]):
    max_rows, cache_line = MAX_ROWS, CACHE_LINE

    def __init__(self, plan: Plan, store: WeightStore, weights: str, target: Target) -> None:
        super().__init__(plan, store, weights)
        self._store, self._target, self.module = store, target, Module(target)
        self._names: dict[Hashable, str] = {}
        add_team_functions(self.module)

    def define(self, launch: Launch[Emitter]) -> str:
        types: Named[type] = mapped(launch.arguments, lambda x: Pointer if x.is_pointer else Int)
        kernel = launch.kernel
        # A kernel's code also depends on its optional arguments, such as attention's sinks.
        if (key := (kernel, repr(types))) not in self._names:
            self._names[key] = self.module.kernel(kernel.name, kernel.emit, types)
        return self._names[key]

    def launches(self, step: steps.Step) -> Launches:
        rows, y = Argument(step.output.buffer.space), self._base(step.output)
        match step:
            case steps.RowStep():
                operands = {name: self.start(x) if x.is_shared else self._base(x) for name, x in step.operands.items()}
                return [Launch(RowKernel.of(step), dict(rows=rows, y=y, operands=operands))]
            case steps.SelectStep(x):
                return [
                    Launch(SelectKernel(x.size), dict(rows=rows, y=y, x=self.start(x), chosen=Argument("wanted_rows")))
                ]
            case steps.LookupStep(ids):
                table = self._store.matrices([step.table], self.bits.get(step))
                arguments = dict(rows=rows, y=y, ids=self.start(ids), table=Argument(table.file, table.offset))
                return [Launch(LookupKernel(table.panels, ids.size, ids.stride), arguments)]
            case steps.TopKStep(x):
                return [Launch(TopKKernel(Runs.of(x), step.output.shape[-1]), dict(rows=rows, y=y, x=self._base(x)))]
            case steps.GatherStep(x, indices):
                arguments = dict(rows=rows, y=y, x=self._base(x), indices=self._base(indices))
                return [Launch(GatherKernel(Runs.of(x), Runs.of(indices)), arguments)]
            case CoresetStep(x):
                return [
                    Launch(CoresetKernel(Runs.of(x), step.count, step.top_p), dict(_SEGMENTS, y=y, x=self._base(x)))
                ]
            case steps.MatmulStep():
                return self._matmul(step, rows, y)
            case steps.AttentionStep():
                return self._attention(step, y)
            case steps.ConvStep():
                return self._conv(step, y)
            case steps.DeltaStep():
                return self._delta(step, y)
        raise TypeError(f"{type(step).__name__} has no CPU kernel")

    def _matmul(self, step: steps.MatmulStep, tokens: Argument, y: Argument) -> Launches:
        file, offset, panels, outputs, experts = self._store.matrices(list(step.matrices.values()), self.bits.get(step))
        weights, source, routing = Argument(file, offset), Runs.of(step.x, panels.depth), None
        if step.expert_ids:
            routing = Routing(experts, Runs.of(step.expert_ids, 1), share_input=len(set(source.starts)) == 1)
            source = Runs(source.stride, source.starts[:1], source.size) if routing.share_input else source
        staged = self.workspace(tile_for(self._target, panels).staged_bytes(MAX_ROWS * len(source)))
        rows: Named[Argument] = dict(tokens=tokens, staged=staged)
        factors = weights if step in self.bits else None
        stage = Launch[Emitter](
            StageKernel(panels, source, step.prologue),
            dict(rows, x=self._base(step.x), vectors=self.starts(step.vectors), factors=factors),
            waits=True,
        )
        expert_ids = self._base(step.expert_ids) if step.expert_ids else None
        multiply = Launch[Emitter](
            MatmulKernel(panels, outputs, step.repeat, tuple(step.matrices), Epilogue.of(step), routing),
            dict(rows, y=y, weights=weights, expert_ids=expert_ids, operands=self.starts(step.operands)),
            costs.matmul(step, experts, outputs, panels.depth, panels.bytes / panels.width, panels.dtype),
            Stream(
                offset + panels.header_bytes, 0 if routing else panels.count(outputs), len(step.matrices) * panels.bytes
            ),
            waits=True,
        )
        return [stage, multiply]

    def _attention(self, step: steps.AttentionStep, y: Argument) -> Launches:
        q, k, v = map(Runs.of, (step.q, step.k, step.v))
        keys, values = (self._target.panels(step.cache_type, depth) for depth in (q.size, PAGE_TOKENS))
        layout, cost = PageLayout(keys, values, len(v), v.size), costs.attention(step)
        pool = Argument("integer", self.state.pool(cost.reach))
        pages = dict(_SEGMENTS, pool=pool, page_offset=self.state.reserve_in_pages(cost.reach, layout.bytes))
        splitting = Splitting(len(q), v.size, step.mask, self.plan.context)
        results = dict(
            y=y, partials=self.workspace(splitting.bytes), sinks=self.start(step.sinks) if step.sinks else None
        )
        attend = AttentionKernel(layout, q, step.scale, step.softcap, splitting)
        return [
            Launch(StoreKernel(layout, k, v), dict(pages, keys=self._base(step.k), values=self._base(step.v))),
            Launch(attend, dict(pages, q=self._base(step.q), **results), cost, waits=True),
            Launch(MergeKernel(splitting), dict(_SEGMENTS, **results), waits=True),
        ]

    def _conv(self, step: steps.ConvStep, y: Argument) -> Launches:
        taps, channels = step.weights.shape
        x = Runs.of(step.x, _CONV_GROUP if channels % _CONV_GROUP == 0 else channels)
        ring = Ring.of(x=x, history=taps - step.right_taps - 1)
        state = self._ring_arguments(ring, x=step.x)
        arguments = dict(state, y=y, weights=self.start(step.weights), operands=self.starts(step.operands))
        return [
            Launch(ConvKernel(ring, Epilogue.of(step), step.right_taps), arguments, costs.conv(step)),
            Launch(RememberKernel(ring), state, waits=True),
        ]

    def _delta(self, step: steps.DeltaStep, y: Argument) -> Launches:
        remembered = dict(k=step.k, v=step.v, g=step.g, beta=step.beta)
        ring = Ring.of(history=0, **{name: Runs.of(view) for name, view in remembered.items()})
        kernel = DeltaKernel(ring, Runs.of(step.q), step.scale, self._target.lanes, step.decay_history)
        state = self._ring_arguments(ring, **remembered)
        arguments: Named[Argument] = dict(
            state,
            matrices_offset=self.state.reserve_recurrent(kernel.matrix_floats),
            y=y,
            q=self._base(step.q),
            preview_weights=self.starts(step.preview_weights),
        )
        return [Launch(kernel, arguments, costs.delta(step)), Launch(RememberKernel(ring), state, waits=True)]

    def _ring_arguments(self, ring: Ring, **sources: View) -> Named[Argument]:
        bases = {name: self._base(view) for name, view in sources.items()}
        return dict(_SEGMENTS, ring_offset=self.state.reserve_recurrent(ring.floats), sources=bases)

    def _base(self, view: View) -> Argument:
        """`Runs` count from the start of their buffer."""
        return self.address(view.buffer)
