"""A Program: specs in execution order, their tensors, and what was refused."""

import operator
from collections.abc import Iterable
from functools import cached_property, reduce
from typing import TYPE_CHECKING, Literal

import msgspec

from tensorlift.errors import BadValueError, TensorliftError
from tensorlift.specs import experts, generic, mixers, rows, scan  # noqa: F401
from tensorlift.specs.base import Record, Shape, Spec, Symbol
from tensorlift.specs.preview import Preview

FORMAT_VERSION = 1
# JSON leaves these out where they are unset, so that earlier releases still read what they can run.
_OPTIONAL = ("preview", "is_encoder")


def _kinds(base: type[Spec]) -> list[type[Spec]]:
    return [kind for child in base.__subclasses__() for kind in _kinds(child)] or [base]


# JSON is read into a union of every spec in this package.
if TYPE_CHECKING:
    AnySpec = Spec
else:
    AnySpec = reduce(operator.or_, _kinds(Spec))

Role = Literal["input", "parameter", "constant", "value"]


class Tensor(Record, frozen=True):
    """A constant depends on neither inputs nor parameters; one with a token axis is a table over positions."""

    symbol: Symbol
    shape: Shape
    dtype: str
    role: Role


class Refusal(msgspec.Struct, frozen=True):
    """Why the code at `location` (file:line) did not become `nearest`, or could not be lowered at all."""

    reason: str
    location: str
    nearest: str | None = None
    advice: str | msgspec.UnsetType = msgspec.UNSET  # a change that works; left out of JSON where there is none

    def __str__(self) -> str:
        return f"{self.location}  {self.reason}" + (f"\n      {self.advice}" if self.advice else "")


class RefusedError(TensorliftError):
    """The model holds something that cannot be compiled exactly."""

    def __init__(self, refusals: Iterable[Refusal]) -> None:
        self.refusals = tuple(dict.fromkeys(refusals))
        super().__init__(self.refusals)

    def __str__(self) -> str:
        return "\n  ".join(["this model cannot be compiled:", *map(str, self.refusals)])


class _Versioned(msgspec.Struct):
    version: int


class Program(Record, frozen=True, dict=True, kw_only=True):
    """`locations` holds each spec's source line. `context` is the most tokens for which a loaded model is exact.

    An encoder reads whole texts. Its inputs are the token ids, and then any other integers [1, T]. Its one output has a
    row for each token or, after pooling, one for the text.
    """

    version: int = FORMAT_VERSION
    tensors: tuple[Tensor, ...]
    inputs: tuple[Symbol, ...]
    outputs: tuple[Symbol, ...]
    specs: tuple[AnySpec, ...]
    locations: tuple[str, ...]
    refusals: tuple[Refusal, ...] = ()
    context: int | None = None
    preview: Preview | None = None
    is_encoder: bool = False

    @cached_property
    def _by_symbol(self) -> dict[Symbol, Tensor]:
        return {tensor.symbol: tensor for tensor in self.tensors}

    @cached_property
    def pooled(self) -> frozenset[Symbol]:
        """The values that pooling gives, and all that is computed from them. Each text has its own."""
        found: set[Symbol] = set()
        for spec in self.specs:
            if isinstance(spec, mixers.PoolSpec) or found.intersection(spec.inputs):
                found.update(spec.outputs)
        return frozenset(found)

    def __getitem__(self, symbol: Symbol) -> Tensor:
        return self._by_symbol[symbol]

    def shape(self, symbol: Symbol) -> Shape:
        return self[symbol].shape

    def to_json(self) -> str:
        fields = msgspec.structs.asdict(self)
        return msgspec.json.encode({name: x for name, x in fields.items() if x or name not in _OPTIONAL}).decode()

    @classmethod
    def from_json(cls, text: str | bytes) -> "Program":
        try:
            version = msgspec.json.decode(text, type=_Versioned).version
            if version != FORMAT_VERSION:
                raise BadValueError(f"this Program has format {version}, and this tensorlift reads {FORMAT_VERSION}")
            program = msgspec.json.decode(text, type=cls)
        except (msgspec.DecodeError, RecursionError) as error:
            raise BadValueError(f"not a Program: {error}") from error
        program._check_data_flow()
        return program

    def _check_data_flow(self) -> None:
        if len(self.locations) != len(self.specs):
            raise BadValueError(f"not a Program: {len(self.specs)} specs have {len(self.locations)} locations")
        known = {tensor.symbol for tensor in self.tensors if tensor.role != "value"}
        for reads, writes in [*((spec.inputs, spec.outputs) for spec in self.specs), (self.inputs + self.outputs, ())]:
            if undefined := [s for s in reads if s not in known] + [s for s in writes if s not in self._by_symbol]:
                raise BadValueError(f"not a Program: the tensor {undefined[0]} is used before it is defined")
            known.update(writes)
        if self.preview:
            named = [x.y for x in self.preview.coresets]
            named += [s for x in self.preview.layers for s in (x.conv, x.y, *vars(x.weights).values())]
            if undefined := [s for s in named if s not in known]:
                raise BadValueError(f"not a Program: its preview names the unknown tensor {undefined[0]}")
