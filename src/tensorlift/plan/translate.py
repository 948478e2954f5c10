"""Turns each spec into unfused steps, and each layout spec into a view."""

import numpy as np

from tensorlift import specs
from tensorlift.plan.formula import Formula
from tensorlift.plan.statics import Statics
from tensorlift.plan.steps import AttentionStep, LookupStep, MapStep, MatmulStep, RowOp, Rows, RowStep, Step, View
from tensorlift.reference.layout import rearrange
from tensorlift.reference.rows import rotation_partners
from tensorlift.specs import Program, Spec, Symbol, shape_at, token_axes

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
            case specs.FoldSpec():
                return self._rows(RowOp(spec.op, self._shape(spec.x)[-1]), spec.x, shape)
            case specs.L2NormSpec():
                return self._rows(RowOp("l2", spec.cols, float(spec.eps)), spec.x, shape)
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
                inputs = [self._heads(x) for x in (spec.q, spec.k, spec.v)] + [view(x) for x in spec.inputs[3:]]
                return self._add(AttentionStep(inputs, View.fresh(*shape), spec.scale, spec.mask, spec.softcap))
        raise TypeError(f"{spec.title} has no step")

    def _shape(self, symbol: Symbol) -> tuple[int, ...]:
        return shape_at(self._program.shape(symbol), 1)

    def _view(self, symbol: Symbol) -> View:
        if symbol not in self._views:
            if token_axes(self._program.shape(symbol)):
                lookup = LookupStep([self._positions], View.fresh(*self._shape(symbol)), (Rows(symbol),))
                self._steps.append(lookup)
                self._views[symbol] = lookup.output
            else:
                self._views[symbol] = View.shared(self._statics.floats(symbol))
        return self._views[symbol]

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

    def _heads(self, symbol: Symbol) -> View:
        view, size = self._view(symbol), self._shape(symbol)[-1]
        return self._in_runs(View(view.buffer, view.columns.reshape(-1, size)), size)

    def _rows(self, op: RowOp, x: Symbol, shape: tuple[int, ...], *vectors: View) -> View:
        return self._add(RowStep([self._in_runs(self._view(x), op.cols), *vectors], View.fresh(*shape), op))

    def _linear(self, spec: specs.LinearSpec, shape: tuple[int, ...]) -> View:
        x = self._in_runs(self._view(spec.x))
        repeat = x.columns.size // x.columns.shape[-1]
        x = x if repeat == 1 or x.is_whole else self._copy(x)
        y = self._add(MatmulStep([x], View.fresh(*shape), [(Rows(spec.weight),)], repeat=repeat))
        return y if spec.bias is None else self._map(_A + _B, [y, self._view(spec.bias)], shape)

    def _concatenate(self, spec: specs.ConcatSpec, shape: tuple[int, ...]) -> View:
        parts = [self._view(part) for part in spec.parts]
        if all(part.buffer is parts[0].buffer for part in parts):
            return View(parts[0].buffer, np.concatenate([part.columns for part in parts], spec.axis))
        joined = View.fresh(*shape)
        ends = np.cumsum([part.columns.shape[spec.axis] for part in parts])
        for part, columns in zip(parts, np.split(joined.columns, ends[:-1], spec.axis), strict=True):
            self._add(MapStep([part], View(joined.buffer, columns)))
        return joined
