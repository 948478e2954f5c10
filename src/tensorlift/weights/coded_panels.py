"""The packed form of a `Coded` matrix [outputs, depth] in a published format. Packing only moves bits.

A panel holds its outputs' groups one after another, and last their row scales. A group has these fields, as far as the
format has them, and each holds one element for every output in turn:

    scale, offset, zero
    multipliers, minima   a byte for each block. Those of at most 4 bits share it, with the minimum on top
    codes                 plane after plane

A plane holds 8, 4, 2 or 1 bits of each code, the lowest bits first, so 5-bit codes have a plane of 4 and a plane of 1.
A step is four neighbouring codes, one in each byte of a 32-bit word. A word of a narrow plane holds several steps:

    4 bits:  bbbbaaaa          2 bits:  ddccbbaa

FP8 codes lie in words of 16 bits instead, two neighbours in each, since they are widened through float16.

Zeros pad the outputs to whole panels, and the depth to whole groups. If the format has an order of columns, that comes
before the panels, once for all experts and for all matrices that a kernel multiplies together.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from tensorlift.arithmetic import ceil_div
from tensorlift.checkpoint.coded import E4M3, Coded, Format
from tensorlift.weights.quantised import EACH_BYTE

# A piece holds whole groups and must fit the cache, so a wider group is cut up, and each part repeats its scale.
_WIDEST_GROUP, _WIDEST_WITH_BLOCKS = 128, 256
# The most lanes of any target.
_NARROWEST = 16
_SCALE_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, "float8_e4m3fn": 1, "float8_e8m0fnu": 1}
_PIECE_CODES = 1 << 19


class Plane(NamedTuple):
    bits: int
    shift: int  # of its bits within a code

    @property
    def field(self) -> str:
        return f"plane{self.bits}"

    @property
    def steps_per_word(self) -> int:
        return 8 // self.bits

    @property
    def mask(self) -> int:
        return EACH_BYTE * ((1 << self.bits) - 1)


def group_depths(form: Format, depth: int) -> list[int]:
    """Those in which a matrix could be packed: whole words of each plane, and whole blocks, under one scale."""
    if form.block and (form.block < _NARROWEST or form.block.bit_count() > 1):
        return []
    least = max(_NARROWEST, 32 * (form.bits % 2), form.block)
    widths = range(least, 1 + (_WIDEST_WITH_BLOCKS if form.block else _WIDEST_GROUP), least)
    return [width for width in widths if form.group % width == 0 or form.group >= depth]


@dataclass(frozen=True)
class CodedPanels:
    format: Format
    width: int
    depth: int
    group_depth: int

    @staticmethod
    def smallest(form: Format, width: int, depth: int) -> "CodedPanels":
        choices = (CodedPanels(form, width, depth, group) for group in reversed(group_depths(form, depth)))
        return min(choices, key=lambda panels: panels.bytes)

    @property
    def dtype(self) -> str:
        """For the names of kernels."""
        return re.sub("[^a-z0-9]+", "_", self.format.name.lower())[:32]

    @property
    def groups(self) -> int:
        return ceil_div(self.depth, self.group_depth)

    @property
    def group_steps(self) -> int:
        return self.group_depth // 4

    @property
    def blocks(self) -> int:
        """In a group."""
        return self.group_depth // self.format.block if self.format.block else 0

    @property
    def minima_share_bytes(self) -> bool:
        return bool(self.blocks) and self.format.has_offsets and self.format.multiplier_bits <= 4

    @cached_property
    def is_fp8(self) -> bool:
        return self.format.codebook == E4M3 and not (self.format.zero or self.format.has_zeros)

    @property
    def planes(self) -> list[Plane]:
        bits = self.format.bits
        return [Plane(size, bits & -2 * size) for size in (8, 4, 2, 1) if bits & size]

    @property
    def bundle_steps(self) -> int:
        """The fewest that fill whole words of every plane."""
        return self.planes[-1].steps_per_word

    @cached_property
    def fields(self) -> dict[str, int]:
        """The bytes that each takes for one output."""
        form, scale_bytes = self.format, _SCALE_BYTES[self.format.scale_type]
        sizes = {
            "scales": scale_bytes,
            "offsets": scale_bytes * form.has_offsets,
            "zeros": int(form.has_zeros),
            "multipliers": self.blocks,
            "minima": self.blocks * (form.has_offsets and not self.minima_share_bytes),
        } | {plane.field: self.group_depth * plane.bits // 8 for plane in self.planes}
        return {name: size for name, size in sizes.items() if size}

    def offset(self, field: str) -> int:
        """In bytes from the start of a group."""
        return self.width * sum(list(self.fields.values())[: list(self.fields).index(field)])

    @property
    def plane_distance(self) -> int:
        """In bytes from a group's first plane to its last, which are read side by side."""
        return self.offset(self.planes[-1].field) - self.offset(self.planes[0].field)

    @property
    def group_bytes(self) -> int:
        return self.width * sum(self.fields.values())

    @property
    def step_bytes(self) -> int:
        return 4 * self.width * self.format.bits // 8

    @property
    def row_scales_offset(self) -> int:
        return self.groups * self.group_bytes

    @property
    def bytes(self) -> int:
        return self.row_scales_offset + 4 * self.width * self.format.has_row_scales

    @property
    def header_bytes(self) -> int:
        return 4 * self.groups * self.group_depth * self.format.has_order

    def count(self, outputs: int) -> int:
        return ceil_div(outputs, self.width)


def pack_coded(cubes: Sequence[Coded], panels: CodedPanels) -> Iterator[np.ndarray]:
    """The packed form of cubes [experts, outputs, depth] that stack with each other, piece by piece."""
    if (order := cubes[0].order) is not None:
        yield np.pad(order, (0, panels.header_bytes // 4 - len(order)))
    experts, outputs, _ = cubes[0].shape
    rows = panels.width * max(1, _PIECE_CODES // (panels.width * panels.depth))
    for expert in range(experts):
        for start in range(0, outputs, rows):
            chosen = expert, slice(start, start + rows)
            packed = np.empty((panels.count(min(rows, outputs - start)), len(cubes), panels.bytes), np.uint8)
            for number, cube in enumerate(cubes):
                _fill(packed[:, number], cube.rearranged(itemgetter(chosen)), panels)
            yield packed


def _fill(packed: np.ndarray, matrix: Coded, panels: CodedPanels) -> None:
    """`packed` is [panels, a panel's bytes]."""
    count, width = len(packed), panels.width
    groups = packed[:, : panels.row_scales_offset].reshape(count, panels.groups, panels.group_bytes)
    for field, values in _fields(matrix, panels, count * width):
        by_output = values.reshape(count, width, panels.groups, -1).transpose(0, 2, 3, 1)
        place = groups[..., panels.offset(field) :][..., : width * panels.fields[field]]
        place.view(values.dtype).reshape(by_output.shape)[:] = by_output
    if matrix.row_scales is not None:
        row_scales = _padded(matrix.row_scales, count * width, 1).reshape(count, width)
        packed[:, panels.row_scales_offset :] = row_scales.view(np.uint8)


def _fields(matrix: Coded, panels: CodedPanels, rows: int) -> Iterator[tuple[str, np.ndarray]]:
    """Each padded to so many rows, and to whole groups."""
    own_groups = np.arange(panels.groups) * panels.group_depth // min(matrix.format.group, matrix.depth)
    for field in "scales", "offsets", "zeros":
        if (values := getattr(matrix, field)) is not None:
            yield field, _padded(values[:, own_groups], rows, panels.groups)
    blocks = panels.groups * panels.blocks
    by_block = [_padded(x, rows, blocks) for x in (matrix.multipliers, matrix.minima) if x is not None]
    if panels.minima_share_bytes:
        by_block = [by_block[0] | by_block[1] << 4]
    yield from zip(("multipliers", "minima"), by_block, strict=False)
    codes = _padded(matrix.codes, rows, panels.groups * panels.group_depth)
    for plane in panels.planes:
        words = codes.view(np.uint16) if panels.is_fp8 else _words(codes, plane, is_whole=len(panels.planes) == 1)
        yield plane.field, words


def _words(codes: np.ndarray, plane: Plane, is_whole: bool) -> np.ndarray:
    steps = codes.view(np.uint32) if is_whole else (codes.view(np.uint32) >> plane.shift) & plane.mask
    first, *others = steps.reshape(-1, plane.steps_per_word).T
    return reduce(np.bitwise_or, (step << plane.bits * number for number, step in enumerate(others, 1)), first)


def _padded(values: np.ndarray, rows: int, columns: int) -> np.ndarray:
    """Contiguous, and as bits."""
    bits = values.view(f"u{values.itemsize}")
    if bits.shape == (rows, columns):
        return np.ascontiguousarray(bits)
    return np.ascontiguousarray(np.pad(bits, [(0, rows - len(bits)), (0, columns - bits.shape[1])]))
