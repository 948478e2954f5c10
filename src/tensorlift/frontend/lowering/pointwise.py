"""Lowerings of pointwise ops."""

import math
from collections.abc import Callable
from typing import Any

from tensorlift.frontend import ops
from tensorlift.frontend.graph import Node, Operand, apply
from tensorlift.frontend.lowering.table import LOWERINGS, Complex, Result, Unlowerable, lowers
from tensorlift.frontend.ops import exp, maximum, minimum, sigmoid, tanh, where


def _unary(formula: Callable[[Node], Node]) -> Callable[..., Node]:
    return lambda out, x: formula(x)


def _binary(formula: Callable[[Any, Any], Node]) -> Callable[..., Node]:
    return lambda out, x, y: formula(x, y)


def _primitive(op: str) -> Callable[..., Node]:
    return _unary(lambda x: apply(op, x))


LOWERINGS.update({op: _primitive(op) for op in ("abs", "exp", "expm1", "log", "log1p", "tanh", "sigmoid", "erf")})
LOWERINGS.update(
    {
        "neg": _unary(lambda x: -x),
        "square": _unary(lambda x: x**2),
        "reciprocal": _unary(lambda x: 1 / x),
        "sqrt": _unary(ops.sqrt),
        "rsqrt": _unary(ops.rsqrt),
        "silu": _unary(ops.silu),
        "special_expit": _unary(sigmoid),
        "relu": _unary(lambda x: maximum(x, 0)),
        "logical_not": _unary(lambda x: apply("eq", x, 0)),
        "div": _binary(lambda x, y: x / y),
        "true_divide": _binary(lambda x, y: x / y),
        "lt": _binary(lambda x, y: apply("lt", x, y)),
        "le": _binary(lambda x, y: apply("le", x, y)),
        "gt": _binary(lambda x, y: apply("lt", y, x)),
        "ge": _binary(lambda x, y: apply("le", y, x)),
        "eq": _binary(lambda x, y: apply("eq", x, y)),
        "ne": _binary(lambda x, y: 1 - apply("eq", x, y)),
        **dict.fromkeys(("maximum", "max.other", "clamp_min"), _binary(maximum)),
        **dict.fromkeys(("minimum", "min.other", "clamp_max"), _binary(minimum)),
    }
)


@lowers("add")
def _add(out: Result, x: Node, y: Operand, alpha: float = 1) -> Node:
    return maximum(x, y * alpha) if out.dtype == "bool" else x + y * alpha


@lowers("sub", "subtract")
def _subtract(out: Result, x: Node, y: Operand, alpha: float = 1) -> Node:
    return x - y * alpha


@lowers("rsub")
def _subtract_from(out: Result, x: Node, y: Operand, alpha: float = 1) -> Node:
    return y - x * alpha


@lowers("mul", "multiply")
def _multiply(out: Result, x: Node | Complex, y: Any) -> Node | Complex:
    if isinstance(x, Complex) and isinstance(y, Complex):
        return Complex(x.real * y.real - x.imag * y.imag, x.imag * y.real + x.real * y.imag)
    if isinstance(x, Complex) or isinstance(y, Complex):
        raise Unlowerable("it mixes real and complex numbers")
    return x * y


@lowers("pow")
def _power(out: Result, base: Operand, exponent: Operand) -> Node:
    if isinstance(base, Node):
        power = base.graph.lift(exponent)
        if power.op == "scalar" and math.isfinite(power.attr):
            return base**power
    elif base > 0 and isinstance(exponent, Node):
        return exp(exponent * math.log(base))
    raise Unlowerable("its exponent is not a constant")


@lowers("gelu")
def _gelu(out: Result, x: Node, approximate: str = "none") -> Node:
    if approximate == "tanh":
        return 0.5 * x * (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return 0.5 * x * (1 + apply("erf", x * math.sqrt(0.5)))


@lowers("softplus")
def _softplus(out: Result, x: Node, beta: float = 1, threshold: float = 20) -> Node:
    return where(apply("lt", threshold, x * beta), x, apply("log1p", exp(x * beta)) / beta)


@lowers("elu")
def _elu(out: Result, x: Node, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Node:
    return where(apply("lt", 0, x), x, alpha * apply("expm1", x * input_scale)) * scale


@lowers("leaky_relu")
def _leaky_relu(out: Result, x: Node, slope: float = 0.01) -> Node:
    return where(apply("lt", 0, x), x, x * slope)


@lowers("hardtanh")
def _hardtanh(out: Result, x: Node, low: float = -1, high: float = 1) -> Node:
    return _clamp(out, x, low, high)


@lowers("clamp", "clip")
def _clamp(out: Result, x: Node, min: Operand | None = None, max: Operand | None = None) -> Node:
    x = x if min is None else maximum(x, min)
    return x if max is None else minimum(x, max)


@lowers("where.self", "where.ScalarSelf", "where.ScalarOther", "where.Scalar")
def _where(out: Result, condition: Node, chosen: Operand, otherwise: Operand) -> Node:
    return where(condition, chosen, otherwise)


@lowers("masked_fill")
def _masked_fill(out: Result, x: Node, mask: Node, value: Operand) -> Node:
    return where(mask, value, x)


def _truths(out: Result, *operands: Node) -> list[Node]:
    if out.dtype != "bool":
        raise Unlowerable("it works on the bits of integers")
    return [1 - apply("eq", x, 0) for x in operands]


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
    if out.dtype == "int64" and "float" not in x.dtype:
        return x
    raise Unlowerable(f"it converts {x.dtype} to {out.dtype}")


@lowers("dropout")
def _dropout(out: Result, x: Node, probability: float, training: bool) -> Node:
    if training and probability:
        raise Unlowerable("dropout is random while training; call eval() on the module")
    return x


@lowers("clone", "contiguous", "detach", "alias", "lift_fresh_copy", "positive")
def _same(out: Result, x: Any) -> Any:
    return x


@lowers("copy")
def _copy(out: Result, target: Node, source: Node, non_blocking: bool = False) -> Node:
    return _cast(out, source)
