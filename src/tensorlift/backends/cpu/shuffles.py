"""Transposes vectors in registers."""

from collections.abc import Callable

from tensorlift.backends.cpu.values import V


def transposed(block: list[V]) -> list[V]:
    """A square of vectors. Within groups of four lanes, shuffles are cheap; between them, whole groups move."""
    size = len(block)

    def exchanged(distance: int, pick: Callable[[int, int], int]) -> list[V]:
        return [
            block[row & ~distance].shuffled(
                [pick(lane, bool(row & distance)) for lane in range(size)], block[row | distance]
            )
            for row in range(size)
        ]

    block = exchanged(1, lambda lane, upper: (lane & ~3) + 2 * upper + lane % 4 // 2 + lane % 2 * size)
    block = exchanged(2, lambda lane, upper: (lane & ~3) + 2 * upper + lane % 2 + lane % 4 // 2 * size)
    block = [block[(row & ~3) + (0, 2, 1, 3)[row % 4]] for row in range(size)]
    for bit in (4, 8)[: size // 8]:
        block = exchanged(bit, lambda lane, upper: (lane & ~bit) + bit * upper + bool(lane & bit) * size)  # noqa: B023
    return block
