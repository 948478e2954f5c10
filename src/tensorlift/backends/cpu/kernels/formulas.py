"""The CPU's emitter of row programs."""

import math
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import NamedTuple

from tensorlift.backends.cpu.builder import Kernel
from tensorlift.backends.cpu.kernels import maths
from tensorlift.backends.cpu.kernels.maths import maximum, narrowed, power, widened
from tensorlift.backends.cpu.targets import Target
from tensorlift.backends.cpu.values import Float, Index, Int, Lanes, Pointer, Variable
from tensorlift.plan.formula import FOLDS, Formula, X
from tensorlift.plan.steps import ConvStep, MatmulStep

# A row's values, a vector at a time.
Row = Callable[[Lanes], Float]
# A row, the memory that holds one, or a value that is at hand already.
Input = Row | Pointer | Float

_MAPS: dict[str, Callable[..., Float]] = {
    "add": lambda x, y: x + y,
    "mul": lambda x, y: x * y,
    "fma": Float.fma,
    "div": lambda x, y: x / y,
    "max": maximum,
    "min": lambda x, y: y.differs(y).select(y, x.min(y)),
    "lt": lambda x, y: (x < y).to_float(),
    "le": lambda x, y: (x <= y).to_float(),
    "eq": lambda x, y: x.equals(y).to_float(),
    "where": lambda condition, x, y: condition.differs(0.0).select(x, y),
    "abs": abs,
    # The portable rounding keeps subnormal numbers, as a cast in the model's code does.
    "bfloat16": lambda x: widened(Target.to_bfloat16(x.k.target, x), "bfloat16"),
    "float16": lambda x: widened(narrowed(x, "float16"), "float16"),
    **{name: getattr(maths, name) for name in ("exp", "expm1", "log", "log1p", "tanh", "sigmoid", "erf")},
}


def row_sum(k: Kernel, cols: Index, term: Row) -> Float:
    # Four sums in turn hide the latency of an addition.
    totals, span = [Variable(k.vector(0.0)) for _ in range(4)], 4 * k.lanes
    whole = cols // span * span
    for start in k.range(0, whole, span) if isinstance(whole, Int) or whole else ():
        for number, total in enumerate(totals):
            total.value += term(Lanes(start + number * k.lanes))
    if isinstance(cols, Int):
        for lanes in k.vectors(cols - whole):
            totals[0].value += lanes.only(term(Lanes(whole + lanes.start, lanes.mask)), 0.0)
    else:
        for total, rest in zip(totals, range(cols - cols % span, cols, k.lanes), strict=False):
            lanes = Lanes(rest) if rest + k.lanes <= cols else k.first_lanes(rest, cols - rest)
            total.value += lanes.only(term(lanes), 0.0)
    return ((totals[0].value + totals[1].value) + (totals[2].value + totals[3].value)).across(Float.__add__)


def row_max(k: Kernel, cols: Index, term: Row) -> Float:
    largest = Variable(k.vector(-math.inf))
    for lanes in k.vectors(cols):
        largest.value = maximum(largest.value, lanes.only(term(lanes), -math.inf))
    return largest.value.across(maximum)


class RowEmitter:
    """Making one emits a loop over the row for each of the formula's folds. Calling it emits a vector of the result.

    A term is computed again in each loop that needs it, and LLVM hoists those that are the same in every lane. A
    `spare` row of float32 keeps a term that is both folded and used afterwards, as a softmax's exponentials are.
    """

    def __init__(
        self, k: Kernel, formula: Formula, inputs: Mapping[str, Input], cols: Index = 0, spare: Pointer | None = None
    ) -> None:
        self._k, self._terms, self._cols = k, formula.terms, cols
        self._known = {position: inputs[x.name] for position, x in enumerate(self._terms) if x.op == "input"}
        folds = [position for position, term in enumerate(self._terms) if term.op in FOLDS]
        for position in folds:
            (folded,), fold = self._terms[position].operands, row_sum if self._terms[position].op == "sum" else row_max
            is_used_later = any(folded in term.operands for term in self._terms[position + 1 :])
            if spare and position == folds[-1] and is_used_later and folded not in self._known:
                self._known[position] = fold(k, cols, partial(self._keep, spare, folded))
                self._known[folded] = spare
            else:
                self._known[position] = fold(k, cols, partial(self._vector, folded))

    def __call__(self, lanes: Lanes) -> Float:
        return self._vector(len(self._terms) - 1, lanes)

    def outputs(self, lanes: Lanes) -> list[Float]:
        """A vector of each of the formulas that `Outputs.joined` was given."""
        return [x.splat() for x in map(self._values(lanes), self._terms[-1].operands)]

    def _keep(self, spare: Pointer, position: int, lanes: Lanes) -> Float:
        spare[lanes] = value = self._vector(position, lanes)
        return value

    def _vector(self, position: int, lanes: Lanes) -> Float:
        return self._values(lanes)(position).splat()

    def _values(self, lanes: Lanes) -> Callable[[int], Float]:
        """Emits a term when it is first asked for. Arithmetic on folds stays scalar, where a division costs less."""

        @cache
        def value(position: int) -> Float:
            return self._apply(position, lanes, value)

        return value

    def _apply(self, position: int, lanes: Lanes, value: Callable[[int], Float]) -> Float:
        if (known := self._known.get(position)) is not None:
            return known if isinstance(known, Float) else known[lanes] if isinstance(known, Pointer) else known(lanes)
        match self._terms[position]:
            case "constant", _, constant, _:
                return self._k.vector(constant)
            case "cols", *_:
                return self._k.index(self._cols).to_float()
            case "pow", (base, exponent), *_:
                return power(value(base), self._terms[exponent].value)
            case "add" | "mul" | "div" as op, operands, *_:
                return _MAPS[op](*map(value, operands))
            case term:
                return _MAPS[term.op](*(value(operand).splat() for operand in term.operands))


def write_row(k: Kernel, y: Pointer, formula: Formula, inputs: Mapping[str, Input], cols: Index) -> None:
    """y must not be an input too, unless its elements are read for the last time as they are kept, as in a softmax."""
    values = RowEmitter(k, formula, inputs, cols, spare=y if y.dtype == "float32" and not formula.is_fold else None)
    if formula.is_fold:
        y[0] = values(Lanes(0)).lane(0)
    for lanes in () if formula.is_fold else k.vectors(cols):
        y[lanes] = values(lanes)


class Epilogue(NamedTuple):
    """A map of a kernel's own results, and of operands that are laid out like its output. Each has a row stride."""

    formula: Formula = X
    strides: tuple[tuple[str, int], ...] = ()

    @staticmethod
    def of(step: MatmulStep | ConvStep) -> "Epilogue":
        return Epilogue(step.epilogue, tuple((name, view.stride) for name, view in step.operands.items()))

    def operands_at(self, operands: Mapping[str, Pointer], token: Int, column: Int) -> dict[str, Pointer]:
        return {name: operands[name] + (token * stride + column) for name, stride in self.strides}
