"""A quantised matrix, in the one form that every format is read into and that does not depend on a CPU.

A row is cut into groups of columns, and a group may be cut into blocks. The weight that a code stands for is

    row scale · (scale · multiplier · (level − zero) − offset · minimum)

    level                  the code itself, or its entry in the codebook
    scale, offset          a float for each group
    zero                   an integer for the whole format, or for each group
    multiplier, minimum    a small integer for each block

A format leaves out the terms that it has no use for.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, Literal, NamedTuple

import numpy as np

from tensorlift.arithmetic import ceil_div, round_up
from tensorlift.errors import TensorliftError
from tensorlift.specs import Symbol

ScaleType = Literal["float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e8m0fnu"]

# The width of a rotated format's Hadamard transform. It divides the usual depths.
ROTATED_BLOCK = 64
# A staged row has room for the sums of this many in a group.
MOST_ROTATED_BLOCKS = 14
# The fields that have a row for each of the matrix's.
BY_ROW = ("codes", "scales", "zeros", "multipliers", "offsets", "minima", "row_scales")


def _minifloats(exponent_bits: int, fraction_bits: int) -> tuple[float, ...]:
    """The value of each code of a floating type that has no infinity."""
    exponents, fractions = np.divmod(np.arange(1 << (exponent_bits + fraction_bits)), 1 << fraction_bits)
    bias = (1 << (exponent_bits - 1)) - 1
    sizes = ((exponents > 0) + fractions / (1 << fraction_bits)) * 2.0 ** (np.maximum(exponents, 1) - bias)
    return (*sizes.tolist(), *(-sizes).tolist())


E2M1 = _minifloats(2, 1)
# The last code of each sign stands for NaN. It is refused, and its entry is never read.
E4M3 = _minifloats(4, 3)


class Format(NamedTuple):
    name: str  # for people: nothing may branch on it
    bits: int  # of a code
    group: int  # columns; the last group of a row may be short
    scale_type: ScaleType  # of offsets too
    codebook: tuple[float, ...] = ()
    zero: int = 0
    block: int = 0  # columns, if there are multipliers
    multiplier_bits: int = 0  # of a multiplier, with its sign if it has one, and of a minimum
    has_zeros: bool = False
    has_offsets: bool = False  # with minima, if there are blocks
    has_row_scales: bool = False
    # Our own formats: the codes stand for each group after `rotation`, and fill whole groups.
    is_rotated: bool = False
    has_order: bool = False
    # Of the weights that the codes stand for. The keys and values that they project are cached in it.
    dtype: Literal["float32", "bfloat16", "float16"] = "bfloat16"


@dataclass(frozen=True, eq=False)
class Coded:
    """[..., rows, depth], or [..., depth, rows] if `is_transposed`. The arrays have rows first in both cases."""

    format: Format
    depth: int
    codes: np.ndarray  # uint8 [..., rows, columns], one in each byte
    scales: np.ndarray  # [..., rows, groups]
    zeros: np.ndarray | None = None  # uint8 [..., rows, groups]
    multipliers: np.ndarray | None = None  # int8 [..., rows, blocks]
    offsets: np.ndarray | None = None  # [..., rows, groups]
    minima: np.ndarray | None = None  # uint8 [..., rows, blocks]
    row_scales: np.ndarray | None = None  # float32 [..., rows, 1]
    order: np.ndarray | None = None  # int32 [depth]: the matrix's column for each column of codes
    factors: np.ndarray | None = None  # float32 [columns], by which a rotated format's columns are multiplied last
    is_transposed: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        *leading, rows, _ = self.codes.shape
        return (*leading, self.depth, rows) if self.is_transposed else (*leading, rows, self.depth)

    @property
    def groups(self) -> int:
        return ceil_div(self.codes.shape[-1], self.format.group)

    def rearranged(self, move: Callable[[np.ndarray], np.ndarray]) -> "Coded":
        """`move` takes, drops or reshapes whole rows, and leaves the last axis alone."""
        moved: dict[str, Any] = {name: move(x) for name in BY_ROW if (x := getattr(self, name)) is not None}
        return replace(self, **moved)

    def stacks_with(self, other: "Coded") -> bool:
        """Whether one staged row serves both, so that their rows can make one matrix."""
        is_alike = (self.format, self.depth, self.is_transposed) == (other.format, other.depth, other.is_transposed)
        return is_alike and _equal(self.order, other.order) and _equal(self.factors, other.factors)

    def check(self, name: str) -> None:
        """Native code trusts a matrix that passes."""
        problems = chain(_format_problems(self.format), self._shape_problems(), self._range_problems())
        if problem := next(problems, None):
            raise TensorliftError(f"the {self.format.name} matrix {name} is not valid: {problem}")

    def _shape_problems(self) -> Iterator[str]:
        form, rows = self.format, self.codes.shape[:-1]
        if not rows or not self.codes.size or self.depth < 1:
            yield f"its codes have the shape {list(self.codes.shape)}, for a depth of {self.depth}"
        columns = round_up(self.depth, form.group) if form.is_rotated else self.depth
        by_group, by_block = ((*rows, ceil_div(columns, width or 1)) for width in (form.group, form.block))
        wanted: dict[str, tuple[object, Any, tuple[int, ...]]] = {
            "codes": (True, np.uint8, (*rows, columns)),
            "scales": (True, scale_dtype(form.scale_type), by_group),
            "zeros": (form.has_zeros, np.uint8, by_group),
            "multipliers": (form.block, np.int8, by_block),
            "offsets": (form.has_offsets, scale_dtype(form.scale_type), by_group),
            "minima": (form.has_offsets and form.block, np.uint8, by_block),
            "row_scales": (form.has_row_scales, np.float32, (*rows, 1)),
            "order": (form.has_order, np.int32, (columns,)),
            "factors": (form.is_rotated, np.float32, (columns,)),
        }
        for field, (is_present, dtype, shape) in wanted.items():
            values = getattr(self, field)
            found = "missing" if values is None else f"{values.dtype} {list(values.shape)}"
            expected = f"{np.dtype(dtype)} {list(shape)}" if is_present else "missing"
            if found != expected:
                yield f"`{field}` is {found}, but should be {expected}"

    def _range_problems(self) -> Iterator[str]:
        form = self.format
        for field in "scales", "offsets", "row_scales", "factors":
            if (values := getattr(self, field)) is not None and not _is_finite(values):
                yield f"`{field}` holds NaN or infinity"
        if form.bits < 8 and self.codes.max() >= 1 << form.bits:
            yield f"a code takes more than {form.bits} bits"
        if form.codebook == E4M3 and (self.codes.max() == 0xFF or self.codes.view(np.int8).max() == 0x7F):
            yield "a weight is NaN"
        for values in self.multipliers, self.minima:
            if values is not None:
                low, high, limit = int(values.min()), int(values.max()), 1 << form.multiplier_bits
                # Multipliers that come with minima have no sign.
                if high >= limit or low < (0 if form.has_offsets else -limit // 2):
                    yield f"a block's multiplier or minimum takes more than {form.multiplier_bits} bits"
        if self.order is not None and not np.array_equal(np.sort(self.order), np.arange(self.depth)):
            yield "`order` does not name each column once"

    def values(self) -> np.ndarray:
        """As float32, in the order of operations that the formats' own libraries use."""
        form, columns = self.format, self.codes.shape[-1]

        def spread(values: np.ndarray, width: int) -> np.ndarray:
            return np.repeat(values.astype(np.float32), min(width, columns), axis=-1)[..., :columns]

        def by_column(of_groups: np.ndarray, of_blocks: np.ndarray | None) -> np.ndarray:
            return spread(of_groups, form.group) * (1 if of_blocks is None else spread(of_blocks, form.block))

        levels = np.array(form.codebook or range(1 << form.bits), np.float32)[self.codes]
        levels -= form.zero if self.zeros is None else spread(self.zeros, form.group)
        scales = self.scales if self.row_scales is None else self.scales.astype(np.float32) * self.row_scales
        weights = by_column(scales, self.multipliers) * levels
        if self.offsets is not None:
            weights -= by_column(self.offsets, self.minima) * (1 if self.row_scales is None else self.row_scales)
        if self.factors is not None:
            weights = (weights.reshape(-1, form.group) @ rotation(form.group)).reshape(weights.shape) * self.factors
        weights = weights[..., : self.depth] if self.order is None else weights[..., np.argsort(self.order)]
        return weights.swapaxes(-1, -2) if self.is_transposed else weights


@dataclass(frozen=True)
class CodedReader:
    """Reads parameters of which some are coded. `format_of` says which, without reading any weights."""

    read: Callable[[Symbol], np.ndarray | Coded]
    format_of: Callable[[Symbol], Format | None]

    def __call__(self, symbol: Symbol) -> np.ndarray | Coded:
        return self.read(symbol)


def concatenated(parts: Sequence[Coded], axis: int = -2) -> Coded:
    """Along any axis of the arrays but the last. The parts must stack with each other."""
    assert all(map(parts[0].stacks_with, parts))
    present = [name for name in BY_ROW if getattr(parts[0], name) is not None]
    joined: dict[str, Any] = {name: np.concatenate([getattr(x, name) for x in parts], axis) for name in present}
    return replace(parts[0], **joined)


def scale_dtype(name: ScaleType) -> np.dtype:
    import ml_dtypes  # A warm start does without it.

    return np.dtype(getattr(ml_dtypes, name, name))


def hartley(size: int) -> np.ndarray:
    """A symmetric matrix whose square is size · I. For sizes of 1, 2 and 4, its entries are ±1."""
    angles = 2 * np.pi / size * np.outer(range(size), range(size))
    return (np.cos(angles) + np.sin(angles)).round(12)


def rotation(group: int) -> np.ndarray:
    """Hadamard within each block, and Hartley across the blocks. It is symmetric, and its square is group · I."""
    places = np.arange(ROTATED_BLOCK)
    hadamard = np.where(np.bitwise_count(places[:, None] & places) & 1, -1, 1)
    return np.kron(hartley(group // ROTATED_BLOCK), hadamard).astype(np.float32)


def _format_problems(form: Format) -> Iterator[str]:
    if not (1 <= form.bits <= 8 and form.group > 0 and 0 <= form.zero < 1 << form.bits):
        yield f"it has codes of {form.bits} bits around {form.zero}, in groups of {form.group}"
    if form.block and not (form.block > 0 and form.group % form.block == 0 and 1 <= form.multiplier_bits <= 8):
        yield f"it has blocks of {form.block} in groups of {form.group}, with {form.multiplier_bits}-bit multipliers"
    if form.is_rotated and (form.group % ROTATED_BLOCK or form.group > MOST_ROTATED_BLOCKS * ROTATED_BLOCK):
        yield f"it is rotated in groups of {form.group}"
    if form.codebook and not (len(form.codebook) == 1 << form.bits and np.isfinite(form.codebook).all()):
        yield f"its codebook is not {1 << form.bits} finite numbers"


def _is_finite(values: np.ndarray) -> bool:
    """By the bits of a narrow type, on which NumPy's arithmetic is slow."""
    if values.itemsize > 2:
        return bool(np.isfinite(values).all())
    unsigned = np.dtype(f"u{values.itemsize}")
    with np.errstate(invalid="ignore"):
        is_finite = np.isfinite(np.arange(1 << 8 * values.itemsize, dtype=unsigned).view(values.dtype))
    return bool(is_finite[values.view(unsigned)].all())


def _equal(first: np.ndarray | None, second: np.ndarray | None) -> bool:
    return first is second or (first is not None and second is not None and np.array_equal(first, second))
