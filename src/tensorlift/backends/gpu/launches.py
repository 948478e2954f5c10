"""Chooses the kernels for each step of a plan, and gives them their weights and state."""

from typing import NamedTuple

import numpy as np

from tensorlift.backends import costs
from tensorlift.backends.gpu import kernels
from tensorlift.backends.gpu.arena import MAX_ROWS, Arena
from tensorlift.backends.gpu.chunks import MOST_KEY_SIZE
from tensorlift.backends.gpu.kernels.attention import MOST_HEAD_SIZE, MOST_SPLITS
from tensorlift.backends.gpu.kernels.base import SHORT_ROWS, Runs
from tensorlift.backends.gpu.kernels.pages import Pages
from tensorlift.backends.gpu.kernels.ring import Ring
from tensorlift.backends.gpu.kernels.routing import MOST_CANDIDATES
from tensorlift.backends.gpu.layout import RowStore
from tensorlift.backends.image import PAGE_TOKENS, Argument, Cost
from tensorlift.backends.state import StateLayout
from tensorlift.errors import TensorliftError
from tensorlift.plan import Plan, steps
from tensorlift.plan.formula import COPY, Formula
from tensorlift.plan.steps import RowOp, Step, View
from tensorlift.weights.precision import quantised_bits

_SEGMENTS, _OWNERS, _TILES = Argument("segments"), Argument("owners"), Argument("tiles")
_CACHE_LINE = 128


class Launch(NamedTuple):
    kernel: kernels.AnyKernel
    arguments: list[Argument]
    cost: Cost = Cost()


class Launcher:
    def __init__(self, plan: Plan, store: RowStore, weights: str) -> None:
        self._plan, self._store, self._bits = plan, store, quantised_bits(plan, weights)
        self.arena = Arena(plan, store)
        self.state = StateLayout(_CACHE_LINE)
        # Keys and values are cached in the type of the weights that came before them.
        self._cache_type = "float32"
        self._rows = Argument("rows")
        self._launches: list[Launch] = []

    def inputs(self) -> Launch:
        targets = map(self.arena.address, (self._plan.ids, self._plan.positions))
        return Launch(kernels.InputKernel(), [Argument("rows"), _SEGMENTS, _OWNERS, Argument("ids"), *targets])

    def launches(self, step: Step, rows: Argument) -> list[Launch]:
        self._rows, self._launches = rows, []
        self.arena.start_step()
        y, x, width = self.arena.address(step.output.buffer), step.inputs[0], step.output.buffer.width
        match step:
            case steps.MapStep():
                self._map(step.formula, y, step.output, step.inputs)
            case steps.RowStep(op=op):
                runs, source = self._runs(x, op.cols)
                kernel = kernels.RowKernel(op.kind, runs, width // runs.groups, op.eps, op.weighted, op.biased)
                self._add(kernel, rows, y, source, *map(self.arena.start, step.inputs[1:]))
            case steps.SelectStep():
                self._add(kernels.SelectKernel(width), rows, y, self.arena.start(x), Argument("wanted"))
            case steps.LookupStep():
                table, (ids, source) = self._store.matrices([step.table], self._bits.get(step)), self._runs(x, 0)
                self._add(
                    kernels.LookupKernel(table.layout, ids), rows, y, source, *_weights(table.offset, *table.rotating)
                )
            case steps.TopKStep():
                runs, source = self._candidates(x)
                self._add(kernels.TopKKernel(runs, step.output.columns.shape[-1]), rows, y, source)
            case steps.CoresetStep():
                runs, source = self._candidates(x)
                self._add(kernels.CoresetKernel(runs, step.count, step.top_p), _SEGMENTS, y, source)
            case steps.GatherStep():
                (values, indices), sources = zip(*map(self._runs, step.inputs), strict=True)
                self._add(kernels.GatherKernel(values, indices, width), rows, y, *sources)
            case steps.MatmulStep():
                self._matmul(step, y)
            case steps.AttentionStep():
                self._attention(step, y)
            case steps.ConvStep():
                self._conv(step, y)
            case steps.DeltaStep():
                self._delta(step, y)
            case _:
                raise TypeError(f"{type(step).__name__} has no GPU kernel")
        return self._launches

    def _add(self, kernel: kernels.AnyKernel, *arguments: Argument, cost: Cost | None = None) -> None:
        self._launches.append(Launch(kernel, list(arguments), cost or Cost()))

    def _map(self, formula: Formula, y: Argument, output: View, inputs: list[View]) -> None:
        views = [output, *inputs]
        gathered = (not output.is_whole, *(not (x.is_shared or x.is_contiguous) for x in inputs))
        tables = self.arena.table(np.stack([x.columns.ravel() for x in views])) if any(gathered) else y
        sources = [self.arena.address(x.buffer) if far else self.arena.start(x) for x, far in zip(inputs, gathered[1:])]  # noqa: B905
        kernel = kernels.MapKernel(formula, output.columns.size, steps.row_strides(views), gathered)
        self._add(kernel, self._rows, y, tables, *sources)

    def _runs(self, view: View, length: int | None = None) -> tuple[Runs, Argument]:
        """Groups of `length`, of the last axis by default, or for 0 of all. They are copied unless evenly spaced."""
        size = view.columns.shape[-1] if length is None else length or view.columns.size
        starts = view.runs(size)
        assert starts is not None
        if len(gaps := set(np.diff(starts).tolist())) <= 1:
            return Runs(view.buffer.width, min(gaps, default=0), len(starts), size), self.arena.start(view)
        copy = self.arena.scratch(4 * MAX_ROWS * view.columns.size)
        self._map(COPY, copy, View.fresh(view.columns.size), [view])
        return Runs(view.columns.size, size, len(starts), size), copy

    def _candidates(self, view: View) -> tuple[Runs, Argument]:
        _check_size("a top k", "candidates", view.columns.shape[-1], MOST_CANDIDATES)
        return self._runs(view)

    def _matmul(self, step: steps.MatmulStep, y: Argument) -> None:
        layout, offset, rotating = self._store.matrices(step.matrices, self._bits.get(step))
        self._cache_type, depth = layout.dtype, layout.padded_depth
        (x, source), order = self._runs(step.inputs[0], layout.depth), y
        # A token's experts often share one row, which is then prepared once.
        distinct = Runs(x.stride, x.step, x.groups if x.step else 1, x.size)
        prepared, norm = self.arena.scratch(4 * MAX_ROWS * distinct.groups * depth), step.norm or RowOp("sum", 0)
        kind, vectors = (norm.kind, step.prologue_inputs[1:]) if step.norm else ("copy", [])
        prepare = kernels.RowKernel(kind, distinct, depth, *norm[2:], layout.row_type, bool(rotating))
        self._add(prepare, self._rows, prepared, source, *map(self.arena.start, vectors), *_weights(*rotating))
        if step.routed:
            ids, source = self._runs(step.inputs[1], 1)
            order = self.arena.scratch(4 * layout.experts * (1 + MAX_ROWS * ids.groups))
            self._add(kernels.SortKernel(ids, layout.experts), self._rows, order, source)
        rows, operands = Runs(distinct.groups * depth, depth * bool(x.step), x.groups, depth), step.epilogue_inputs
        kernel = kernels.MatmulKernel(layout, rows, step.epilogue, steps.row_strides(operands), step.routed)
        cost = costs.matmul(step, layout.experts, layout.outputs, layout.depth, layout.row_bytes, layout.row_type)
        self._add(
            kernel, self._rows, y, prepared, *_weights(offset), order, *map(self.arena.start, operands), cost=cost
        )

    def _attention(self, step: steps.AttentionStep, y: Argument) -> None:
        (q, k, v), (queries, *sources) = zip(*map(self._runs, step.inputs[:3]), strict=True)
        _check_size("attention", "elements in a head", max(q.size, v.size), MOST_HEAD_SIZE)
        cost, sinks = costs.attention(step, self._cache_type), list(map(self.arena.start, step.inputs[3:]))
        pages = Pages(self._cache_type, self.state.pool(cost.reach), k.groups, k.size, v.size)
        offset = self.state.reserve_in_pages(cost.reach, pages.bytes)
        splits = min(MOST_SPLITS, -(-(cost.reach or self._plan.context) // PAGE_TOKENS))
        partials = self.arena.scratch(4 * SHORT_ROWS * q.groups * splits * (v.size + 4))
        attend, spans = kernels.AttentionKernel(pages, q, step.scale, step.mask, step.softcap, splits), self._spans
        self._add(kernels.StoreKernel(pages, k, v), *spans, offset, *sources)
        self._add(attend, *spans, _TILES, offset, y, partials, queries, *sinks, cost=cost)
        self._add(kernels.MergeKernel(q.groups, v.size, splits), y, partials, *sinks)

    def _conv(self, step: steps.ConvStep, y: Argument) -> None:
        (x, source), others = self._runs(step.inputs[0], 0), map(self.arena.start, step.inputs[1:])
        ring = Ring((x,), history=len(step.inputs[1].columns) - step.right_taps - 1)
        kernel = kernels.ConvKernel(ring, step.epilogue, steps.row_strides(step.inputs[2:]), step.right_taps)
        offset = self.state.reserve_recurrent(ring.floats)
        self._add(kernel, *self._spans, offset, y, source, *others, cost=costs.conv(step))
        self._add(kernels.RememberKernel(ring), *self._spans, offset, source)

    def _delta(self, step: steps.DeltaStep, y: Argument) -> None:
        (q, k, v, g, beta), sources = zip(*map(self._runs, step.inputs[:5]), strict=True)
        _check_size("a delta rule", "elements in a key", k.size, MOST_KEY_SIZE)
        ring, exact = Ring((k, v, g, beta)), self._cache_type == "float32"
        kernel = kernels.DeltaKernel(ring, q, v.groups, v.size, step.scale, exact)
        offset = self.state.reserve_recurrent(ring.floats + kernel.matrix_floats)
        self._add(kernel, _SEGMENTS, offset, y, *sources, cost=costs.delta(step))
        self._add(kernels.RememberKernel(ring), *self._spans, offset, *sources[1:])
        for weights in step.inputs[5:]:
            preview = kernels.PreviewKernel(q, k, v, g, step.decay_history, exact)
            self._add(preview, _SEGMENTS, _TILES, y, *sources[:4], self.arena.start(weights))

    @property
    def _spans(self) -> list[Argument]:
        return [self._rows, _SEGMENTS, _OWNERS]


def _weights(*offsets: int) -> list[Argument]:
    return [Argument("weights", offset) for offset in offsets]


def _check_size(what: str, of: str, size: int, most: int) -> None:
    if size > most:
        raise TensorliftError(f"on a GPU, {what} takes at most {most} {of}, and this model has {size}. Use the CPU")
