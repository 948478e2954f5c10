"""SwiGLU."""

from tensorlift.frontend.matcher import scalars, variables
from tensorlift.frontend.ops import exp, sigmoid, silu
from tensorlift.frontend.rule import Match, NearMiss, NoMatch, near_miss, rule
from tensorlift.specs import SwiGluSpec, product, token_axes

gate, up = variables("gate up")
(c,) = scalars("c")


@rule("SwiGluSpec", "a SwiGLU", silu(gate) * up, gate * exp(gate) / (exp(gate) + 1) * up)
def swiglu(match: Match) -> SwiGluSpec:
    shape = match.node.shape
    if match[up].op == "scalar" or len(token_axes(shape)) > 1:
        raise NoMatch
    if not match[gate].shape == match[up].shape == shape:
        raise NearMiss("its two inputs have different shapes")
    return SwiGluSpec(product(shape), match.operand(match[gate]), match.operand(match[up]), match.output())


RULES = (
    swiglu,
    near_miss(swiglu, "the sigmoid's argument is scaled", gate * sigmoid(gate * c) * up),
    near_miss(swiglu, "the sigmoid's argument is shifted", gate * sigmoid(gate + c) * up),
    near_miss(swiglu, "the denominator's constant is not 1", gate / (exp(-gate) + c) * up),
)
