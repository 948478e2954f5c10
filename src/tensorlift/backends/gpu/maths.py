"""What all kernels share: typed loads and stores, products, and a plan's formulas."""

from typing import Any, TypeAlias

import triton
import triton.language as tl

# Triton evaluates a kernel's annotations, and takes only its own types.
Pointer: TypeAlias = tl.tensor
Block: TypeAlias = tl.tensor
Int: TypeAlias = tl.tensor
Float: TypeAlias = tl.tensor
Many: TypeAlias = tl.tuple

INTERPRETS = tl.constexpr(triton.knobs.runtime.interpret)
INF = tl.constexpr(float("inf"))
# The smallest side of a product on the matrix units.
LEAST_TILE = 16

# Triton's default for this differs between its releases.
FUSED = {"enable_fp_fusion": True}

# A count that changes from pass to pass must not compile the kernel again.
kernel = triton.jit(do_not_specialize=["rows"])


def tile_for(size: int, most: int = 1 << 20) -> int:
    return min(max(1 << (size - 1).bit_length(), LEAST_TILE), most)


def tiles(size: int, tile: int) -> int:
    return -(-size // tile)


@triton.constexpr_function
def _type(name: str) -> Any:
    return getattr(tl, name)


@triton.jit
def typed(address: Int, dtype: tl.constexpr) -> Pointer:
    return address.to(tl.pointer_type(_type(dtype)))


@triton.jit
def _to_bfloat16_grid(x: Block) -> Block:
    bits = x.to(tl.uint32, bitcast=True)
    nearest = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16) << 16
    return tl.where(x == x, nearest.to(tl.float32, bitcast=True), x)


@triton.jit
def rounded(x: Block, dtype: tl.constexpr) -> Block:
    if INTERPRETS and dtype == tl.bfloat16:
        x = _to_bfloat16_grid(x.to(tl.float32))  # The interpreter's own cast truncates.
    return x.to(dtype)


@triton.jit
def load(x: Pointer, mask: Block) -> Block:
    return tl.load(x, mask, 0.0).to(tl.float32)


@triton.jit
def store(y: Pointer, x: Block, mask: Block) -> None:
    tl.store(y, rounded(x, y.dtype.element_ty), mask)


@triton.jit
def dot(a: Block, b: Block, total: Block = None) -> Block:
    """Sums in float32, of `a` rounded to b's type. Triton's default would cut float32 factors to ten bits."""
    a = rounded(a, b.dtype)
    if INTERPRETS:  # Its bfloat16 product is wrong.
        return tl.dot(a.to(tl.float32), b.to(tl.float32), total, input_precision="ieee")
    else:
        return tl.dot(a, b, total, input_precision="tf32x3")


@triton.jit
def silu_slope(x: Block) -> Block:
    share = tl.sigmoid(x)
    return share * (1 + x * (1 - share))


@triton.jit
def expm1(x: Block) -> Block:
    series = x * (1 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120 + x * (1 / 720 + x * (1 / 5040)))))))
    return tl.where(tl.abs(x) < 0.3, series, tl.exp(x) - 1)


@triton.jit
def log1p(x: Block) -> Block:
    """The second factor undoes the rounding of 1 + x."""
    u = 1 + x
    return tl.where((u == 1) | (u == INF), x, tl.log(u) * (x / (u - 1)))


@triton.jit
def tanh(x: Block) -> Block:
    below = expm1(-2 * tl.abs(x))
    return tl.where(x < 0, below, -below) / (below + 2)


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
        return rounded(x, _type(op)).to(tl.float32)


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
