"""Lowerings of pointwise ops."""

import math
from functools import partial

from tensorlift.frontend import ops
from tensorlift.frontend.experts.facts import is_truth, is_whole
from tensorlift.frontend.graph import Node, Operand, apply
from tensorlift.frontend.lowering.table import LOWERINGS, Complex, Result, Unlowerable, lowers
from tensorlift.frontend.ops import exp, maximum, minimum, sigmoid, tanh, where

LOWERINGS |= {op: partial(apply, op) for op in ("abs", "exp", "expm1", "log", "log1p", "tanh", "sigmoid", "erf")}
LOWERINGS |= {op: partial(apply, op) for op in ("lt", "le", "eq")}
LOWERINGS |= {
    "neg": lambda x: -x,
    "square": lambda x: x**2,
    "reciprocal": lambda x: 1 / x,
    "sqrt": ops.sqrt,
    "rsqrt": ops.rsqrt,
    "silu": ops.silu,
    "special_expit": sigmoid,
    "relu": lambda x: maximum(x, 0),
    "logical_not": lambda x: apply("eq", x, 0),
    **dict.fromkeys(("gt", "greater"), lambda x, y: apply("lt", y, x)),
    "ge": lambda x, y: apply("le", y, x),
    "ne": lambda x, y: 1 - apply("eq", x, y),
    "masked_fill": lambda x, mask, value: where(mask, value, x),
    **dict.fromkeys(("div", "true_divide"), lambda x, y: x / y),
    **dict.fromkeys(("maximum", "max.other", "clamp_min"), maximum),
    **dict.fromkeys(("minimum", "min.other", "clamp_max"), minimum),
    **dict.fromkeys(("where.self", "where.ScalarSelf", "where.ScalarOther", "where.Scalar"), where),
    **dict.fromkeys(("clone", "contiguous", "detach", "alias", "lift_fresh_copy", "positive"), lambda x: x),
}


@lowers("add")
def _add(out: Result, x: Node, y: Operand, alpha: float = 1) -> Node:
    return maximum(x, y * alpha) if out.dtype == "bool" else x + y * alpha


@lowers("sub", "subtract")
def _subtract(x: Node, y: Operand, alpha: float = 1) -> Node:
    return x - y * alpha


@lowers("rsub")
def _subtract_from(x: Node, y: Operand, alpha: float = 1) -> Node:
    return y - x * alpha


@lowers("mul", "multiply")
def _multiply(x: Node | Complex, y: Operand | Complex) -> Node | Complex:
    if isinstance(x, Complex) and isinstance(y, Complex):
        return Complex(x.real * y.real - x.imag * y.imag, x.imag * y.real + x.real * y.imag)
    if isinstance(x, Complex) or isinstance(y, Complex):
        raise Unlowerable("it mixes real and complex numbers")
    return x * y


@lowers("pow")
def _power(base: Operand, exponent: Operand) -> Node:
    if isinstance(base, Node):
        power = base.graph.lift(exponent)
        if power.op == "scalar" and math.isfinite(power.attr):
            return base**power
    elif base > 0 and isinstance(exponent, Node):
        return exp(exponent * math.log(base))
    raise Unlowerable("its exponent is not a constant")


@lowers("gelu")
def _gelu(x: Node, approximate: str = "none") -> Node:
    if approximate == "tanh":
        return 0.5 * x * (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return 0.5 * x * (1 + apply("erf", x * math.sqrt(0.5)))


@lowers("softplus")
def _softplus(x: Node, beta: float = 1, threshold: float = 20) -> Node:
    return where(apply("lt", threshold, x * beta), x, apply("log1p", exp(x * beta)) / beta)


@lowers("elu")
def _elu(x: Node, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Node:
    return where(apply("lt", 0, x), x, alpha * apply("expm1", x * input_scale)) * scale


@lowers("leaky_relu")
def _leaky_relu(x: Node, slope: float = 0.01) -> Node:
    return where(apply("lt", 0, x), x, x * slope)


@lowers("hardtanh")
def _hardtanh(x: Node, low: float = -1, high: float = 1) -> Node:
    return _clamp(x, low, high)


@lowers("clamp", "clip")
def _clamp(x: Node, min: Operand | None = None, max: Operand | None = None) -> Node:
    x = x if min is None else maximum(x, min)
    return x if max is None else minimum(x, max)


def _truths(out: Result, *operands: Node) -> list[Node]:
    if out.dtype != "bool":
        raise Unlowerable("it works on the bits of integers")
    return [x if x.dtype == "bool" and is_truth(x) else 1 - apply("eq", x, 0) for x in operands]


@lowers("__and__", "bitwise_and", "logical_and")
def _and(out: Result, x: Node, y: Node) -> Node:
    return minimum(*_truths(out, x, y))


@lowers("__or__", "bitwise_or", "logical_or")
def _or(out: Result, x: Node, y: Node) -> Node:
    return maximum(*_truths(out, x, y))


@lowers("bitwise_not", "__invert__")
def _not(out: Result, x: Node) -> Node:
    return 1 - _truths(out, x)[0]


@lowers("to", "_to_copy", "type_as")
def _cast(out: Result, x: Node, *target: object) -> Node:
    """Casts between floats need nothing here: the driver rounds any result whose type is a narrow one."""
    if "float" in out.dtype or out.dtype == x.dtype:
        return x
    if out.dtype == "bool":
        return _truths(out, x)[0]
    if out.dtype in ("int64", "int32") and ("float" not in x.dtype or is_whole(x)):
        return x
    raise Unlowerable(f"it converts {x.dtype} to {out.dtype}")


@lowers("dropout")
def _dropout(x: Node, probability: float, training: bool) -> Node:
    if training and probability:
        raise Unlowerable("dropout is random while training; call eval() on the module")
    return x


@lowers("copy")
def _copy(out: Result, target: Node, source: Node, non_blocking: bool = False) -> Node:
    return _cast(out, source)
