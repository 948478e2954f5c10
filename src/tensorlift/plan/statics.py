"""The values of a Program that do not depend on the tokens: parameters, constants, and whatever is made of them."""

import hashlib
from collections.abc import Callable, Mapping
from typing import Literal

import numpy as np

from tensorlift import reference
from tensorlift.specs import LayoutSpec, Program, Symbol, shape_at

# NumPy has no bfloat16, so its bits travel as this type.
BFLOAT16 = np.dtype(np.uint16)

FloatType = Literal["float32", "bfloat16", "float16"]


def float_type(values: np.ndarray) -> FloatType:
    """Of a stored value."""
    return "bfloat16" if values.dtype == BFLOAT16 else "float16" if values.dtype == np.float16 else "float32"


def widened(values: np.ndarray) -> np.ndarray:
    """As float32, which holds both 16-bit types exactly."""
    if values.dtype == BFLOAT16:
        return (values.astype(np.uint32) << 16).view(np.float32)
    return values.astype(np.float32, copy=False)


def in_one_type(parts: list[np.ndarray]) -> list[np.ndarray]:
    return parts if len({part.dtype for part in parts}) == 1 else [widened(part) for part in parts]


class Statics:
    """Computes each value when asked, and keeps none, so that only one parameter is in memory at a time."""

    def __init__(self, program: Program, read: Callable[[Symbol], np.ndarray], tables: Mapping[Symbol, object]) -> None:
        """`tables` says where each constant with a token axis is stored."""
        self._program, self._read, self._tables = program, read, tables
        self._definitions = {output: spec for spec in program.specs for output in spec.outputs}

    def stored(self, symbol: Symbol) -> np.ndarray:
        """The value, in the checkpoint's type if only layout specs lie between it and the checkpoint."""
        spec = self._definitions.get(symbol)
        if spec is None:
            values = self._read(symbol)
            return values if values.dtype in (BFLOAT16, np.float16) else widened(values)
        operands = [self.stored(x) for x in spec.inputs]
        if isinstance(spec, LayoutSpec):
            operands = in_one_type(operands)
        else:
            operands = [widened(x).astype(np.float64) for x in operands]
        by_symbol = dict(zip(spec.inputs, operands, strict=True))
        values = reference.apply(spec, by_symbol.__getitem__, shape_at(self._program.shape(symbol), 0))
        return values if isinstance(spec, LayoutSpec) else widened(values)

    def floats(self, symbol: Symbol) -> np.ndarray:
        return widened(self.stored(symbol))

    def table(self, symbol: Symbol) -> Symbol:
        """Layers that each compute the same table get one name for it."""
        return next(name for name, place in self._tables.items() if place == self._tables[symbol])

    def reads_parameter(self, symbol: Symbol) -> bool:
        spec = self._definitions.get(symbol)
        return any(map(self.reads_parameter, spec.inputs)) if spec else self._program[symbol].role == "parameter"

    def origin(self, symbol: Symbol) -> Symbol:
        """A name for how a value is made. Unlike its own, it means the same in any trace, and it reads no parameter."""
        if self._program[symbol].role == "parameter":
            return symbol
        if spec := self._definitions.get(symbol):
            made_of: object = spec.renamed(lambda x: Symbol("") if x == symbol else self.origin(x))
        else:
            values = self._read(symbol)
            made_of = values.dtype, hashlib.sha256(values.tobytes()).digest()
        return Symbol(hashlib.sha256(repr((made_of, self._program.shape(symbol))).encode()).hexdigest())
