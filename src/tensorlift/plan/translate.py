"""Turns each spec into unfused steps, and each layout spec into a view."""

from functools import partial, reduce

import numpy as np

from tensorlift import specs
from tensorlift.plan.formula import Formula
from tensorlift.plan.statics import Statics
from tensorlift.plan.steps import (
    AttentionStep,
    ConvStep,
    CoresetStep,
    DeltaStep,
    GatherStep,
    LookupStep,
    MapStep,
    MatmulStep,
    Matrix,
    RowOp,
    Rows,
    RowStep,
    Step,
    TopKStep,
    View,
)
from tensorlift.reference.layout import rearrange
from tensorlift.reference.rows import rotation_partners
from tensorlift.specs import Program, Spec, Symbol, shape_at, token_axes

MAX_UNROLLED_FOLD = 16

_A, _B, _C, _D, _E = map(Formula.input, range(5))
_SWIGLU = _A * Formula.of("sigmoid", _A) * _B
_ROTATION = _A * _B + _C * _D * _E


class Translator:
    def __init__(self, program: Program, statics: Statics) -> None:
        self._program = program
        self._statics = statics
        self._steps: list[Step] = []
        self._current: list[int] = []
        ids, positions = View.fresh(1, 1), View.fresh(1)
        self.ids, self.positions = ids.buffer, positions.buffer
        self._positions = positions
        self._views: dict[Symbol, View] = {program.inputs[0]: ids}
        preview = program.preview or specs.Preview(())
        self._previews = {symbol: layer for layer in preview.layers for symbol in (layer.conv, layer.y)}
        self._coresets = {coreset.y: coreset for coreset in preview.coresets}

    def translate(self) -> list[Step]:
        """The last step fills a buffer that holds the logits and nothing else."""
        for position, spec in enumerate(self._program.specs):
            self._current = [position]
            if token_axes(self._program.shape(spec.outputs[0])):
                self._views[spec.outputs[0]] = self._translate(spec, self._shape(spec.outputs[0]))
        logits = self._view(self._program.outputs[0])
        last = self._steps[-1].output if self._steps else None
        if last is None or not (logits.is_whole and logits.same_as(last)):
            self._copy(logits)
        return self._steps

    def _translate(self, spec: Spec, shape: tuple[int, ...]) -> View:
        view = self._view
        match spec:
            case specs.ConcatSpec():
                return self._concatenate(spec, shape)
            case specs.LayoutSpec():
                return View(view(spec.inputs[0]).buffer, rearrange(spec, lambda x: view(x).columns, shape))
            case specs.MapSpec():
                numbers = {symbol: Formula.input(number) for number, symbol in enumerate(spec.inputs)}
                operands = (numbers[x] if isinstance(x, Symbol) else x for x in spec.operands)
                return self._map(Formula.of(spec.op, *operands), [view(x) for x in spec.inputs], shape)
            case specs.SwiGluSpec():
                return self._map(_SWIGLU, [view(spec.gate), view(spec.up)], shape)
            case specs.RopeSpec():
                x, (partners, signs) = view(spec.x), rotation_partners(shape[-1], spec.interleaved)
                turned = View(x.buffer, x.columns[..., partners])
                return self._map(_ROTATION, [x, view(spec.cos), turned, View.shared(signs), view(spec.sin)], shape)
            case specs.FoldSpec() if self._is_short_and_strided(spec.x):
                x = view(spec.x)
                terms = [View(x.buffer, columns) for columns in np.split(x.columns, x.columns.shape[-1], axis=-1)]
                combine = partial(Formula.of, "add" if spec.op == "sum" else "max")
                return self._map(reduce(combine, map(Formula.input, range(len(terms)))), terms, shape)
            case specs.FoldSpec():
                return self._rows(RowOp(spec.op, self._shape(spec.x)[-1]), spec.x, shape)
            case specs.L2NormSpec():
                return self._rows(RowOp("l2", spec.cols, float(spec.eps)), spec.x, shape)
            case specs.ReductionSpec(eps=None) if coreset := self._coresets.get(spec.y):
                kept = self._add(CoresetStep([self._groups(spec.x)], View.fresh(*shape), coreset.k, coreset.top_p))
                return self._add(RowStep([kept], View.fresh(*shape), RowOp("softmax", spec.cols)))
            case specs.ReductionSpec(eps=None):
                return self._rows(RowOp("softmax", spec.cols), spec.x, shape)
            case specs.ReductionSpec(eps=specs.Epsilon(eps)):
                scale = [View.shared(self._statics.floats(spec.weight) + spec.offset)] if spec.weight else []
                return self._rows(RowOp("rms", spec.cols, eps, bool(scale)), spec.x, shape, *scale)
            case specs.LayerNormSpec():
                op = RowOp("layer", spec.cols, float(spec.eps), spec.weight is not None, spec.bias is not None)
                return self._rows(op, spec.x, shape, *map(view, spec.inputs[1:]))
            case specs.EmbeddingSpec():
                return self._add(LookupStep([self._in_runs(view(spec.ids))], View.fresh(*shape), (Rows(spec.table),)))
            case specs.LinearSpec():
                return self._linear(spec, shape)
            case specs.AttentionSpec():
                inputs = [self._groups(x) for x in (spec.q, spec.k, spec.v)] + [view(x) for x in spec.inputs[3:]]
                return self._add(AttentionStep(inputs, View.fresh(*shape), spec.scale, spec.mask, spec.softcap))
            case specs.CausalConvSpec():
                return self._conv(spec, shape)
            case specs.GatedDeltaSpec():
                return self._delta(spec, shape)
            case specs.TopKSpec():
                return self._add(TopKStep([self._groups(spec.x)], View.fresh(*shape)))
            case specs.GatherSpec():
                return self._add(GatherStep([self._groups(spec.x), self._groups(spec.indices)], View.fresh(*shape)))
            case specs.ExpertLinearSpec():
                x, ids = self._groups(spec.x), self._in_runs(view(spec.ids), 1)
                matrices: list[Matrix] = [(Rows(spec.weight),)]
                return self._add(
                    MatmulStep([x, ids], View.fresh(*shape), matrices, repeat=ids.columns.size, routed=True)
                )
        raise TypeError(f"{spec.title} has no step")

    def _is_short_and_strided(self, symbol: Symbol) -> bool:
        """A sum over a token's experts is such a fold. As a map, its vectors run along the other axis."""
        cols = self._shape(symbol)[-1]
        return cols <= MAX_UNROLLED_FOLD and self._view(symbol).runs(cols) is None

    def _shape(self, symbol: Symbol) -> tuple[int, ...]:
        return shape_at(self._program.shape(symbol), 1)

    def _view(self, symbol: Symbol) -> View:
        if symbol not in self._views:
            if token_axes(self._program.shape(symbol)):
                rows = self._at_positions(self._statics.table(symbol))
                self._views[symbol] = View(rows.buffer, rows.columns.reshape(self._shape(symbol)))
            else:
                self._views[symbol] = View.shared(self._statics.floats(symbol))
        return self._views[symbol]

    def _at_positions(self, table: Symbol) -> View:
        if table not in self._views:
            lookup = LookupStep([self._positions], View.fresh(*self._shape(table)), (Rows(table),))
            self._steps.append(lookup)
            self._views[table] = lookup.output
        return self._views[table]

    def _add(self, step: Step) -> View:
        step.specs = list(self._current)
        self._steps.append(step)
        return step.output

    def _map(self, formula: Formula, inputs: list[View], shape: tuple[int, ...]) -> View:
        broadcast = [View(x.buffer, np.broadcast_to(x.columns, shape)) for x in inputs]
        return self._add(MapStep(broadcast, View.fresh(*shape), formula))

    def _copy(self, view: View) -> View:
        return self._add(MapStep([view], View.fresh(*view.columns.shape)))

    def _in_runs(self, view: View, length: int | None = None) -> View:
        """The view, or a copy, in which each `length` elements are contiguous and are the token's own."""
        return view if not view.is_shared and view.runs(length or view.columns.size) else self._copy(view)

    def _groups(self, symbol: Symbol) -> View:
        size = self._shape(symbol)[-1]
        return self._in_runs(self._view(symbol).grouped(size), size)

    def _rows(self, op: RowOp, x: Symbol, shape: tuple[int, ...], *vectors: View) -> View:
        return self._add(RowStep([self._in_runs(self._view(x), op.cols), *vectors], View.fresh(*shape), op))

    def _linear(self, spec: specs.LinearSpec, shape: tuple[int, ...]) -> View:
        x = self._groups(spec.x)
        y = self._add(MatmulStep([x], View.fresh(*shape), [(Rows(spec.weight),)], repeat=len(x.columns)))
        return y if spec.bias is None else self._map(_A + _B, [y, self._view(spec.bias)], shape)

    def _conv(self, spec: specs.CausalConvSpec, shape: tuple[int, ...]) -> View:
        own = self._statics.floats(spec.weight)
        right = self._statics.floats(layer.weights.conv_right) if (layer := self._previews.get(spec.y)) else own[:, :0]
        weights = np.hstack([own, right.reshape(len(own), right.size // len(own))]).T
        inputs = [self._in_runs(self._view(spec.x)), View.shared(weights)]
        return self._add(ConvStep(inputs, View.fresh(*shape), right_taps=len(weights) - own.shape[1]))

    def _delta(self, spec: specs.GatedDeltaSpec, shape: tuple[int, ...]) -> View:
        gates = [self._in_runs(self._view(x), 1).grouped(1) for x in (spec.g, spec.beta)]
        step = DeltaStep([*map(self._groups, spec.inputs[:3]), *gates], View.fresh(*shape), spec.scale)
        if layer := self._previews.get(spec.y):
            per_head = layer.weights.logit_scale, layer.weights.history_bias, layer.weights.history_c
            step.inputs.append(View.shared(np.stack([self._statics.floats(x).ravel() for x in per_head], 1)))
            step.decay_history = layer.decay_history
        return self._add(step)

    def _concatenate(self, spec: specs.ConcatSpec, shape: tuple[int, ...]) -> View:
        parts = [self._view(part) for part in spec.parts]
        if all(part.buffer is parts[0].buffer for part in parts):
            return View(parts[0].buffer, np.concatenate([part.columns for part in parts], spec.axis))
        joined = View.fresh(*shape)
        ends = np.cumsum([part.columns.shape[spec.axis] for part in parts])
        for part, columns in zip(parts, np.split(joined.columns, ends[:-1], spec.axis), strict=True):
            self._add(MapStep([part], View(joined.buffer, columns)))
        return joined
