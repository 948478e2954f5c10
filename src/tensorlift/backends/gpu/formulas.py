"""The GPU's emitter of row programs."""

import msgspec
import triton
import triton.language as tl

from tensorlift.backends.gpu.maths import INF, Block, Int, Many, expm1, load, log1p, named_type, rounded, tanh
from tensorlift.plan.formula import FOLDS, Formula


class Operand(msgspec.Struct, frozen=True):
    """Its tokens lie `stride` apart, and their groups `step`. Its columns are in order, or else listed in a `table`."""

    name: str
    stride: int
    step: int = 0
    dtype: str = "float32"
    table: int | None = None


class Binding(msgspec.Struct, frozen=True, cache_hash=True):
    """A formula, and the order of the tuple in which a kernel holds its inputs: its own `results`, then `operands`."""

    formula: Formula
    operands: tuple[Operand, ...] = ()
    results: tuple[str, ...] = ()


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


@triton.constexpr_function
def _unary(op: str) -> triton.JITFunction:
    return {"expm1": expm1, "log1p": log1p, "tanh": tanh}.get(op) or getattr(tl, op)


@triton.jit
def _binary(op: tl.constexpr, a: Block, b: Block) -> Block:
    if op == "add":
        return a + b
    elif op == "mul":
        return a * b
    elif op == "div":
        return a / b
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
def _term(binding: Binding, position: int, part: str | int) -> str | float:
    """A term's field by name, or the position of an operand by its number."""
    term = binding.formula.terms[position]
    if isinstance(part, int):
        return term.operands[part]
    return len(term.operands) if part == "arity" else getattr(term, part)


@triton.constexpr_function
def _input(binding: Binding, position: int) -> int:
    return [*binding.results, *(x.name for x in binding.operands)].index(binding.formula.terms[position].name)


@triton.constexpr_function
def _folds_before(binding: Binding, position: int) -> int:
    return sum(term.op in FOLDS for term in binding.formula.terms[:position])


@triton.constexpr_function
def _length(binding: Binding) -> int:
    return len(binding.formula.terms)


@triton.constexpr_function
def operand(binding: Binding, number: int) -> Operand:
    return binding.operands[number]


@triton.jit
def _apply(B: tl.constexpr, n: tl.constexpr, inputs: Many, folds: Many, cols: Int, values: Many) -> Block:
    op: tl.constexpr = _term(B, n, "op")
    if op == "input":
        return inputs[_input(B, n)]
    elif op == "constant":
        return tl.full(inputs[0].shape, _term(B, n, "value"), tl.float32)
    elif op == "cols":
        return tl.zeros(inputs[0].shape, tl.float32) + cols
    elif op == "sum" or op == "amax":
        return folds[_folds_before(B, n)]
    elif op == "outputs":
        outputs = ()  # type: Many
        for number in tl.static_range(_term(B, n, "arity")):
            outputs += (values[_term(B, n, number)],)
        return outputs
    elif op == "pow":
        return _power(values[_term(B, n, 0)], _term(B, _term(B, n, 1), "value"))
    elif op == "fma":
        return values[_term(B, n, 0)] * values[_term(B, n, 1)] + values[_term(B, n, 2)]
    elif op == "where":
        return tl.where(values[_term(B, n, 0)] != 0, values[_term(B, n, 1)], values[_term(B, n, 2)])
    elif op == "bfloat16" or op == "float16":
        return rounded(values[_term(B, n, 0)], named_type(op)).to(tl.float32)
    elif _term(B, n, "arity") == 1:
        return _unary(op)(values[_term(B, n, 0)])
    else:
        return _binary(op, values[_term(B, n, 0)], values[_term(B, n, 1)])


@triton.jit
def _term_value(B: tl.constexpr, last: tl.constexpr, inputs: Many, folds: Many, cols: Int) -> Block:
    values = ()  # type: Many
    for n in tl.static_range(last + 1):
        values += (_apply(B, n, inputs, folds, cols, values),)
    return values[-1]


@triton.jit
def evaluate(B: tl.constexpr, inputs: Many, folds: Many, cols: Int) -> Block:
    """Unrolled while compiling, so a formula costs what its handwritten kernel would. `inputs` have one shape."""
    return _term_value(B, _length(B) - 1, inputs, folds, cols)


@triton.jit
def load_tiles(rows: Many, col: Block, mask: Block) -> Many:
    """Of each input's rows, which start at pointers [R, 1]. Floats [R, 1] hold for a whole row."""
    inputs = ()  # type: Many
    for n in tl.static_range(len(rows)):
        if rows[n].dtype.is_ptr():
            inputs += (load(rows[n] + col, mask),)
        else:
            inputs += (tl.broadcast_to(rows[n], mask.shape),)
    return inputs


@triton.jit
def fold_rows(B: tl.constexpr, rows: Many, live: Block, cols: Int, tile: tl.constexpr) -> Many:
    """Each of the formula's folds [R, 1], by one loop over the rows."""
    folds = ()  # type: Many
    for n in tl.static_range(_length(B)):
        if _term(B, n, "op") == "sum" or _term(B, n, "op") == "amax":
            folds += (_fold(B, n, rows, folds, live, cols, tile),)
    return folds


@triton.jit
def _fold(
    B: tl.constexpr, n: tl.constexpr, rows: Many, folds: Many, live: Block, cols: Int, tile: tl.constexpr
) -> Block:
    is_sum: tl.constexpr = _term(B, n, "op") == "sum"
    total = tl.full(live.shape, 0 if is_sum else -INF, tl.float32)
    for start in range(0, cols, tile):
        col = start + tl.arange(0, tile)[None, :]
        value = _term_value(B, _term(B, n, 0), load_tiles(rows, col, live & (col < cols)), folds, cols)
        if is_sum:
            total += tl.sum(tl.where(col < cols, value, 0), 1, keep_dims=True)
        else:
            largest = tl.max(tl.where(col < cols, value, -INF), 1, keep_dims=True)
            # A maximum passes over NaN, and a sum does not.
            spoilt = tl.sum(tl.where((col < cols) & (value != value), value, 0), 1, keep_dims=True)
            total = tl.where(total < largest, largest, total) + spoilt
    return total
