"""Evaluates a plan's formulas inside a kernel."""

from typing import Any

import triton
import triton.language as tl

from tensorlift.backends.gpu.maths import Block, Many, expm1, log1p, named_type, rounded, tanh


@triton.jit
def _power(x: Block, exponent: tl.constexpr) -> Block:
    if exponent < 0:
        return 1 / _power(x, -exponent)
    elif exponent == 0:
        return tl.full(x.shape, 1, tl.float32)
    elif exponent == 0.5:
        return tl.sqrt(x)
    elif exponent % 1 != 0:
        return tl.exp(tl.log(x) * exponent)
    elif exponent % 2 == 1:
        return _power(x, exponent - 1) * x
    else:
        return _power(x * x, exponent // 2)


@triton.jit
def _unary(op: tl.constexpr, x: Block) -> Block:
    if op == "abs":
        return tl.abs(x)
    elif op == "exp":
        return tl.exp(x)
    elif op == "expm1":
        return expm1(x)
    elif op == "log":
        return tl.log(x)
    elif op == "log1p":
        return log1p(x)
    elif op == "tanh":
        return tanh(x)
    elif op == "sigmoid":
        return tl.sigmoid(x)
    elif op == "erf":
        return tl.erf(x)
    else:
        return rounded(x, named_type(op)).to(tl.float32)


@triton.jit
def _binary(op: tl.constexpr, a: Block, b: Block) -> Block:
    if op == "add":
        return a + b
    elif op == "mul":
        return a * b
    elif op == "max":
        return tl.where((a > b) | (a != a), a, b)
    elif op == "min":
        return tl.where((a < b) | (a != a), a, b)
    elif op == "lt":
        return (a < b).to(tl.float32)
    elif op == "le":
        return (a <= b).to(tl.float32)
    else:
        tl.static_assert(op == "eq")
        return (a == b).to(tl.float32)


@triton.constexpr_function
def _term(formula: Any, position: int, part: str | int) -> Any:
    """A term's field by name, or the position of an operand by its number."""
    term = formula.terms[position]
    if isinstance(part, int):
        return term.operands[part]
    return {"op": term.op, "value": term.value, "arity": len(term.operands)}[part]


@triton.constexpr_function
def _input(formula: Any, position: int) -> int:
    return int(formula.terms[position].value)


@triton.constexpr_function
def _length(formula: Any) -> int:
    return len(formula.terms)


@triton.jit
def _apply(formula: tl.constexpr, n: tl.constexpr, inputs: Many, values: Many) -> Block:
    op: tl.constexpr = _term(formula, n, "op")
    if op == "input":
        return inputs[_input(formula, n)]
    elif op == "constant":
        return tl.full(inputs[0].shape, _term(formula, n, "value"), tl.float32)
    elif op == "pow":
        return _power(values[_term(formula, n, 0)], _term(formula, _term(formula, n, 1), "value"))
    elif op == "where":
        return tl.where(values[_term(formula, n, 0)] != 0, values[_term(formula, n, 1)], values[_term(formula, n, 2)])
    elif _term(formula, n, "arity") == 1:
        return _unary(op, values[_term(formula, n, 0)])
    else:
        return _binary(op, values[_term(formula, n, 0)], values[_term(formula, n, 1)])


@triton.jit
def evaluate(formula: tl.constexpr, inputs: Many) -> Block:
    """Unrolled while compiling, so a formula costs what its handwritten kernel would. `inputs` have one shape."""
    values = ()  # type: Any
    for n in tl.static_range(_length(formula)):
        values += (_apply(formula, n, inputs, values),)
    return values[-1]
