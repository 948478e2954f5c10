"""Causal convolution."""

from tensorlift.frontend.matcher import variables
from tensorlift.frontend.rule import Match, NearMiss, rule
from tensorlift.specs import CausalConvSpec

x, weight = variables("x weight")


@rule("CausalConvSpec", "a causal convolution", x.graph.node("conv", (x, weight), ()))
def causal_conv(match: Match) -> CausalConvSpec:
    padding, taps = match.node.attr, match[weight].shape[1]
    if padding + 1 != taps:
        raise NearMiss(f"it has {taps} taps and {padding} rows of padding before the first token")
    if match.node.shape != match[x].shape:
        raise NearMiss("its result is not cut to the length of its input")
    return CausalConvSpec(match.operand(match[x]), match.operand(match[weight]), match.output())


RULES = (causal_conv,)
