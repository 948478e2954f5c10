"""ggml's quantised types: how each lays out a block's bytes, and where the terms of a `Coded` are in them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from gguf import quants

from tensorlift.checkpoint.coded import E2M1, Format, scale_dtype

# Arrays [blocks, n], by the names of Coded's fields.
Terms = dict[str, np.ndarray]

_HALF = ("<f2", 1)
_IQ4_LEVELS = tuple(map(float, quants.IQ4_NL.kvalues))


class BlockType(NamedTuple):
    format: Format
    layout: np.dtype
    terms: Callable[[np.ndarray], Terms]

    def decode(self, data: np.ndarray) -> Terms:
        """From bytes [rows, bytes of a row] to arrays with those rows."""
        blocks = data.reshape(-1).view(self.layout)
        return {name: x.reshape(len(data), -1) for name, x in self.terms(blocks).items()}


def _layout(**fields: int | tuple[str, int]) -> np.dtype:
    """A field is so many bytes, or a type and a count."""
    typed = {name: ("u1", x) if isinstance(x, int) else x for name, x in fields.items()}
    return np.dtype([(name, kind, (count,)) for name, (kind, count) in typed.items()])


def _unpacked(data: np.ndarray, bits: int, run: int) -> np.ndarray:
    """Each `run` bytes give their lowest `bits` bits first, then their next, and so on."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    fields = (data.reshape(len(data), -1, 1, run) >> shifts) & np.uint8((1 << bits) - 1)
    return fields.reshape(len(data), -1)


def _signed_6_bits(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    return (low | high << 4).view(np.int8) - 32


def _q8_0(x: np.ndarray) -> Terms:
    return dict(codes=x["codes"] ^ 0x80, scales=x["scale"])


def _q4_0(x: np.ndarray) -> Terms:
    return dict(codes=_unpacked(x["low"], 4, run=16), scales=x["scale"])


def _q5_0(x: np.ndarray) -> Terms:
    return dict(codes=_unpacked(x["low"], 4, run=16) | _unpacked(x["high"], 1, run=1) << 4, scales=x["scale"])


def _q4_1(x: np.ndarray) -> Terms:
    return _q4_0(x) | dict(offsets=-x["least"])


def _q5_1(x: np.ndarray) -> Terms:
    return _q5_0(x) | dict(offsets=-x["least"])


def _q2_k(x: np.ndarray) -> Terms:
    small = dict(multipliers=(x["small"] & 0x0F).view(np.int8), minima=x["small"] >> 4)
    return dict(codes=_unpacked(x["low"], 2, run=32), scales=x["scale"], offsets=x["offset"], **small)


def _q3_k(x: np.ndarray) -> Terms:
    codes = _unpacked(x["low"], 2, run=32) | _unpacked(x["high"], 1, run=32) << 2
    multipliers = _signed_6_bits(_unpacked(x["small_low"], 4, run=8), _unpacked(x["small_high"], 2, run=4))
    return dict(codes=codes, scales=x["scale"], multipliers=multipliers)


def _q4_k(x: np.ndarray) -> Terms:
    def eight(first: np.ndarray, nibbles: np.ndarray) -> np.ndarray:
        """Four are the low 6 bits of `first`. The others have its top 2 bits above their nibbles."""
        return np.hstack([first & 0x3F, nibbles | (first >> 6) << 4])

    multipliers = eight(x["multipliers"], x["nibbles"] & 0x0F).view(np.int8)
    small = dict(multipliers=multipliers, minima=eight(x["minima"], x["nibbles"] >> 4))
    return dict(codes=_unpacked(x["low"], 4, run=32), scales=x["scale"], offsets=x["offset"], **small)


def _q5_k(x: np.ndarray) -> Terms:
    terms = _q4_k(x)
    return terms | dict(codes=terms["codes"] | _unpacked(x["high"], 1, run=32) << 4)


def _q6_k(x: np.ndarray) -> Terms:
    codes = _unpacked(x["low"], 4, run=64) | _unpacked(x["high"], 2, run=32) << 4
    return dict(codes=codes, scales=x["scale"], multipliers=x["multipliers"])


def _iq4_xs(x: np.ndarray) -> Terms:
    multipliers = _signed_6_bits(_unpacked(x["small_low"], 4, run=1), _unpacked(x["small_high"], 2, run=1))
    return _q4_0(x) | dict(multipliers=multipliers)


def _mxfp4(x: np.ndarray) -> Terms:
    return _q4_0(x) | dict(scales=x["scale"].view(scale_dtype("float8_e8m0fnu")))


_TYPES = (
    BlockType(Format("Q8_0", 8, 32, "float16", zero=128), _layout(scale=_HALF, codes=32), _q8_0),
    BlockType(Format("Q4_0", 4, 32, "float16", zero=8), _layout(scale=_HALF, low=16), _q4_0),
    BlockType(Format("Q5_0", 5, 32, "float16", zero=16), _layout(scale=_HALF, high=4, low=16), _q5_0),
    BlockType(Format("Q4_1", 4, 32, "float16", has_offsets=True), _layout(scale=_HALF, least=_HALF, low=16), _q4_1),
    BlockType(
        Format("Q5_1", 5, 32, "float16", has_offsets=True), _layout(scale=_HALF, least=_HALF, high=4, low=16), _q5_1
    ),
    BlockType(
        Format("Q2_K", 2, 256, "float16", block=16, multiplier_bits=4, has_offsets=True),
        _layout(small=16, low=64, scale=_HALF, offset=_HALF),
        _q2_k,
    ),
    BlockType(
        Format("Q3_K", 3, 256, "float16", zero=4, block=16, multiplier_bits=6),
        _layout(high=32, low=64, small_low=8, small_high=4, scale=_HALF),
        _q3_k,
    ),
    BlockType(
        Format("Q4_K", 4, 256, "float16", block=32, multiplier_bits=6, has_offsets=True),
        _layout(scale=_HALF, offset=_HALF, multipliers=4, minima=4, nibbles=4, low=128),
        _q4_k,
    ),
    BlockType(
        Format("Q5_K", 5, 256, "float16", block=32, multiplier_bits=6, has_offsets=True),
        _layout(scale=_HALF, offset=_HALF, multipliers=4, minima=4, nibbles=4, high=32, low=128),
        _q5_k,
    ),
    BlockType(
        Format("Q6_K", 6, 256, "float16", zero=32, block=16, multiplier_bits=8),
        _layout(low=128, high=64, multipliers=("i1", 16), scale=_HALF),
        _q6_k,
    ),
    BlockType(Format("IQ4_NL", 4, 32, "float16", codebook=_IQ4_LEVELS), _layout(scale=_HALF, low=16), _q4_0),
    BlockType(
        Format("IQ4_XS", 4, 256, "float16", codebook=_IQ4_LEVELS, block=32, multiplier_bits=6),
        _layout(scale=_HALF, small_high=2, small_low=4, low=128),
        _iq4_xs,
    ),
    BlockType(Format("MXFP4", 4, 32, "float8_e8m0fnu", codebook=E2M1), _layout(scale=1, low=16), _mxfp4),
)
BLOCK_TYPES = {x.format.name: x for x in _TYPES}
FLOAT_TYPES = {"F32": scale_dtype("float32"), "F16": scale_dtype("float16"), "BF16": scale_dtype("bfloat16")}
