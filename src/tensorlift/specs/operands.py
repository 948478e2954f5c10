"""Which of a Program's values its tokens meet: matrices, tables over positions, and other static values."""

from collections.abc import Iterator

from tensorlift.specs.base import Spec, Symbol, token_axes
from tensorlift.specs.experts import ExpertLinearSpec
from tensorlift.specs.program import Program
from tensorlift.specs.rows import EmbeddingSpec, LinearSpec

# The field of the operand that is packed, and may be quantised.
MATRIX_FIELDS: dict[type[Spec], str] = {LinearSpec: "weight", ExpertLinearSpec: "weight", EmbeddingSpec: "table"}


def matrix_of(spec: Spec) -> Symbol | None:
    return getattr(spec, field) if (field := MATRIX_FIELDS.get(type(spec))) else None


def weights_of(spec: Spec) -> list[Symbol]:
    """The operands that all of its rows share."""
    return [symbol for field in ("weight", "bias", "table") if (symbol := getattr(spec, field, None))]


def runs_on_tokens(program: Program, spec: Spec) -> bool:
    """Any other spec is computed once, while loading."""
    return not is_static(program, spec.output)


def is_static(program: Program, symbol: Symbol) -> bool:
    """Whether the value is the same for every token and every text."""
    return not token_axes(program.shape(symbol)) and symbol not in program.pooled


def loose_statics(program: Program) -> list[Symbol]:
    """The static values that are read at run time, and not as a matrix."""
    return [symbol for symbol in dict.fromkeys(_loose_operands(program)) if is_static(program, symbol)]


def _loose_operands(program: Program) -> Iterator[Symbol]:
    for spec in program.specs:
        if runs_on_tokens(program, spec):
            operands = list(spec.inputs)
            if matrix := matrix_of(spec):
                operands.remove(matrix)
            yield from operands
    for layer in program.preview.layers if program.preview else ():
        yield from vars(layer.weights).values()
