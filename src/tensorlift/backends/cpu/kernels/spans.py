"""How kernels find each sequence's rows and state. `segments` holds their number, and then each `Segment`."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from tensorlift.backends.cpu.builder import Kernel
from tensorlift.backends.cpu.values import Bool, Int, Pointer, Variable
from tensorlift.backends.image import MAX_ROWS
from tensorlift.backends.segment import SLOTS


class Span(NamedTuple):
    """One sequence's rows in a pass. After its `number` in the pass, the fields are those of `Segment`."""

    number: Int
    first_row: Int
    rows: Int
    position: Int
    state_pos_in: Int
    state_pos_out: Int
    recurrent: Pointer
    pools: Pointer
    previews: Bool


def _span(segments: Pointer, number: Int) -> Span:
    slots = {name: segments.cast("int64")[1 + number * len(SLOTS) + slot] for name, slot in SLOTS.items()}
    recurrent, pools = slots.pop("recurrent").as_pointer("float32"), slots.pop("pools").as_pointer("int64")
    return Span(number, recurrent=recurrent, pools=pools, previews=slots.pop("previews").differs(0), **slots)


def spans(k: Kernel, segments: Pointer) -> Iterator[Span]:
    for number in k.range(segments.cast("int64")[0]):
        yield _span(segments, number)


def span_items(
    k: Kernel, segments: Pointer, items: Callable[[Span], Int], take: Callable[[Int], Iterator[Int]]
) -> Iterator[tuple[Span, Int]]:
    """Makes one list of all sequences' items, and yields those that this thread takes: by `k.share` or `k.balance`."""
    starts, current = k.scratch("int64", MAX_ROWS + 1), Variable(k.index(0))
    starts[0] = 0
    for span in spans(k, segments):
        starts[span.number + 1] = starts[span.number] + items(span)
    total = starts[segments.cast("int64")[0]]
    with k.when(total > 0):
        for item in take(total):
            current.value = (item < starts[current.value]).select(0, current.value)
            for _ in k.loop_while(lambda item=item: starts[current.value + 1] <= item):  # type: ignore[misc]
                current.value += 1
            yield _span(segments, current.value), item - starts[current.value]
