"""What all kernels share: typed loads and stores, products and elementary functions."""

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


@triton.constexpr_function
def named_type(name: str) -> Any:
    return getattr(tl, name)


@triton.jit
def typed(address: Int, dtype: tl.constexpr) -> Pointer:
    return address.to(tl.pointer_type(named_type(dtype)))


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
