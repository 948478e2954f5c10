"""What an encoder's passes take and give."""

from typing import Literal

import msgspec

from tensorlift.specs import PoolSpec, Program, token_axes
from tensorlift.specs.indices import Indices


class Encoding(msgspec.Struct, frozen=True):
    marks: dict[str, int]  # the inputs after the ids, each with the limit of its values
    is_pooled: bool
    token: Literal["first", "last"] | None  # whose row is each text's wanted one


def encoding_of(program: Program) -> Encoding:
    limits = Indices(program).mark_limits
    marks = {symbol.name: limits[symbol] for symbol in program.inputs[1:]}
    return Encoding(marks, not token_axes(program.shape(program.outputs[0])), pooled_token(program))


def pooled_token(program: Program) -> Literal["first", "last"] | None:
    """The token that is all that an encoder pools, if there is one."""
    ops = {spec.op for spec in program.specs if isinstance(spec, PoolSpec)}
    return "first" if ops == {"first"} else "last" if ops == {"last"} else None
