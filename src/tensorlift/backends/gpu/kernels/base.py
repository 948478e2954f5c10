"""A kernel is a description of its sizes, which its Triton function takes as the constant `K`."""

from typing import ClassVar, NamedTuple, Self, TypeVar

import msgspec
import triton
import triton.language as tl

from tensorlift.backends.digest import source_digest
from tensorlift.backends.gpu.maths import Int, Pointer
from tensorlift.backends.image import FREE_REWIND
from tensorlift.backends.segment import SLOTS, Segment

# A pass of up to this many rows is short. Its rows do not affect each other's sums, so verifying drafts is exact.
SHORT_ROWS = FREE_REWIND
# Kernels that work on one sequence's rows together take them in tiles of this many.
TILE_ROWS = 64

T = TypeVar("T")


class PassSizes(NamedTuple):
    """A kernel's grid gets the number of its own `rows`: all the tokens', or the wanted ones."""

    rows: int
    wanted: int
    segments: int
    tiles: int


class Kernel(msgspec.Struct, frozen=True, tag=True, kw_only=True):
    _function: ClassVar[triton.JITFunction]
    has_long_form: ClassVar[bool] = False

    is_long: bool = False

    @property
    def name(self) -> str:
        raise NotImplementedError

    @classmethod
    def runs(cls, function: triton.JITFunction) -> triton.JITFunction:
        """Marks the Triton function that this kind of description launches."""
        cls._function = function
        return function

    @property
    def function(self) -> triton.JITFunction:
        return self._function

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": 4}

    @property
    def cache_key(self) -> str:
        """For Triton's cache, which sees neither the code behind a property nor the constants that it reads."""
        return f"{self!r}{source_digest()}"

    def grid(self, sizes: PassSizes) -> tuple[int, ...]:
        raise NotImplementedError

    def for_long_pass(self) -> Self | None:
        """The form to run in a pass that is not short, if one is needed there."""
        return msgspec.structs.replace(self, is_long=True) if self.has_long_form else self


class Runs(msgspec.Struct, frozen=True):
    """Each row holds `groups` of `size` contiguous floats, `step` apart. Rows are `stride` apart."""

    stride: int
    step: int
    groups: int
    size: int


@triton.constexpr_function
def item(items: tuple[T, ...], position: int) -> T:
    return items[position]


@triton.jit
def at(runs: tl.constexpr, x: Pointer, row: Int, group: Int) -> Pointer:
    return x + row * runs.stride + group * runs.step


_SLOT_COUNT = tl.constexpr(len(SLOTS))


@triton.constexpr_function
def _slot(name: str) -> int:
    return SLOTS[name]


@triton.jit
def span_of(segments: Pointer, segment: Int) -> Segment:
    slots = segments + segment * _SLOT_COUNT
    return Segment(
        tl.load(slots + _slot("first_row")).to(tl.int32),
        tl.load(slots + _slot("rows")).to(tl.int32),
        tl.load(slots + _slot("position")).to(tl.int32),
        tl.load(slots + _slot("state_pos_in")).to(tl.int32),
        tl.load(slots + _slot("state_pos_out")).to(tl.int32),
        tl.load(slots + _slot("recurrent")).to(tl.pointer_type(tl.float32)),
        tl.load(slots + _slot("pools")).to(tl.pointer_type(tl.int64)),
        tl.load(slots + _slot("previews")) != 0,
    )


@triton.jit
def span_of_row(segments: Pointer, owners: Pointer, row: Int, rows: Int) -> tuple[Segment, Int]:
    """With the row's position. A row past the end gets the last one's span."""
    span = span_of(segments, tl.load(owners + tl.minimum(row, rows - 1)))
    return span, span.position + row - span.first_row


@triton.jit
def span_of_tile(segments: Pointer, tiles: Pointer, tile: Int) -> tuple[Segment, Int]:
    """With the first of the span's rows that the tile holds."""
    return span_of(segments, tl.load(tiles + 2 * tile)), tl.load(tiles + 2 * tile + 1).to(tl.int32)
