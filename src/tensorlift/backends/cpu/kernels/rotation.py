"""The rotation that weights and rows both get before they are rounded. Twice over, it multiplies by a group's depth."""

from collections.abc import Callable
from functools import reduce

from tensorlift.backends.cpu.builder import Kernel
from tensorlift.backends.cpu.values import Float, Lanes, Pointer, V
from tensorlift.checkpoint.coded import hartley
from tensorlift.weights.quantised import BLOCK

# Keeps the scale of an all-zero group invertible.
LEAST_ABSMAX = 1e-30


def rotate_blocks(k: Kernel, blocks: int, group: Pointer, x: Pointer, factors: Pointer | None = None) -> None:
    """The Hadamard transform of each block of factors · x."""
    for start in k.range(0, blocks * BLOCK, BLOCK):
        places = [Lanes(start + offset) for offset in range(0, BLOCK, k.lanes)]
        values = [x[lanes] * factors[lanes] if factors else x[lanes] for lanes in places]
        for lanes, value in zip(places, hadamard(values), strict=True):
            group[lanes] = value


def mix_blocks(k: Kernel, blocks: int, group: Pointer, see: Callable[[list[Float]], None] | None = None) -> None:
    """The Hartley transform across the blocks, in place. `see` gets the results, some vectors at a time."""
    for start in k.range(0, BLOCK, k.lanes):
        places = [Lanes(start + block * BLOCK) for block in range(blocks)]
        first, *others = (group[lanes] for lanes in places)
        mixed = [reduce(_add_multiple, zip(others, row[1:], strict=True), first) for row in hartley(blocks).tolist()]
        for lanes, value in zip(places, mixed, strict=True):
            group[lanes] = value
        if see:
            see(mixed)


def _add_multiple(total: Float, term: tuple[Float, float]) -> Float:
    value, factor = term
    return value.fma(factor, total)


def hadamard(block: list[Float], size: int = BLOCK) -> list[Float]:
    """Of each `size` neighbouring elements, which is a power of two."""
    k = block[0].k
    for span in (1 << stage for stage in range(size.bit_length() - 1)):
        if span < k.lanes:
            signs = k.floats([-1.0 if lane & span else 1.0 for lane in range(k.lanes)])
            block = [x.fma(signs, partners(x, span)) for x in block]
        else:
            apart = span // k.lanes
            block = [block[n ^ apart] - x if n & apart else x + block[n ^ apart] for n, x in enumerate(block)]
    return block


def partners(x: Float, span: int) -> Float:
    return x.shuffled([lane ^ span for lane in range(x.k.lanes)])


def fold(combine: Callable[[V, V], V], vectors: list[V]) -> V:
    return reduce(combine, vectors).across(combine)
