"""A recurrence of any form: what one token computes from its own values and the state that the token before it left."""

from tensorlift.specs.base import Record, Spec, Symbol
from tensorlift.specs.generic import ConcatSpec, ExpandSpec, FoldSpec, MapSpec, PermuteSpec, ReshapeSpec, SliceSpec

BodySpec = MapSpec | FoldSpec | ReshapeSpec | ExpandSpec | PermuteSpec | SliceSpec | ConcatSpec


class ScanBody(Record, frozen=True):
    """One token's computation. Its symbols are its own, so equal layers have equal bodies."""

    shapes: tuple[tuple[Symbol, tuple[int, ...]], ...]
    operands: tuple[Symbol, ...]
    states: tuple[Symbol, ...]
    specs: tuple[BodySpec, ...]
    next_states: tuple[Symbol, ...]
    output: Symbol


class ScanSpec(Spec, frozen=True):
    """y [T, ...] = the body's output for each token in turn. The first token finds the `initial` states.

    An operand [T, ...] gives each token its own row. One with the body's own shape is the same for every token.
    """

    operands: tuple[Symbol, ...]
    initial: tuple[Symbol, ...]
    y: Symbol
    body: ScanBody
