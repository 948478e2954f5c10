"""Row programs: what a token computes from rows of values, as data that each backend's emitter reads.

A formula is made of maps, which work on each element, and folds, which give one value for the whole row. That value is
broadcast wherever a map uses it:

    x = Formula.input("x")
    centred = x - x.mean()
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

FOLDS = ("sum", "amax")


class Term(NamedTuple):
    """An "input" has a `name`, a "constant" a `value`, and "cols" is the row's length. Other ops read earlier terms."""

    op: str
    operands: tuple[int, ...] = ()
    value: float = 0
    name: str = ""


@dataclass(frozen=True)
class Formula:
    """Its value is that of its last term. Kernels are named after it."""

    terms: tuple[Term, ...]
    name: str = "map"

    @staticmethod
    def input(name: str) -> "Formula":
        return Formula((Term("input", name=name),))

    @staticmethod
    def of(op: str, *operands: "Formula | float") -> "Formula":
        terms: dict[Term, int] = {}
        formulas = [x if isinstance(x, Formula) else Formula((Term("constant", value=x),)) for x in operands]
        last = Term(op, tuple(formula._add_to(terms, {}) for formula in formulas))
        return Formula((*terms, last))

    def __add__(self, other: "Formula | float") -> "Formula":
        return Formula.of("add", self, other)

    def __sub__(self, other: "Formula | float") -> "Formula":
        return self + other * -1.0

    def __mul__(self, other: "Formula | float") -> "Formula":
        return Formula.of("mul", self, other)

    def __truediv__(self, other: "Formula | float") -> "Formula":
        return Formula.of("div", self, other)

    def __pow__(self, exponent: float) -> "Formula":
        return Formula.of("pow", self, exponent)

    def map(self, op: str) -> "Formula":
        return Formula.of(op, self)

    def sum(self) -> "Formula":
        return Formula.of("sum", self)

    def amax(self) -> "Formula":
        return Formula.of("amax", self)

    def mean(self) -> "Formula":
        return self.sum() / Formula.of("cols")

    def named(self, name: str) -> "Formula":
        return replace(self, name=name)

    @property
    def inputs(self) -> list[str]:
        return [term.name for term in self.terms if term.op == "input"]

    @property
    def has_folds(self) -> bool:
        return any(term.op in FOLDS for term in self.terms)

    @property
    def is_fold(self) -> bool:
        """Whether it gives one value for each row."""
        return self.terms[-1].op in FOLDS

    def substituted(self, inputs: Mapping[str, "Formula"]) -> "Formula":
        """This formula with other formulas for some of its inputs."""
        terms: dict[Term, int] = {}
        last = self._add_to(terms, {name: formula._add_to(terms, {}) for name, formula in inputs.items()})
        return Formula(tuple(terms)[: last + 1], self.name)

    def contracted(self) -> "Formula":
        """With each sum of a product as one "fma", which rounds once. Emitters skip the terms that nothing reads."""
        terms = list(self.terms)
        for position, term in enumerate(self.terms):
            for addend, product in (term.operands[::-1], term.operands) if term.op == "add" else ():
                if self.terms[product].op == "mul":
                    terms[position] = Term("fma", (*self.terms[product].operands, addend))
        return replace(self, terms=tuple(terms))

    def _add_to(self, terms: dict[Term, int], inputs: Mapping[str, int]) -> int:
        """Returns its value's position among `terms`, which keep equal terms once. Some `inputs` are there already."""
        positions: list[int] = []
        for term in self.terms:
            moved = term._replace(operands=tuple(positions[operand] for operand in term.operands))
            positions.append(inputs[term.name] if term.name in inputs else terms.setdefault(moved, len(terms)))
        return positions[-1]


@dataclass(frozen=True, eq=False)
class Outputs:
    """Named formulas of the same inputs. Those in `summed` are added up over all rows, as a weight's gradient is."""

    formulas: Mapping[str, Formula]
    summed: Collection[str] = ()

    def joined(self, names: Iterable[str]) -> Formula:
        """One formula with a value for each of these. What they share is computed once, and the rest not at all."""
        return Formula.of("outputs", *(self.formulas[name] for name in names))


# The input of a formula that has only one.
X = Formula.input("x")
