"""A pointwise computation over a step's inputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

T = TypeVar("T")


class Term(NamedTuple):
    """("input", (), n) is input n, ("constant", (), c) is c, and a map op names earlier terms by position."""

    op: str
    operands: tuple[int, ...] = ()
    value: float = 0


@dataclass(frozen=True)
class Formula:
    """Its value is that of its last term."""

    terms: tuple[Term, ...]

    @staticmethod
    def input(number: int) -> "Formula":
        return Formula((Term("input", (), number),))

    @staticmethod
    def of(op: str, *operands: "Formula | float") -> "Formula":
        arguments = [x if isinstance(x, Formula) else Formula((Term("constant", (), x),)) for x in operands]
        inputs = [Term("input", (), number) for number in range(len(arguments))]
        return Formula((*inputs, Term(op, tuple(range(len(arguments)))))).substituted(arguments)

    def __add__(self, other: "Formula") -> "Formula":
        return Formula.of("add", self, other)

    def __mul__(self, other: "Formula") -> "Formula":
        return Formula.of("mul", self, other)

    def evaluate(self, inputs: Sequence[T], apply: Callable[[Term, list[T]], T]) -> T:
        values: list[T] = []
        for term in self.terms:
            operands = [values[position] for position in term.operands]
            values.append(inputs[int(term.value)] if term.op == "input" else apply(term, operands))
        return values[-1]

    def substituted(self, inputs: Sequence["Formula"]) -> "Formula":
        """This formula with other formulas for its inputs. Equal terms are kept once."""
        positions: dict[Term, int] = {}

        def add(term: Term, operands: list[int]) -> int:
            return positions.setdefault(term._replace(operands=tuple(operands)), len(positions))

        def inline(formula: Formula) -> int:
            local: list[int] = []
            for term in formula.terms:
                local.append(add(term, [local[position] for position in term.operands]))
            return local[-1]

        result = self.evaluate([inline(formula) for formula in inputs], add)
        return Formula(tuple(positions)[: result + 1])


COPY = Formula.input(0)
