"""Chooses the CPU's kernels for each step of a plan."""

from collections.abc import Callable, Hashable, Mapping
from typing import BinaryIO, Protocol

from tensorlift.backends import costs
from tensorlift.backends.arguments import Named, mapped
from tensorlift.backends.cpu.builder import Module
from tensorlift.backends.cpu.dispatch import add_team_functions
from tensorlift.backends.cpu.kernels.attention import AttentionKernel
from tensorlift.backends.cpu.kernels.biases import DistanceTable
from tensorlift.backends.cpu.kernels.blocks import Routing
from tensorlift.backends.cpu.kernels.conv import ConvKernel
from tensorlift.backends.cpu.kernels.delta import DeltaKernel
from tensorlift.backends.cpu.kernels.formulas import Epilogue
from tensorlift.backends.cpu.kernels.int8_cache import BytePanels
from tensorlift.backends.cpu.kernels.latents import LatentLayout
from tensorlift.backends.cpu.kernels.lookup import LookupKernel, SelectKernel
from tensorlift.backends.cpu.kernels.matmul import MatmulKernel
from tensorlift.backends.cpu.kernels.page_softmax import MergeKernel, Splitting
from tensorlift.backends.cpu.kernels.pages import Int8Layout, PageLayout, StoreKernel
from tensorlift.backends.cpu.kernels.pooling import PoolKernel
from tensorlift.backends.cpu.kernels.preview import CoresetKernel
from tensorlift.backends.cpu.kernels.products import tile_for
from tensorlift.backends.cpu.kernels.ring import RememberKernel, Ring
from tensorlift.backends.cpu.kernels.routing import GatherKernel, TopKKernel
from tensorlift.backends.cpu.kernels.rows import RowKernel
from tensorlift.backends.cpu.kernels.runs import Runs
from tensorlift.backends.cpu.kernels.scan import ScanKernel
from tensorlift.backends.cpu.kernels.staging import StageKernel
from tensorlift.backends.cpu.kernels.text_attention import TextAttentionKernel
from tensorlift.backends.cpu.solo import add_solo_function
from tensorlift.backends.cpu.targets import Target
from tensorlift.backends.cpu.values import CACHE_LINE, Int, Pointer
from tensorlift.backends.image import MAX_ROWS, PAGE_TOKENS, Argument, Stream
from tensorlift.backends.launcher import Launch, Launcher
from tensorlift.errors import BadValueError
from tensorlift.plan import LOGITS, Plan, steps
from tensorlift.plan.delta import as_scan
from tensorlift.plan.previews import CoresetStep
from tensorlift.plan.steps import stride_of
from tensorlift.plan.views import View
from tensorlift.reference.mixers import BIASES
from tensorlift.weights.store import Placed, Stack

_SEGMENTS = Argument("segments")
# A convolution's channels are shared out in groups of about this many.
_CONV_GROUP = 256


class Emitter(Hashable, Protocol):
    @property
    def name(self) -> str: ...

    @property
    def emit(self) -> Callable[..., None]: ...


class CpuLauncher(Launcher[Emitter]):
    max_rows, cache_line = MAX_ROWS, CACHE_LINE

    def __init__(
        self, plan: Plan, weights: str, places: Mapping[Stack, Placed], file: BinaryIO, target: Target
    ) -> None:
        super().__init__(plan, weights, places, file)
        self._target, self.module = target, Module(target)
        self._names: dict[Hashable, str] = {}
        add_team_functions(self.module)
        if plan.encoding:
            add_solo_function(self.module)

    def define(self, launch: Launch[Emitter]) -> str:
        types: Named[type] = mapped(launch.arguments, lambda x: Pointer if x.is_pointer else Int)
        kernel = launch.kernel
        # A kernel's code also depends on its optional arguments, such as attention's sinks.
        if (key := (kernel, repr(types))) not in self._names:
            self._names[key] = self.module.kernel(kernel.name, kernel.emit, types)
        return self._names[key]

    def choose(self, step: steps.Step, rows: Argument, y: Argument) -> None:
        match step:
            case steps.RowStep():
                self.add(RowKernel.of(step), rows=rows, y=y, operands=self._bases(step.operands))
            case steps.SelectStep(x):
                self.add(SelectKernel(x.size), rows=rows, y=y, x=self.start(x), chosen=Argument("wanted_rows"))
            case steps.LookupStep(ids):
                place = self.place(step)
                lookup = LookupKernel(place.panels(self._target), ids.size, ids.stride)
                self.add(lookup, rows=rows, y=y, ids=self.start(ids), table=Argument(place.file, place.offset))
            case steps.TopKStep(x):
                self.add(TopKKernel(Runs.of(x), step.output.shape[-1]), rows=rows, y=y, x=self._base(x))
            case steps.GatherStep(x, indices):
                gather = GatherKernel(Runs.of(x), Runs.of(indices))
                self.add(gather, rows=rows, y=y, x=self._base(x), indices=self._base(indices))
            case CoresetStep(x):
                self.add(CoresetKernel(Runs.of(x), step.count, step.top_p), segments=_SEGMENTS, y=y, x=self._base(x))
            case steps.MatmulStep():
                self._matmul(step, rows, y)
            case steps.PoolStep(x, op):
                self.add(PoolKernel(op, x.size, x.stride), segments=_SEGMENTS, y=y, x=self.start(x))
            case steps.AttentionStep() if self.plan.encoding:
                self._text_attention(step, y)
            case steps.AttentionStep():
                self._attention(step, y)
            case steps.ConvStep():
                self._conv(step, y)
            case steps.DeltaStep():
                self._delta(step, y)
            case steps.ScanStep():
                self._scan(step, y)
            case _:
                raise TypeError(f"{type(step).__name__} has no CPU kernel")

    def _matmul(self, step: steps.MatmulStep, tokens: Argument, y: Argument) -> None:
        place = self.place(step)
        panels, offset, experts, outputs = place.panels(self._target), place.offset, place.experts, place.outputs
        weights, source, routing = Argument(place.file, offset), Runs.of(step.x, panels.depth), None
        if step.expert_ids:
            routing = Routing(experts, Runs.of(step.expert_ids, 1), share_input=len(set(source.starts)) == 1)
            source = Runs(source.stride, source.starts[:1], source.size) if routing.share_input else source
        tile = tile_for(self._target, panels)
        staged = self.workspace(tile.staged_bytes(MAX_ROWS * len(source)))
        rows = dict(tokens=tokens, staged=staged)
        stage, factors = StageKernel(panels, source, step.prologue), weights if panels.header_bytes else None
        self.add(stage, x=self._base(step.x), vectors=self.starts(step.vectors), factors=factors, **rows)

        multiply = MatmulKernel(panels, outputs, step.repeat, tuple(step.matrices), Epilogue.of(step), routing)
        cost = costs.matmul(step, experts, outputs, panels.depth, panels.bytes / panels.width, tile.product_type)
        streamed = 0 if routing else panels.count(outputs)
        stream = Stream(offset + panels.header_bytes, streamed, len(step.matrices) * panels.bytes)
        ids, operands = self._base(step.expert_ids) if step.expert_ids else None, self.starts(step.operands)
        is_head = step.output.buffer is self.plan.entries[LOGITS].output and step.is_plain and not self.plan.encoding
        choices = dict(expert_ids=ids, shortlist=Argument("shortlist") if is_head else None)
        self.add(multiply, cost, stream, y=y, weights=weights, operands=operands, **choices, **rows)

    def _attention(self, step: steps.AttentionStep, y: Argument) -> None:
        q, k, v = map(Runs.of, (step.q, step.k, step.v))
        keys, values = (self._target.panels(step.cache_type, depth) for depth in (q.size, PAGE_TOKENS))
        is_int8, kind = self.plan.kv == "int8", LatentLayout if step.is_latent else PageLayout
        if is_int8 and step.is_latent:
            raise BadValueError("kv='int8' does not take latent attention, which caches only its latent. Leave kv out")
        if is_int8:
            kind, keys, values = Int8Layout, BytePanels(*keys), BytePanels(*values)
        cost = costs.attention(step, self.plan.kv, step.is_latent)
        sinks, slopes, by_distance, by_key = (
            self.start(x) if x else None for x in (step.sinks, step.slopes, step.distance_bias, step.key_bias)
        )
        layout = kind(self.pool(step), keys, values, len(v), v.size, len(q) // len(v) if by_key else 0)
        pages = dict(segments=_SEGMENTS, page_offset=self.reserve_in_pages(step, layout.bytes))
        if self.stores_keys(step):
            store = StoreKernel(layout, k, v, stride_of(step.key_bias))
            self.add(store, keys=self._base(step.k), values=self._base(step.v), key_bias=by_key, **pages)

        sink_stride = stride_of(step.sinks)
        splitting = Splitting(len(q), v.size, step.mask, self.plan.context, bool(by_key), sink_stride, is_int8)
        results = dict(y=y, partials=self.workspace(splitting.bytes), sinks=sinks)
        table = DistanceTable(stride_of(step.distance_bias), step.distances)
        attend = AttentionKernel(layout, q, step.scale, step.softcap, splitting, table)
        self.add(attend, cost, q=self._base(step.q), slopes=slopes, distance_bias=by_distance, **pages, **results)
        self.add(MergeKernel(splitting), segments=_SEGMENTS, **results)

    def _text_attention(self, step: steps.AttentionStep, y: Argument) -> None:
        q, k, v = map(Runs.of, (step.q, step.k, step.v))
        biases = {name: x.reshaped(len(q), -1) for name in ("sinks", *BIASES) if (x := getattr(step, name))}
        runs, bases = _stored_runs(biases), self._bases(biases)
        # Beside quantised matmuls, the rounding to bfloat16 is too small to show.
        is_quantised = self.bits or any(isinstance(x, steps.MatmulStep) and x.coding for x in self.plan.steps)
        dtype = "bfloat16" if is_quantised or step.cache_type == "bfloat16" else "float32"
        kernel = TextAttentionKernel(q, k, v, step.scale, step.softcap, step.mask, dtype, runs, step.buckets)
        operands = dict(q=self._base(step.q), keys=self._base(step.k), values=self._base(step.v))
        cost = costs.text_attention(step, dtype)
        self.add(kernel, cost, segments=_SEGMENTS, lengths=Argument("lengths"), y=y, biases=bases, **operands)

    def _conv(self, step: steps.ConvStep, y: Argument) -> None:
        taps, channels = step.weights.shape
        x = Runs.of(step.x, _CONV_GROUP if channels % _CONV_GROUP == 0 else channels)
        ring = Ring.of(x=x, history=taps - step.right_taps - 1)
        kernel, state = ConvKernel(ring, Epilogue.of(step), step.right_taps), self._ring_arguments(ring, x=step.x)
        weights, operands = self.start(step.weights), self.starts(step.operands)
        self.add(kernel, costs.conv(step), y=y, weights=weights, operands=operands, **state)
        self.add(RememberKernel(ring), **state)

    def _delta(self, step: steps.DeltaStep, y: Argument) -> None:
        scan, state, own = self._scan_of(as_scan(step))
        heads = dict(q=step.q, k=step.k, v=step.v, g=step.g)
        kernel = DeltaKernel(
            scan, tuple((name, Runs.of(x)) for name, x in heads.items()), step.scale, step.decay_history
        )
        block, weights = {name: self._base(x) for name, x in heads.items()}, self.starts(step.preview_weights)
        self.add(kernel, costs.delta(step), y=y, block=block, preview_weights=weights, **state, **own)
        self.add(RememberKernel(scan.ring), **state)

    def _scan(self, step: steps.ScanStep, y: Argument) -> None:
        kernel, state, own = self._scan_of(step)
        self.add(kernel, costs.scan(step), y=y, **state, **own)
        self.add(RememberKernel(kernel.ring), **state)

    def _scan_of(self, step: steps.ScanStep) -> tuple[ScanKernel, Named[Argument], Named[Argument]]:
        """With the arguments of its ring, and its others."""
        remembered = {name: view for name, view in step.operands.items() if name in step.replayed}
        direct = {name: view for name, view in step.operands.items() if name not in step.replayed}
        ring = Ring.of(history=0, **{name: Runs.of(view) for name, view in remembered.items()})
        state = self._ring_arguments(ring, **remembered)
        runs, bases = _stored_runs(direct), self._bases(direct)
        kernel = ScanKernel(step.sweeps, ring, runs, tuple(step.groups.items()))
        return kernel, state, dict(states_offset=self.reserve_recurrent(kernel.state_floats), direct=bases)

    def _ring_arguments(self, ring: Ring, **sources: View) -> Named[Argument]:
        bases = {name: self._base(view) for name, view in sources.items()}
        return dict(segments=_SEGMENTS, ring_offset=self.reserve_recurrent(ring.floats), sources=bases)

    def _base(self, view: View) -> Argument:
        """`Runs` count from the start of their buffer."""
        return self.address(view.buffer)

    def _bases(self, views: Mapping[str, View]) -> dict[str, Argument]:
        return {name: self.start(x) if x.is_shared else self._base(x) for name, x in views.items()}


def _stored_runs(views: Mapping[str, View]) -> tuple[tuple[str, Runs], ...]:
    """A shared view is stored contiguously."""
    return tuple((name, Runs.of(View.shared(x.columns) if x.is_shared else x)) for name, x in views.items())
