"""The row specs as formulas, and the ops' passes. An input is named after the field or argument that supplies it."""

from collections.abc import Callable

from tensorlift import specs
from tensorlift.plan.formula import Formula, Outputs, X

GATE, UP, WEIGHT, BIAS = map(Formula.input, ("gate", "up", "weight", "bias"))
_SIGMOID = GATE.map("sigmoid")
SILU = GATE * _SIGMOID
SILU_SLOPE = _SIGMOID * (GATE * (_SIGMOID * -1.0 + 1.0) + 1.0)
SWIGLU = SILU * UP
# An element's `partner` is the other one of its pair.
ROPE = X * Formula.input("cos") + Formula.input("partner") * Formula.input("sign") * Formula.input("sin")
_EXPONENTIALS = (X - X.amax()).map("exp")
SOFTMAX = (_EXPONENTIALS / _EXPONENTIALS.sum()).named("softmax")


def _norm_scale(x: Formula, eps: Formula | float, fold: Callable[[Formula], Formula]) -> Formula:
    return (fold(x * x) + eps) ** -0.5


def l2_norm(x: Formula, eps: Formula | float) -> Formula:
    return x * _norm_scale(x, eps, Formula.sum)


def rms_norm(x: Formula, eps: Formula | float) -> Formula:
    return x * _norm_scale(x, eps, Formula.mean)


def formula_of(spec: specs.Spec) -> Formula | None:
    match spec:
        case specs.SwiGluSpec():
            return SWIGLU
        case specs.FoldSpec():
            return X.map(spec.op).named(f"row_{spec.op}")
        case specs.L2NormSpec():
            return l2_norm(X, float(spec.eps)).named("l2_norm")
        case specs.ReductionSpec(specs.ReductionKind.SOFTMAX):
            return SOFTMAX
        case specs.ReductionSpec(specs.ReductionKind.RMSNORM, eps=specs.Epsilon(eps)):
            weight = WEIGHT + spec.offset if spec.offset else WEIGHT
            return (rms_norm(X, eps) * weight if spec.weight else rms_norm(X, eps)).named("rms_norm")
        case specs.LayerNormSpec():
            y = rms_norm(X - X.mean(), float(spec.eps))
            y = y * WEIGHT if spec.weight else y
            return (y + BIAS if spec.bias else y).named("layer_norm")
    return None


# The ops take eps and the offset as inputs, so that one kernel serves all values.
_Y, _DY, _EPS, _OFFSET = map(Formula.input, ("y", "dy", "eps", "offset"))
_RMS_NORM, _FACTOR = rms_norm(X, _EPS), WEIGHT + _OFFSET


def _norm_gradient(dnormed: Formula, fold: Callable[[Formula], Formula]) -> Formula:
    """Of x, for a norm that takes this fold of the squares."""
    scale = _norm_scale(X, _EPS, fold)
    along = fold(dnormed * X) * scale
    return (dnormed - X * scale * along) * scale


def _rms_norm_backward(dnormed: Formula) -> Outputs:
    return Outputs(dict(dx=_norm_gradient(dnormed, Formula.mean), dweight=_DY * _RMS_NORM), summed=["dweight"])


SWIGLU_FORWARD = Outputs(dict(y=SWIGLU))
SWIGLU_BACKWARD = Outputs(dict(dgate=_DY * UP * SILU_SLOPE, dup=_DY * SILU))
SOFTMAX_FORWARD = Outputs(dict(y=SOFTMAX))
SOFTMAX_BACKWARD = Outputs(dict(dx=(_DY - (_DY * _Y).sum()) * _Y))
L2_NORM_FORWARD = Outputs(dict(y=l2_norm(X, _EPS)))
L2_NORM_BACKWARD = Outputs(dict(dx=_norm_gradient(_DY, Formula.sum)))
RMS_NORM_FORWARD = Outputs(dict(y=_RMS_NORM))
RMS_NORM_BACKWARD = _rms_norm_backward(_DY)
WEIGHTED_RMS_NORM_FORWARD = Outputs(dict(y=_RMS_NORM * _FACTOR))
WEIGHTED_RMS_NORM_BACKWARD = _rms_norm_backward(_DY * _FACTOR)
