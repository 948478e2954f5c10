"""Our own quantised matrices, between a target's panels (see quantised.py) and the `Coded` that suits any target.

Both directions only move bits.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from tensorlift.checkpoint.coded import Coded, Format, scale_dtype
from tensorlift.plan.statics import FloatType
from tensorlift.weights.quantised import BLOCK, MOST_MULTIPLIER, QuantisedPanels

_PIECE_BYTES = 1 << 20


def rotated_format(bits: int, blocks: int) -> Format:
    """With `blocks` in a group."""
    panels = QuantisedPanels(bits, width=1, depth=0, blocks=blocks)
    plain = Format(panels.dtype, bits, panels.group_depth, "bfloat16", zero=panels.zero, is_rotated=True)
    signed_bits = MOST_MULTIPLIER.bit_length() + 1
    return plain._replace(block=BLOCK, multiplier_bits=signed_bits) if panels.has_multipliers else plain


def pack_rotated(cubes: Sequence[Coded], panels: QuantisedPanels) -> Iterator[np.ndarray]:
    """The factors, then the panels. The cubes are [experts, outputs, depth] or plain matrices, all of which stack."""
    assert cubes[0].factors is not None and all(map(cubes[0].stacks_with, cubes))
    yield np.ascontiguousarray(cubes[0].factors)
    *experts, outputs, _ = cubes[0].codes.shape
    piece = panels.width * max(1, _PIECE_BYTES // panels.bytes)
    for expert in np.ndindex(*experts):
        for start in range(0, outputs, piece):
            rows = (*expert, slice(start, start + piece))
            yield np.stack([_to_panels(cube, rows, panels) for cube in cubes], axis=1)


def from_panels(
    packed: np.ndarray, panels: QuantisedPanels, factors: np.ndarray, outputs: int, dtype: FloatType = "bfloat16"
) -> Coded:
    """One matrix or cube, from uint8 [..., panels, a panel's bytes]. `dtype` is that of the original weights."""
    groups = packed.reshape(-1, panels.groups, panels.group_bytes)

    def by_row(x: np.ndarray) -> np.ndarray:
        """From [panels, groups, n, width]."""
        rows = x.transpose(0, 3, 1, 2).reshape(*packed.shape[:-2], packed.shape[-2] * panels.width, -1)
        return np.ascontiguousarray(rows[..., :outputs, :])

    def field(start: int, end: int, dtype: type) -> np.ndarray:
        return groups[..., start:end].view(dtype).reshape(*groups.shape[:2], -1, panels.width)

    words = field(panels.codes_offset, panels.group_bytes, np.uint32)
    steps = panels.unbundled([words[:, :, n :: panels.bundle_words] for n in range(panels.bundle_words)])
    codes = by_row(np.stack(steps, axis=3).reshape(*groups.shape[:2], -1, panels.width)).view(np.uint8)
    scales = by_row(field(0, panels.multipliers_offset(0), np.uint16)).view(scale_dtype("bfloat16"))
    span = panels.multipliers_offset(0), panels.multipliers_offset(panels.blocks)
    multipliers = by_row(field(*span, np.int8)) if panels.has_multipliers else None
    form = rotated_format(panels.bits, panels.blocks)._replace(dtype=dtype)
    return Coded(form, panels.depth, codes, scales, multipliers=multipliers, factors=factors)


def _to_panels(cube: Coded, rows: tuple[int | slice, ...], panels: QuantisedPanels) -> np.ndarray:
    """As uint8 [panels, a panel's bytes]."""
    count = panels.count(len(cube.codes[rows]))

    def by_panel(x: np.ndarray, dtype: type) -> np.ndarray:
        """As [panels, groups, n, width]."""
        words: np.ndarray = np.ascontiguousarray(x[rows]).view(dtype)
        padded = np.pad(words, [(0, count * panels.width - len(words)), (0, 0)])
        return padded.reshape(count, panels.width, panels.groups, -1).transpose(0, 2, 3, 1)

    packed = np.zeros((count, panels.groups, panels.group_bytes), np.uint8)

    def write(offset: int, values: np.ndarray) -> None:
        field = np.ascontiguousarray(values).reshape(count, panels.groups, -1).view(np.uint8)
        packed[..., offset : offset + field.shape[-1]] = field

    write(0, by_panel(cube.scales, np.uint16))
    if cube.multipliers is not None:
        write(panels.multipliers_offset(0), by_panel(cube.multipliers, np.int8))
    steps = by_panel(cube.codes, np.uint32)
    words = panels.bundled([steps[:, :, n :: panels.bundle_steps] for n in range(panels.bundle_steps)])
    write(panels.codes_offset, np.stack(words, axis=3))
    return packed.reshape(count, panels.bytes)
