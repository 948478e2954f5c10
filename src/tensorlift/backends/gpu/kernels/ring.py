"""The rings of latest inputs that let a convolution and a delta rule rewind, as on the CPU."""

from itertools import accumulate

import msgspec
import triton
import triton.language as tl

from tensorlift.backends.gpu.kernels.base import Runs, at, item, span_of_row
from tensorlift.backends.gpu.kernels.pointwise import ElementKernel, own_tile
from tensorlift.backends.gpu.maths import Block, Int, Many, Pointer, kernel, load
from tensorlift.backends.image import FREE_REWIND
from tensorlift.backends.segment import Segment


class Ring(msgspec.Struct, frozen=True):
    """A slot holds each part's groups, one part after another. `history` slots precede `state_pos_in`."""

    names: tuple[str, ...]
    parts: tuple[Runs, ...]
    history: int = 0

    @property
    def slots(self) -> int:
        return FREE_REWIND + self.history

    @property
    def starts(self) -> tuple[int, ...]:
        return tuple(accumulate((part.groups * part.size for part in self.parts), initial=0))

    @property
    def width(self) -> int:
        return self.starts[-1]

    @property
    def floats(self) -> int:
        return self.slots * self.width


@triton.constexpr_function
def number_of(ring: Ring, part: str) -> int:
    return ring.names.index(part)


@triton.constexpr_function
def runs_of(ring: Ring, part: str) -> Runs:
    return ring.parts[ring.names.index(part)]


@triton.jit
def slot_of(ring: tl.constexpr, part: tl.constexpr, span: Segment, offset: Int, position: Int) -> Pointer:
    """Positions before the start hold the ring's first zeros."""
    return span.recurrent + offset + (position + ring.slots) % ring.slots * ring.width + item(ring.starts, part)


@triton.jit
def recalled(
    ring: tl.constexpr, part: tl.constexpr, span: Segment, offset: Int, x: Pointer, position: Int, group: Int,
    col: Block, live: Block,
) -> Block:  # fmt: skip
    """From this pass's rows if the position is among them, and otherwise from the ring."""
    runs: tl.constexpr = runs_of(ring, part)
    fresh, mask = position >= span.position, live & (col < runs.size)
    new = load(at(runs, x, span.first_row + position - span.position, group) + col, mask & fresh)
    slot = slot_of(ring, number_of(ring, part), span, offset, position)
    return tl.where(fresh, new, load(slot + group * runs.size + col, mask & ~fresh))


class RememberKernel(ElementKernel, frozen=True):
    """Its `width` is that of the ring's widest part."""

    ring: Ring

    name = "remember"


@triton.jit
def _keep(runs: tl.constexpr, slot: Pointer, x: Pointer, row: Block, col: Block, live: Block) -> None:
    mask = live & (col < runs.groups * runs.size)
    tl.store(slot + col, load(at(runs, x, row, col // runs.size) + col % runs.size, mask), mask)


@RememberKernel.runs
@kernel
def _remember(K: tl.constexpr, rows: Int, segments: Pointer, owners: Pointer, offset: Int, sources: Many) -> None:
    row, col, mask = own_tile(rows, K.width)
    span, position = span_of_row(segments, owners, row, rows)
    mask &= (position >= span.state_pos_out - K.ring.history) & ~span.previews
    for part in tl.static_range(len(sources)):
        _keep(item(K.ring.parts, part), slot_of(K.ring, part, span, offset, position), sources[part], row, col, mask)
