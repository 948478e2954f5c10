"""The values of a Program that do not depend on the tokens: parameters, constants, and whatever is made of them."""

import hashlib
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np

from tensorlift import reference
from tensorlift.checkpoint.coded import Coded, Format
from tensorlift.errors import TensorliftError
from tensorlift.plan.coded_layouts import keeping_rows
from tensorlift.specs import LayoutSpec, Program, Symbol, shape_at

# NumPy has no bfloat16, so its bits travel as this type.
BFLOAT16 = np.dtype(np.uint16)

FloatType = Literal["float32", "bfloat16", "float16"]
Stored = np.ndarray | Coded

# Smaller matrices are widened without a notice.
LARGE_MATRIX = 1 << 20


class Coding(NamedTuple):
    """Coded matrices may share a matmul only if these are equal. `columns` stands for their order and factors."""

    format: Format
    columns: Hashable


def float_type(values: Stored) -> FloatType:
    """Of a stored value."""
    if isinstance(values, Coded):
        return values.format.dtype
    return "bfloat16" if values.dtype == BFLOAT16 else "float16" if values.dtype == np.float16 else "float32"


def widened(values: Stored) -> np.ndarray:
    """As float32, which holds both 16-bit types exactly."""
    if isinstance(values, Coded):
        return values.values()
    if values.dtype == BFLOAT16:
        return (values.astype(np.uint32) << 16).view(np.float32)
    return values.astype(np.float32, copy=False)


def in_one_type(parts: list[np.ndarray]) -> list[np.ndarray]:
    return parts if len({part.dtype for part in parts}) == 1 else [widened(part) for part in parts]


class Statics:
    """Computes each value when asked, and keeps none, so that only one parameter is in memory at a time."""

    def __init__(
        self,
        program: Program,
        read: Callable[[Symbol], Stored],
        tables: Mapping[Symbol, object],
        format_of: Callable[[Symbol], Format | None] | None = None,
    ) -> None:
        """`tables` says where each constant with a token axis is stored. `format_of` is a `CodedReader`'s."""
        self.program, self._read, self._tables, self._format_of = program, read, tables, format_of
        self._codings: dict[Symbol, Coding | None] = {}
        self.widenings: dict[str, str] = {}  # the format of each large parameter that does not run at its own size
        self._definitions = {output: spec for spec in program.specs for output in spec.outputs}

    def stored(self, symbol: Symbol) -> Stored:
        """The value, in the checkpoint's type if only layout specs lie between it and the checkpoint."""
        spec = self._definitions.get(symbol)
        if spec is None:
            return self._checked(symbol)
        parts, shape = [self.stored(x) for x in spec.inputs], shape_at(self.program.shape(symbol), 0)
        coded = [part for part in parts if isinstance(part, Coded)]
        if isinstance(spec, LayoutSpec) and len(coded) == len(parts) and (moved := keeping_rows(spec, coded, shape)):
            return moved
        operands = [self.plain(part, [x]) for x, part in zip(spec.inputs, parts, strict=True)]
        if isinstance(spec, LayoutSpec):
            operands = in_one_type(operands)
        else:
            operands = [widened(x).astype(np.float64) for x in operands]
        by_symbol = dict(zip(spec.inputs, operands, strict=True))
        values = reference.apply(spec, by_symbol.__getitem__, shape)
        return values if isinstance(spec, LayoutSpec) else widened(values)

    def floats(self, symbol: Symbol) -> np.ndarray:
        return widened(self.plain(self.stored(symbol), [symbol]))

    def plain(self, values: Stored, sources: Sequence[Symbol]) -> np.ndarray:
        """Widens a coded matrix that was made of these, and notes a large one."""
        if not isinstance(values, Coded):
            return values
        if math.prod(values.shape) >= LARGE_MATRIX:
            coded = (x for source in sources for x in self._parameters(source) if self._coding_of(x))
            self.widenings |= {x.name: values.format.name for x in coded}
        return values.values()

    def coding(self, symbol: Symbol) -> frozenset[Coding]:
        """Of the coded parameters that a value is made of."""
        return frozenset(filter(None, map(self._coding_of, self._parameters(symbol))))

    def type_of(self, symbol: Symbol) -> FloatType:
        types = {coding.format.dtype for coding in self.coding(symbol)} or {float_type(self.stored(symbol))}
        return types.pop() if len(types) == 1 else "float32"

    def _coding_of(self, parameter: Symbol) -> Coding | None:
        if parameter not in self._codings:
            form, columns = self._format_of(parameter) if self._format_of else None, None
            if form and (form.has_order or form.is_rotated) and isinstance(matrix := self._read(parameter), Coded):
                columns = tuple(x.tobytes() for x in (matrix.order, matrix.factors) if x is not None)
            self._codings[parameter] = Coding(form, columns) if form else None
        return self._codings[parameter]

    def _checked(self, symbol: Symbol) -> Stored:
        values = self._read(symbol)
        if not isinstance(values, Coded):
            return values if values.dtype in (BFLOAT16, np.float16) else widened(values)
        assert (coding := self._coding_of(symbol)) and coding.format == values.format, "see CodedReader"
        values.check(symbol.name)
        if values.shape != (shape := shape_at(self.program.shape(symbol), 0)):
            raise TensorliftError(f"{symbol.name} has the shape {list(values.shape)}, not {list(shape)}")
        return values

    def _parameters(self, symbol: Symbol) -> Iterator[Symbol]:
        if spec := self._definitions.get(symbol):
            for x in spec.inputs:
                yield from self._parameters(x)
        elif self.program[symbol].role == "parameter":
            yield symbol

    def table(self, symbol: Symbol) -> Symbol:
        """Layers that each compute the same table get one name for it."""
        return next(name for name, place in self._tables.items() if place == self._tables[symbol])

    def reads_parameter(self, symbol: Symbol) -> bool:
        return next(self._parameters(symbol), None) is not None

    def origin(self, symbol: Symbol) -> Symbol:
        """A name for how a value is made. Unlike its own, it means the same in any trace, and it reads no parameter."""
        if self.program[symbol].role == "parameter":
            return symbol
        if spec := self._definitions.get(symbol):
            made_of: object = spec.renamed(lambda x: Symbol("") if x == symbol else self.origin(x))
        else:
            values = self._read(symbol)
            assert isinstance(values, np.ndarray), "only parameters are coded"
            made_of = values.dtype, hashlib.sha256(values.tobytes()).digest()
        return Symbol(hashlib.sha256(repr((made_of, self.program.shape(symbol))).encode()).hexdigest())
