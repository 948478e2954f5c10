"""L2 norm, RMS norm and layer norm."""

from tensorlift.frontend.graph import Node
from tensorlift.frontend.matcher import row_sum, scalars, variables
from tensorlift.frontend.ops import maximum, rsqrt, sqrt
from tensorlift.frontend.rule import Match, NearMiss, NoMatch, near_miss, rule, same_in_float32
from tensorlift.specs import L2NormSpec, LayerNormSpec, ReductionKind, ReductionSpec

x, weight, bias = variables("x weight bias")
eps, per_col, minus_per_col = scalars("eps per_col minus_per_col")

squares = row_sum(x * x)
mean_square = squares * per_col
centred = x + row_sum(x) * minus_per_col
layer_normed = centred * rsqrt(row_sum(centred * centred) * per_col + eps)


def _over_root(total: Node) -> tuple[Node, Node]:
    return x * rsqrt(total + eps), x * rsqrt(total)


def _weighted(*forms: Node) -> list[Node]:
    return [form * factor for factor in (weight + 1, weight) for form in forms]


@rule("LayerNormSpec", "a layer norm", layer_normed * weight + bias, layer_normed * weight, layer_normed)
def layer_norm(match: Match) -> LayerNormSpec:
    source, y, rows, cols = match.row_view(x)
    if not same_in_float32(match.constant(minus_per_col, 0), -1 / cols):
        raise NoMatch
    _check_mean(match, cols)
    return LayerNormSpec(source, y, rows, cols, match.epsilon(eps), match.per_column(weight), match.per_column(bias))


@rule("ReductionSpec", "an RMS norm", *_weighted(*_over_root(mean_square)), *_over_root(mean_square))
def rms_norm(match: Match) -> ReductionSpec:
    source, y, rows, cols = match.row_view(x)
    scale = match.per_column(weight)
    _check_mean(match, cols)
    offset = float(scale is not None and match.pattern in _OFFSET_FORMS)
    return ReductionSpec(ReductionKind.RMSNORM, source, y, rows, cols, match.epsilon(eps), scale, offset)


_OFFSET_FORMS = rms_norm.patterns[:2]


@rule("L2NormSpec", "an L2 norm", *_over_root(squares))
def l2_norm(match: Match) -> L2NormSpec:
    return L2NormSpec(*match.row_view(x), match.epsilon(eps))


def _check_mean(match: Match, cols: int) -> None:
    factor = match.constant(per_col, 1)
    if not cols or not same_in_float32(factor, 1 / cols):
        raise NearMiss(f"the sum of {cols} squares is multiplied by {factor:g}, not by 1/{cols}")


RULES = (
    layer_norm,
    rms_norm,
    l2_norm,
    near_miss(l2_norm, "eps is added outside the square root", x / (sqrt(squares) + eps)),
    near_miss(l2_norm, "eps is a floor on the norm, as in F.normalize", x / maximum(sqrt(squares), eps)),
    near_miss(l2_norm, "eps is a floor on the sum", x * rsqrt(maximum(squares, eps))),
    near_miss(rms_norm, "eps is added outside the square root", x / (sqrt(mean_square) + eps)),
    near_miss(rms_norm, "eps is added to the sum, not to the mean", x * rsqrt((squares + eps) * per_col)),
)
