"""Turns each spec into unfused steps, and each layout spec into a view."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial, reduce

import numpy as np
from msgspec import UnsetType

from tensorlift import specs
from tensorlift.plan import rows, steps
from tensorlift.plan.encoding import pooled_token
from tensorlift.plan.formula import Formula, X
from tensorlift.plan.scan import scan_step
from tensorlift.plan.statics import FloatType, Statics
from tensorlift.plan.steps import Step
from tensorlift.plan.views import Buffer, ElementType, Operands, View
from tensorlift.reference.layout import rearrange
from tensorlift.reference.mixers import BIASES
from tensorlift.reference.rows import rotation_partners
from tensorlift.specs import Program, Spec, Symbol, shape_at, token_axes
from tensorlift.specs.operands import runs_on_tokens

MAX_UNROLLED_FOLD = 16


class Translator:
    def __init__(self, program: Program, statics: Statics) -> None:
        self._program = program
        self._statics = statics
        self._steps: list[Step] = []
        self._current: list[int] = []
        self._positions = View.whole(Buffer(1, "int32", port="positions"))
        ids, *others = program.inputs
        self._views = {ids: View.whole(Buffer(1, "int32", port="ids")).reshaped(1, 1)}
        marks = Buffer(len(others), "int32", port="marks")
        for column, x in enumerate(others):
            if program.is_encoder:
                self._views[x] = View(marks, np.array([[column]], np.int32))
            else:
                self._views[x] = View.whole(Buffer(self._shape(x)[-1], port="hidden_in")).reshaped(*self._shape(x))
        # For each value, the weight of the latest projection on the way to it.
        self._projections: dict[Symbol, tuple[int, Symbol]] = {}

    def translate(self) -> list[Step]:
        """The last step fills a buffer that holds the logits and nothing else."""
        for position, spec in enumerate(self._program.specs):
            self._current, y = [position], spec.output
            if runs_on_tokens(self._program, spec):
                self._views[y] = self._translate(spec, View.fresh(*self._shape(y)))
                if isinstance(spec, specs.LinearSpec | specs.ExpertLinearSpec):
                    self._projections[y] = position, spec.weight
                elif earlier := [self._projections[x] for x in spec.inputs if x in self._projections]:
                    self._projections[y] = max(earlier)
        logits = self._view(self._program.outputs[0])
        is_last = self._steps and logits.same_as(self._steps[-1].output)
        if not (is_last and logits.is_whole and logits.buffer.dtype == "float32"):
            self._copy(logits)
        return self._steps

    def _refusal(self, reason: str) -> specs.RefusedError:
        return specs.RefusedError([specs.Refusal(reason, self._program.locations[self._current[0]])])

    def _translate(self, spec: Spec, y: View) -> View:
        """Gives y, or another view that holds the spec's result."""
        view, groups = self._view, self._groups
        match spec:
            case specs.ConcatSpec():
                return self._concatenate(spec, y)
            case specs.LayoutSpec():
                (source,) = spec.inputs
                return View(view(source).buffer, rearrange(spec, lambda x: view(x).columns, y.shape))
            case specs.MapSpec():
                operands = Operands()
                terms = [
                    operands.read(view(x).broadcast(y.shape)) if isinstance(x, Symbol) else x for x in spec.operands
                ]
                return self._map(Formula.of(spec.op, *terms), operands, y)
            case specs.RopeSpec():
                x, (partners, signs) = view(spec.x), rotation_partners(y.shape[-1], spec.interleaved)
                turned = dict(partner=View(x.buffer, x.columns[..., partners]), sign=View.shared(signs))
                return self._map(rows.ROPE, dict(x=x, cos=view(spec.cos), sin=view(spec.sin), **turned), y)
            case specs.FoldSpec() if self._is_short_and_strided(spec.x):
                x, operands = view(spec.x), Operands()
                parts = [operands.read(View(x.buffer, columns)) for columns in np.split(x.columns, x.shape[-1], -1)]
                return self._map(reduce(partial(Formula.of, "add" if spec.op == "sum" else "max"), parts), operands, y)
            case specs.EmbeddingSpec():
                ids = self._in_runs(view(spec.ids), dtype="int32")
                table, coding = (steps.Rows(spec.table),), self._statics.coding(spec.table)
                in_rows = self._program.is_encoder and not coding
                return self._add(steps.LookupStep(ids, table, coding, in_rows, output=y))
            case specs.LinearSpec() if spec.bias:
                product = self._matmul(spec, View.fresh(*y.shape))
                return self._map(X + rows.BIAS, dict(x=product, bias=view(spec.bias)), y)
            case specs.LinearSpec() | specs.ExpertLinearSpec():
                return self._matmul(spec, y)
            case specs.TopKSpec():
                return self._add(steps.TopKStep(groups(spec.x), output=View.fresh(*y.shape, dtype="int32")))
            case specs.GatherSpec():
                return self._add(steps.GatherStep(groups(spec.x), groups(spec.indices, "int32"), output=y))
            case specs.AttentionSpec():
                return self._attention(spec, y)
            case specs.PoolSpec() if pooled_token(self._program):
                return view(spec.x)  # That token's row is then the wanted one.
            case specs.PoolSpec():
                return self._add(steps.PoolStep(self._in_runs(view(spec.x)), spec.op, output=y))
            case specs.CausalConvSpec():
                weights = View.shared(self._statics.floats(spec.weight).T)
                return self._add(steps.ConvStep(self._in_runs(view(spec.x)), weights, output=y))
            case specs.GatedDeltaSpec():
                g, beta = (self._in_runs(view(x), 1).reshaped(-1, 1) for x in (spec.g, spec.beta))
                q, k, v = groups(spec.q), groups(spec.k), groups(spec.v)
                return self._add(steps.DeltaStep(q, k, v, g, beta, spec.scale, self._projected_type(spec.k), output=y))
            case specs.ScanSpec():
                return self._scan(spec, y)
            case _ if formula := rows.formula_of(spec):
                return self._row_spec(spec, formula, y)
        raise TypeError(f"{spec.title} has no step")

    def _matmul(self, spec: specs.LinearSpec | specs.ExpertLinearSpec, y: View) -> View:
        x, matrix = self._groups(spec.x), (steps.Rows(spec.weight),)
        ids = self._in_runs(self._view(spec.ids), 1, "int32") if isinstance(spec, specs.ExpertLinearSpec) else None
        step = steps.MatmulStep(x, {"x": matrix}, len(x.columns), ids, output=y)
        step.coding, step.wide_groups = self._statics.coding(spec.weight), self._program.is_encoder
        return self._add(step)

    def _attention(self, spec: specs.AttentionSpec, y: View) -> View:
        def per_head(symbol: Symbol | UnsetType | None) -> View | None:
            if not symbol:
                return None
            view = self._view(symbol)
            return view if view.is_shared else self._in_runs(view)

        q, k, v = self._groups(spec.q), self._groups(spec.k), self._groups(spec.v)
        sinks, cache_type = per_head(spec.sinks), self._projected_type(spec.k, spec.v)
        step = steps.AttentionStep(q, k, v, sinks, spec.scale, spec.mask, spec.softcap, cache_type, output=y)
        biases = {name: view for name in BIASES if (view := per_head(getattr(spec, name)))}
        if biases and self._program.preview:
            raise self._refusal("a block's preview is not defined for attention with a bias.")
        return self._add(replace(step, buckets=spec.buckets or (), **biases))  # type: ignore[arg-type]

    def _scan(self, spec: specs.ScanSpec, y: View) -> View:
        if self._program.preview:
            raise self._refusal("a block's preview is not defined for this recurrence.")
        operands, initial = (list(map(self._view, symbols)) for symbols in (spec.operands, spec.initial))
        firsts = zip(spec.body.states, spec.initial, strict=True)
        learned = [state for state, x in firsts if self._statics.reads_parameter(x)]
        step, columns = scan_step(spec.body, operands, initial, y, learned=learned)
        step.replace_inputs(lambda x: x if x.is_shared else self._in_runs(x, x.shape[-1]))
        return View(self._add(step).buffer, columns.reshape(y.shape))

    def _row_spec(self, spec: Spec, formula: Formula, y: View) -> View:
        views = {name: self._view(getattr(spec, name)) for name in formula.inputs}
        if not formula.has_folds:
            return self._map(formula, views, y)
        cols = getattr(spec, "cols", None) or views["x"].shape[-1]
        in_runs = {name: x if x.is_shared else self._in_runs(x, cols) for name, x in views.items()}
        shape = views["x"].size // cols, cols
        operands = Operands({name: x.reshaped(-1, cols).broadcast(shape) for name, x in in_runs.items()})
        return self._add(steps.RowStep(formula, operands, output=y))

    def _is_short_and_strided(self, symbol: Symbol) -> bool:
        """A sum over a token's experts is such a fold. As a map, its vectors run along the other axis."""
        cols = self._shape(symbol)[-1]
        return cols <= MAX_UNROLLED_FOLD and self._view(symbol).runs(cols) is None

    def _projected_type(self, *symbols: Symbol) -> FloatType:
        """Eager PyTorch would hold a value in the type of the weight that made it. Only float32 holds two types."""
        latest = (self._projections.get(symbol, (0, None)) for symbol in symbols)
        types = {self._statics.type_of(weight) if weight else "float32" for _, weight in latest}
        return types.pop() if len(types) == 1 else "float32"

    def _shape(self, symbol: Symbol) -> tuple[int, ...]:
        return shape_at(self._program.shape(symbol), 1)

    def _view(self, symbol: Symbol) -> View:
        if symbol not in self._views:
            if token_axes(self._program.shape(symbol)):
                self._views[symbol] = self._at_positions(self._statics.table(symbol)).reshaped(*self._shape(symbol))
            else:
                self._views[symbol] = View.shared(self._statics.floats(symbol))
        return self._views[symbol]

    def _at_positions(self, table: Symbol) -> View:
        if table not in self._views:
            self._views[table] = y = View.fresh(*self._shape(table))
            self._steps.append(steps.LookupStep(self._positions, (steps.Rows(table),), output=y))
        return self._views[table]

    def _add(self, step: Step) -> View:
        step.specs = list(self._current)
        self._steps.append(step)
        return step.output

    def _map(self, formula: Formula, views: Mapping[str, View], y: View) -> View:
        operands = Operands({name: x.broadcast(y.shape) for name, x in views.items()})
        return self._add(steps.RowStep(formula, operands, output=y))

    def _copy(self, view: View, dtype: ElementType = "float32") -> View:
        return self._map(X, {"x": view}, View.fresh(*view.shape, dtype=dtype))

    def _in_runs(self, view: View, length: int | None = None, dtype: ElementType = "float32") -> View:
        """The view, or a copy, in which each `length` elements are contiguous, of this type, and the token's own."""
        is_ready = not view.is_shared and view.buffer.dtype == dtype and view.runs(length or view.size)
        return view if is_ready else self._copy(view, dtype)

    def _groups(self, symbol: Symbol, dtype: ElementType = "float32") -> View:
        size = self._shape(symbol)[-1]
        return self._in_runs(self._view(symbol).reshaped(-1, size), size, dtype)

    def _concatenate(self, spec: specs.ConcatSpec, y: View) -> View:
        parts = [self._view(part) for part in spec.parts]
        if all(part.buffer is parts[0].buffer for part in parts):
            return View(parts[0].buffer, np.concatenate([part.columns for part in parts], spec.axis))
        ends = np.cumsum([part.shape[spec.axis] for part in parts])
        for part, columns in zip(parts, np.split(y.columns, ends[:-1], spec.axis), strict=True):
            self._map(X, {"x": part}, View(y.buffer, columns))
        return y
