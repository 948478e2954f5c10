"""How kernels find each sequence's rows and state."""

from collections.abc import Iterator
from typing import NamedTuple

from tensorlift.backends.cpu.builder import Kernel
from tensorlift.backends.cpu.values import Bool, Int, Pointer
from tensorlift.backends.image import Segment


class Span(NamedTuple):
    """One sequence's rows in a pass. The fields are those of `Segment`."""

    first_row: Int
    rows: Int
    position: Int
    settled: Int
    settles: Int
    recurrent: Pointer
    pools: Pointer
    previews: Bool


def spans(k: Kernel, count: Int, segments: Pointer) -> Iterator[Span]:
    for number in k.range(count):
        first_row, rows, position, settled, settles, recurrent, pools, previews = (
            segments.cast("int64")[number * Segment.SLOTS + slot] for slot in range(Segment.SLOTS)
        )
        memory = recurrent.as_pointer("float32"), pools.as_pointer("int64")
        yield Span(first_row, rows, position, settled, settles, *memory, previews.differs(0))
