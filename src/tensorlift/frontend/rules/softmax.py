"""Softmax."""

from tensorlift.frontend.matcher import row_max, row_sum, scalars, variables
from tensorlift.frontend.ops import exp, log, unless_infinite
from tensorlift.frontend.rule import Match, near_miss, rule
from tensorlift.specs import ReductionKind, ReductionSpec

(x,) = variables("x")
(c,) = scalars("c")

shifted = exp(x - row_max(x))
log_sum_exp = log(row_sum(shifted)) + row_max(x)


@rule(
    "ReductionSpec",
    "a softmax",
    shifted / row_sum(shifted),
    exp(x - log_sum_exp),
    exp(x - unless_infinite(row_max(x), log_sum_exp)),
    exp(x - log(row_sum(exp(x)))),
    exp(x) / row_sum(exp(x)),
)
def softmax(match: Match) -> ReductionSpec:
    return ReductionSpec(ReductionKind.SOFTMAX, *match.row_view(x), eps=None)


RULES = (softmax, near_miss(softmax, "a constant is added to the denominator", exp(x) / (row_sum(exp(x)) + c)))
