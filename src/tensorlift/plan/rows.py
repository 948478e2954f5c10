"""The row specs as formulas. Each input is named after the spec's field that supplies it."""

from tensorlift import specs
from tensorlift.plan.formula import Formula, X

GATE, UP, WEIGHT, BIAS = map(Formula.input, ("gate", "up", "weight", "bias"))
SWIGLU = GATE * GATE.map("sigmoid") * UP
# An element's `partner` is the other one of its pair.
ROPE = X * Formula.input("cos") + Formula.input("partner") * Formula.input("sign") * Formula.input("sin")
_EXPONENTIALS = (X - X.amax()).map("exp")
SOFTMAX = (_EXPONENTIALS / _EXPONENTIALS.sum()).named("softmax")


def l2_norm(x: Formula, eps: Formula | float) -> Formula:
    return x * ((x * x).sum() + eps) ** -0.5


def rms_norm(x: Formula, eps: Formula | float) -> Formula:
    return x * ((x * x).mean() + eps) ** -0.5


def formula_of(spec: specs.Spec) -> Formula | None:
    match spec:
        case specs.SwiGluSpec():
            return SWIGLU
        case specs.FoldSpec():
            return X.map(spec.op).named(f"row_{spec.op}")
        case specs.L2NormSpec():
            return l2_norm(X, float(spec.eps)).named("l2_norm")
        case specs.ReductionSpec(eps=None):
            return SOFTMAX
        case specs.ReductionSpec(eps=specs.Epsilon(eps)):
            weight = WEIGHT + spec.offset if spec.offset else WEIGHT
            return (rms_norm(X, eps) * weight if spec.weight else rms_norm(X, eps)).named("rms_norm")
        case specs.LayerNormSpec():
            y = rms_norm(X - X.mean(), float(spec.eps))
            y = y * WEIGHT if spec.weight else y
            return (y + BIAS if spec.bias else y).named("layer_norm")
    return None
