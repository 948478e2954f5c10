"""Static values as the tensors of safetensors files.

floats              NAME, in their own shape and type
a table             NAME, as [context, the values for one position]
a quantised matrix  NAME/codes, NAME/scales and so on: the arrays of a `Coded`, with small integers bit-packed
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from tensorlift.arithmetic import ceil_div, round_up
from tensorlift.checkpoint.coded import Coded, Format, scale_dtype
from tensorlift.exports.bits import is_packed, pack_bits, unpack_bits
from tensorlift.plan.statics import BFLOAT16

FLOAT_TYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}
_BIT_PACKED = ("codes", "zeros", "multipliers", "minima")


class Expected(NamedTuple):
    """What a tensor must be. The types are safetensors' names."""

    types: tuple[str, ...]
    shape: tuple[int, ...]
    is_bit_packed: bool = False

    def fits(self, dtype: str, shape: tuple[int, ...]) -> bool:
        has_shape = is_packed(shape, math.prod(self.shape)) if self.is_bit_packed else shape == self.shape
        return dtype in self.types and has_shape

    def __str__(self) -> str:
        return f"{' or '.join(self.types)} {list(self.shape)}" + ", bit-packed" * self.is_bit_packed


def coded_fields(form: Format, shape: tuple[int, ...]) -> dict[str, Expected]:
    """Of a matrix or cube of this shape. Scales of one byte are stored as their bits."""
    *rows, depth = shape
    columns = round_up(depth, form.group) if form.is_rotated else depth
    by_group, by_block = ((*rows, ceil_div(columns, width or 1)) for width in (form.group, form.block))
    scale = FLOAT_TYPES.get(form.scale_type, "U8")
    fields: dict[str, tuple[object, str, tuple[int, ...]]] = {
        "codes": (True, "U8", (*rows, columns)),
        "scales": (True, scale, by_group),
        "zeros": (form.has_zeros, "U8", by_group),
        "multipliers": (form.block, "I8", by_block),
        "offsets": (form.has_offsets, scale, by_group),
        "minima": (form.has_offsets and form.block, "U8", by_block),
        "row_scales": (form.has_row_scales, "F32", (*rows, 1)),
        "order": (form.has_order, "I32", (columns,)),
        "factors": (form.is_rotated, "F32", (columns,)),
    }
    return {
        field: Expected((dtype,), sizes, field in _BIT_PACKED)
        for field, (is_present, dtype, sizes) in fields.items()
        if is_present
    }


def as_tensors(name: str, value: np.ndarray | Coded) -> Iterator[tuple[str, np.ndarray]]:
    if not isinstance(value, Coded):
        yield name, np.asarray(value.view(ml_dtypes.bfloat16) if value.dtype == BFLOAT16 else value, order="C")
        return
    assert not value.is_transposed
    for field, expected in coded_fields(value.format, value.shape).items():
        array = np.ascontiguousarray(getattr(value, field))
        plain = array.view(np.uint8) if array.itemsize == 1 else array
        yield f"{name}/{field}", pack_bits(array) if expected.is_bit_packed else plain


def read_floats(name: str, read: Callable[[str], np.ndarray]) -> np.ndarray:
    values = read(name)
    return values.view(BFLOAT16) if values.dtype == ml_dtypes.bfloat16 else values


def read_coded(name: str, form: Format, shape: tuple[int, ...], read: Callable[[str], np.ndarray]) -> Coded:
    arrays: dict[str, Any] = {}
    for field, expected in coded_fields(form, shape).items():
        array = read(f"{name}/{field}")
        if expected.is_bit_packed:
            array = unpack_bits(array, math.prod(expected.shape)).reshape(expected.shape)
        arrays[field] = array.view(scale_dtype(form.scale_type)) if field in ("scales", "offsets") else array
    return Coded(form, shape[-1], **arrays)
