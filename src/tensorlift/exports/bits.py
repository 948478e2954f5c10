"""Small integers at their own size.

An array is flattened and cut into runs of eight. A run of b-bit integers is one little-endian number of b bytes, with
its first integer in the lowest bits. The packed array is [runs, b], and is signed if the integers are.
"""

import numpy as np

from tensorlift.arithmetic import ceil_div

_RUN = 8
# Each stage joins the halves of lanes twice this wide.
_HALVES = {8: 0x00FF00FF00FF00FF, 16: 0x0000FFFF0000FFFF, 32: 0x00000000FFFFFFFF}
_EACH_BYTE = 0x0101010101010101


def pack_bits(values: np.ndarray) -> np.ndarray:
    """Of uint8 or int8, in the fewest bits that hold them all."""
    largest = max(int(values.max()), ~int(values.min()))
    bits = max(1, largest.bit_length() + (values.dtype == np.int8))
    runs = np.pad(values.ravel(), (0, -values.size % _RUN)).view("<u8")
    runs &= _EACH_BYTE * ((1 << bits) - 1)
    for half, low in _HALVES.items():
        runs = (runs & low) | ((runs >> half & low) << (half // 8 * bits))
    return np.ascontiguousarray(runs.view(values.dtype).reshape(-1, _RUN)[:, :bits])


def is_packed(shape: tuple[int, ...], count: int) -> bool:
    """Whether an array of this shape holds so many integers."""
    return len(shape) == 2 and shape[0] == ceil_div(count, _RUN) and 1 <= shape[1] <= 8


def unpack_bits(packed: np.ndarray, count: int) -> np.ndarray:
    bits = packed.shape[1]
    runs = np.pad(packed, [(0, 0), (0, _RUN - bits)]).view("<u8").ravel()
    for half, low in reversed(_HALVES.items()):
        used = half // 8 * bits
        mask = low // ((1 << half) - 1) * ((1 << used) - 1)
        runs = (runs & mask) | ((runs >> used & mask) << half)
    values, spare = runs.view(packed.dtype)[:count], 8 - bits
    return values << spare >> spare if packed.dtype == np.int8 else values
