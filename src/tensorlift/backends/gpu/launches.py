"""Chooses the GPU's kernels for each step of a plan."""

from collections.abc import Mapping
from typing import BinaryIO

import numpy as np

from tensorlift.arithmetic import ceil_div
from tensorlift.backends import costs
from tensorlift.backends.gpu import kernels
from tensorlift.backends.gpu.chunks import MOST_KEY_SIZE
from tensorlift.backends.gpu.formulas import Binding, Operand
from tensorlift.backends.gpu.kernels import AnyKernel
from tensorlift.backends.gpu.kernels.attention import MOST_HEAD_SIZE, MOST_SPLITS
from tensorlift.backends.gpu.kernels.base import SHORT_ROWS, Runs
from tensorlift.backends.gpu.kernels.pages import Pages
from tensorlift.backends.gpu.kernels.ring import Ring
from tensorlift.backends.gpu.kernels.routing import MOST_CANDIDATES
from tensorlift.backends.gpu.layout import Layout, rotation, stored_bits
from tensorlift.backends.image import PAGE_TOKENS, Argument
from tensorlift.backends.launcher import Launch, Launcher
from tensorlift.errors import TensorliftError
from tensorlift.plan import Plan, steps
from tensorlift.plan.formula import Formula, X
from tensorlift.plan.previews import CoresetStep
from tensorlift.plan.steps import stride_of
from tensorlift.plan.views import Operands, View
from tensorlift.weights.store import Placed, Stack

_SEGMENTS, _TILES = Argument("segments"), Argument("tiles")
_SPANS = {"rows": Argument("tokens"), "segments": _SEGMENTS, "owners": Argument("owners")}


class GpuLauncher(Launcher[AnyKernel]):
    # Twice the CPU's rows, so that an expert gets enough of them to fill a tile.
    max_rows, cache_line = 1024, 128

    def __init__(self, plan: Plan, weights: str, places: Mapping[Stack, Placed], file: BinaryIO) -> None:
        super().__init__(plan, weights, places, file)
        self.names: dict[AnyKernel, str] = {}
        self._rows = Argument("tokens")

    def define(self, launch: Launch[AnyKernel]) -> str:
        if (kernel := launch.kernel) not in self.names:
            namesakes = sum(other.name == kernel.name for other in self.names)
            self.names[kernel] = f"{kernel.name}.{namesakes}" if namesakes else kernel.name
        return self.names[kernel]

    def choose(self, step: steps.Step, rows: Argument, y: Argument) -> None:
        self._rows = rows
        match step:
            case steps.RowStep(formula, operands) if cols := step.cols:
                groups = {name: self._runs(view) for name, view in operands.items()}
                self._fold(formula, groups, y, 1 if formula.is_fold else cols)
            case steps.RowStep(formula, operands):
                self._map(formula, operands, step.output, y)
            case steps.SelectStep():
                x, chosen = self.start(step.x), Argument("wanted_rows")
                self.add(kernels.SelectKernel(step.x.size), rows=rows, y=y, x=x, chosen=chosen)
            case steps.LookupStep():
                layout, table, rotating = self._stored(step)
                runs, ids = self._runs(step.ids, step.ids.size)
                self.add(kernels.LookupKernel(layout, runs), rows=rows, y=y, ids=ids, table=table, **rotating)
            case steps.TopKStep():
                runs, x = self._candidates(step.x)
                self.add(kernels.TopKKernel(runs, step.output.shape[-1]), rows=rows, y=y, x=x)
            case CoresetStep():
                runs, x = self._candidates(step.x)
                self.add(kernels.CoresetKernel(runs, step.count, step.top_p), segments=_SEGMENTS, y=y, x=x)
            case steps.GatherStep():
                (runs, x), (choices, indices) = self._runs(step.x), self._runs(step.indices)
                self.add(kernels.GatherKernel(step.output.size, runs, choices), rows=rows, y=y, x=x, indices=indices)
            case steps.MatmulStep():
                self._matmul(step, y)
            case steps.AttentionStep():
                self._attention(step, y)
            case steps.ConvStep():
                self._conv(step, y)
            case steps.DeltaStep():
                self._delta(step, y)
            case steps.ScanStep():
                self._scan(step, y)
            case _:
                raise TypeError(f"{type(step).__name__} has no GPU kernel")

    def _map(self, formula: Formula, operands: Operands, output: View, y: Argument) -> None:
        tables: list[np.ndarray] = []

        def operand(name: str, view: View, is_in_order: bool) -> Operand:
            if not is_in_order:
                tables.append(view.columns.ravel())
            return Operand(name, view.stride, dtype=view.buffer.dtype, table=None if is_in_order else len(tables) - 1)

        inputs = tuple(operand(name, x, x.is_shared or x.is_contiguous) for name, x in operands.items())
        kernel = kernels.MapKernel(output.size, Binding(formula, inputs), operand("y", output, output.is_whole))
        starts = {
            x.name: self.start(view) if x.table is None else self.address(view.buffer)
            for x, view in zip(inputs, operands.values(), strict=True)
        }
        stored = Argument("vectors", self.file.write([np.array(tables, np.int32)])) if tables else None
        self.add(kernel, rows=self._rows, y=y, tables=stored, operands=starts)

    def _fold(
        self,
        formula: Formula,
        operands: dict[str, tuple[Runs, Argument]],
        y: Argument,
        width: int,
        dtype: str = "float32",
        factors: Argument | None = None,
        rotation: Argument | None = None,
    ) -> None:
        binding = Binding(formula, tuple(Operand(name, runs.stride, runs.step) for name, (runs, _) in operands.items()))
        (x, _), starts = operands["x"], {name: start for name, (_, start) in operands.items()}
        kernel = kernels.RowKernel(binding, x.groups, x.size, width, dtype, rotates=bool(rotation))
        self.add(kernel, rows=self._rows, y=y, operands=starts, factors=factors, rotation=rotation)

    def _runs(self, view: View, size: int | None = None) -> tuple[Runs, Argument]:
        """By default, the groups lie along the view's last axis. They are copied unless they are evenly spaced."""
        size = size or view.shape[-1]
        starts = range(0, view.size, size) if view.is_shared else view.runs(size)
        assert starts is not None
        if len(gaps := set(np.diff(starts).tolist())) <= 1:
            return Runs(view.stride, min(gaps, default=0), len(starts), size), self.start(view)
        copy = self.workspace(4 * self.max_rows * view.size)
        self._map(X, Operands(x=view), View.fresh(view.size, dtype=view.buffer.dtype), copy)
        return Runs(view.size, size, len(starts), size), copy

    def _candidates(self, view: View) -> tuple[Runs, Argument]:
        _check_size("a top k", "candidates", view.shape[-1], MOST_CANDIDATES)
        return self._runs(view)

    def _stored(self, step: steps.LookupStep | steps.MatmulStep) -> tuple[Layout, Argument, dict[str, Argument | None]]:
        """The matrices' layout and rows, and the factors and rotation of quantised ones."""
        stack = Stack.of(step, self.bits)
        file, offset, dtype, experts, outputs, depth, bits, *_ = self.place(step)
        layout = Layout(dtype, stored_bits(bits), experts, len(stack.matrices), outputs, depth)
        if not layout.bits:
            return layout, Argument(file, offset), dict(factors=None, rotation=None)
        factors, matrix = Argument(file, offset), Argument("vectors", self.file.vector(rotation(layout.bits)))
        return layout, Argument(file, offset + 4 * layout.padded_depth), dict(factors=factors, rotation=matrix)

    def _matmul(self, step: steps.MatmulStep, y: Argument) -> None:
        layout, matrices, rotating = self._stored(step)
        (x, source), depth, order = self._runs(step.x, layout.depth), layout.padded_depth, None
        # A token's experts often share one row, which is then staged once.
        distinct = Runs(x.stride, x.step, x.groups if x.step else 1, x.size)
        staged = self.workspace(4 * self.max_rows * distinct.groups * depth)
        vectors = {name: self._runs(view) for name, view in step.vectors.items()}
        self._fold(step.prologue, dict(vectors, x=(distinct, source)), staged, depth, layout.row_type, **rotating)
        if step.expert_ids:
            choices, ids = self._runs(step.expert_ids, 1)
            order = self.workspace(4 * layout.experts * (1 + self.max_rows * choices.groups))
            self.add(kernels.SortKernel(choices, layout.experts), rows=self._rows, y=order, ids=ids)
        rows = Runs(distinct.groups * depth, depth * bool(x.step), x.groups, depth)
        kernel = kernels.MatmulKernel(layout, rows, _epilogue(step, *step.matrices), routed=bool(order))
        cost = costs.matmul(step, layout.experts, layout.outputs, layout.depth, layout.row_bytes, layout.row_type)
        operands = self.starts(step.operands)
        self.add(kernel, cost, rows=self._rows, y=y, x=staged, matrices=matrices, order=order, operands=operands)

    def _attention(self, step: steps.AttentionStep, y: Argument) -> None:
        (q, queries), (k, keys), (v, values) = map(self._runs, (step.q, step.k, step.v))
        _check_size("attention", "elements in a head", max(q.size, v.size), MOST_HEAD_SIZE)
        cost = costs.attention(step)
        sinks, slopes, by_distance, by_key = (
            self.start(x) if x else None for x in (step.sinks, step.slopes, step.distance_bias, step.key_bias)
        )
        pages = Pages(step.cache_type, self.pool(step), k.groups, k.size, v.size, q.groups if by_key else 0)
        state = dict(_SPANS, offset=self.reserve_in_pages(step, pages.bytes))
        splits = min(MOST_SPLITS, ceil_div(cost.reach or self.plan.context, PAGE_TOKENS))
        partials = self.workspace(4 * SHORT_ROWS * q.groups * splits * (v.size + 4))
        results, sink_stride = dict(y=y, partials=partials, sinks=sinks), stride_of(step.sinks)
        table = stride_of(step.distance_bias), step.distances
        attend = kernels.AttentionKernel(pages, q, step.scale, step.mask, step.softcap, splits, sink_stride, *table)
        store = kernels.StoreKernel(pages, k, v, stride_of(step.key_bias))
        if self.stores_keys(step):
            self.add(store, k=keys, v=values, key_bias=by_key, **state)
        self.add(attend, cost, tiles=_TILES, q=queries, slopes=slopes, distance_bias=by_distance, **state, **results)
        self.add(kernels.MergeKernel(q.groups, v.size, splits, sink_stride, bool(by_key)), **results)

    def _conv(self, step: steps.ConvStep, y: Argument) -> None:
        (runs, x), (taps, _) = self._runs(step.x, step.x.size), step.weights.shape
        ring = Ring(("x",), (runs,), history=taps - step.right_taps - 1)
        state = dict(_SPANS, offset=self.reserve_recurrent(ring.floats))
        kernel = kernels.ConvKernel(runs.size, ring, _epilogue(step, "x"), step.right_taps)
        weights = self.start(step.weights)
        self.add(kernel, costs.conv(step), y=y, x=x, weights=weights, operands=self.starts(step.operands), **state)
        self.add(kernels.RememberKernel(runs.size, ring), sources={"x": x}, **state)

    def _delta(self, step: steps.DeltaStep, y: Argument) -> None:
        queries, q = self._runs(step.q)
        parts, sources = {}, {}
        for name, view in dict(k=step.k, v=step.v, g=step.g, beta=step.beta).items():
            parts[name], sources[name] = self._runs(view)
        _check_size("a delta rule", "elements in a key", queries.size, MOST_KEY_SIZE)
        ring, exact = Ring(tuple(parts), tuple(parts.values())), step.product_type == "float32"
        kernel = kernels.DeltaKernel(ring, queries, parts["v"].groups, parts["v"].size, step.scale, exact)
        offset = self.reserve_recurrent(ring.floats + kernel.matrix_floats)
        self.add(kernel, costs.delta(step), segments=_SEGMENTS, offset=offset, y=y, q=q, sources=sources)
        self.add(kernels.RememberKernel(max(step.k.size, step.v.size), ring), offset=offset, sources=sources, **_SPANS)
        if step.preview_weights:
            preview = kernels.PreviewKernel(queries, parts["k"], parts["v"], parts["g"], step.decay_history, exact)
            inputs = {name: sources[name] for name in ("k", "v", "g")} | self.starts(step.preview_weights)
            self.add(preview, segments=_SEGMENTS, tiles=_TILES, y=y, q=q, **inputs)

    def _scan(self, step: steps.ScanStep, y: Argument) -> None:
        vectors = Operands({name: view for name, view in step.operands.items() if view.is_shared})
        parts, sources = {}, {}
        for name in (name for name in step.operands if name not in vectors):
            parts[name], sources[name] = self._runs(step.operands[name])
        ring = Ring(tuple(parts), tuple(parts.values()))
        kernel = kernels.ScanKernel(step.sweeps, ring, tuple(vectors))
        starts = [np.multiply(step.groups[name], view.shape[-1]) for name, view in vectors.items()]
        groups = Argument("vectors", self.file.write([np.array([*map(step.groups.get, parts), *starts], np.int32)]))
        state = dict(offset=self.reserve_recurrent(ring.floats + step.sweeps.items * kernel.item_floats))
        operands = dict(sources=sources, vectors=self.starts(vectors))
        self.add(kernel, costs.scan(step), segments=_SEGMENTS, y=y, groups=groups, **state, **operands)
        if parts:
            widest = max(runs.groups * runs.size for runs in parts.values())
            self.add(kernels.RememberKernel(widest, ring), sources=sources, **state, **_SPANS)


def _epilogue(step: steps.MatmulStep | steps.ConvStep, *results: str) -> Binding:
    return Binding(step.epilogue, tuple(Operand(name, view.stride) for name, view in step.operands.items()), results)


def _check_size(what: str, of: str, size: int, most: int) -> None:
    if size > most:
        raise TensorliftError(f"on a GPU, {what} takes at most {most} {of}, and this model has {size}. Use the CPU")
