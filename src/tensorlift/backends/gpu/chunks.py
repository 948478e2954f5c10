"""The gated delta rule on a chunk of C tokens, as matmuls. Models and ops share it.

With S the state before the chunk, and `Decays` as below:

    A = β·between·k·kᵀ below the diagonal       U = (I + A)⁻¹·β·(v − since·k·S)
    y = since·q·S + (between·q·kᵀ)·U            S ← whole·S + (until·k)ᵀ·U
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tensorlift.backends.gpu.maths import INTERPRETS, Block, dot, tile_for

CHUNK = tl.constexpr(32)
# A chunk's keys and queries, in float32, must fit in shared memory.
MOST_KEY_SIZE = 256
# Columns of the state never meet, so each program takes a slab of them.
SLAB = tl.constexpr(32)


def chunk_options(key_size: int) -> dict[str, int]:
    return {"num_warps": 8 if tile_for(key_size) > 64 else 4, "num_stages": 1}


class Decays(NamedTuple):
    between: Block  # [C, C]: from after token j up to token i, or zero if j > i
    since: Block  # [C, 1]: from the chunk's start up to each token
    until: Block  # [C, 1]: from after each token to the chunk's end
    whole: Block


@triton.jit
def product(exact: tl.constexpr, a: Block, b: Block, total: Block = None) -> Block:
    """Beside 16-bit inputs, ten bits of each factor are enough, and take a third of the instructions."""
    if exact:
        return dot(a, b, total)
    else:
        if INTERPRETS:
            a, b = _cut(a), _cut(b)
        return tl.dot(a, b, total, input_precision="tf32")


@triton.jit
def _cut(x: Block) -> Block:
    """What the matrix units read of a float32."""
    return (x.to(tl.int32, bitcast=True) & -(1 << 13)).to(tl.float32, bitcast=True)


@triton.jit
def below_diagonal(size: tl.constexpr) -> Block:
    return tl.arange(0, size)[:, None] > tl.arange(0, size)[None, :]


@triton.jit
def decays(g: Block) -> Decays:
    """For g [C, 1]. Each sum is taken on its own: differences of running sums would cancel, or meet −∞."""
    below = below_diagonal(g.shape[0])
    later = tl.where(below, g, 0)
    between = tl.where(tl.trans(below), 0, tl.exp(tl.cumsum(later, 0)))
    return Decays(between, tl.exp(tl.cumsum(g, 0)), tl.exp(tl.sum(later, 0))[:, None], tl.exp(tl.sum(g)))


@triton.constexpr_function
def _log2(size: int) -> int:
    return size.bit_length() - 1


@triton.jit
def solved(exact: tl.constexpr, k: Block, beta: Block, between: Block) -> Block:
    """(I + A)⁻¹, from diagonal blocks that double in size. A power series would cancel badly on similar keys."""
    i, j = tl.arange(0, k.shape[0])[:, None], tl.arange(0, k.shape[0])[None, :]
    a = beta * between * product(exact, k, tl.trans(k))
    inverse = tl.where(i == j, 1.0, tl.where((i > j) & ((i ^ j) == 1), -a, 0))
    for level in range(1, _log2(k.shape[0])):
        joining = tl.where((i > j) & ((i ^ j) >> level == 1), a, 0)
        inverse -= dot(dot(inverse, joining), inverse)
    return inverse


@triton.jit
def corrections(
    exact: tl.constexpr, state: Block, k: Block, v: Block, beta: Block, decay: Decays, inverse: Block
) -> Block:
    """U."""
    return product(exact, inverse, beta * (v - decay.since * product(exact, k, state)))


@triton.jit
def outputs(exact: tl.constexpr, state: Block, q: Block, k: Block, u: Block, decay: Decays) -> Block:
    return product(exact, decay.between * product(exact, q, tl.trans(k)), u, decay.since * product(exact, q, state))


@triton.jit
def advanced(exact: tl.constexpr, state: Block, k: Block, u: Block, decay: Decays) -> Block:
    return product(exact, tl.trans(k), decay.until * u, decay.whole * state)
