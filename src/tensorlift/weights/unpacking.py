"""From packed panels back to the matrices that were packed, bit for bit."""

import math
from typing import Any

import numpy as np

from tensorlift.arithmetic import ceil_div
from tensorlift.checkpoint.coded import Coded, scale_dtype
from tensorlift.plan.statics import BFLOAT16, Stored
from tensorlift.weights.coded_panels import CodedPanels
from tensorlift.weights.packing import Panels
from tensorlift.weights.quantised import QuantisedPanels
from tensorlift.weights.rotated import from_panels
from tensorlift.weights.store import Forms, Placed


def unpacked(matrices: np.ndarray, place: Placed, count: int, forms: Forms) -> list[Stored]:
    """The `count` cubes [experts, outputs, depth] of one stack, from the bytes of all stacks."""
    panels, stored = place.panels(forms), matrices[place.offset :]
    header, shape = np.array(stored[: panels.header_bytes]), (place.experts, panels.count(place.outputs), count, -1)
    packed = stored[len(header) :][: math.prod(shape[:-1]) * panels.bytes].reshape(shape)
    parts = [packed[:, :, number] for number in range(count)]
    if isinstance(panels, Panels):
        return [_floats(part, panels)[:, : place.outputs] for part in parts]
    if isinstance(panels, QuantisedPanels):
        return [from_panels(part, panels, header.view(np.float32), place.outputs, place.dtype) for part in parts]
    return [_coded(part, panels, header).rearranged(lambda x: x[:, : place.outputs]) for part in parts]


def _floats(packed: np.ndarray, panels: Panels) -> np.ndarray:
    lanes = packed.view(np.uint16 if panels.dtype == "float16" else np.uint32)
    by_output = lanes.reshape(*packed.shape[:2], panels.steps, panels.width).swapaxes(-1, -2)
    rows = np.ascontiguousarray(by_output).reshape(len(packed), -1, panels.steps)
    return rows.view(BFLOAT16 if panels.dtype == "bfloat16" else panels.dtype)[..., : panels.depth]


def _coded(packed: np.ndarray, panels: CodedPanels, header: np.ndarray) -> Coded:
    form, depth, rows = panels.format, panels.depth, (len(packed), packed.shape[1] * panels.width)
    groups = packed[..., : panels.row_scales_offset].reshape(*packed.shape[:2], panels.groups, panels.group_bytes)

    def field(name: str, dtype: Any) -> np.ndarray:
        place = groups[..., panels.offset(name) :][..., : panels.width * panels.fields[name]].view(dtype)
        by_output = place.reshape(*groups.shape[:3], -1, panels.width).transpose(0, 1, 4, 2, 3)
        return np.ascontiguousarray(by_output).reshape(*rows, -1)

    if panels.is_fp8:
        codes = field("plane8", np.uint16).view(np.uint8)
    else:
        codes = np.zeros((*rows, panels.groups * panels.group_depth), np.uint8)
        for plane in panels.planes:
            words, steps = field(plane.field, np.uint32), codes.view(np.uint32)
            for number in range(plane.steps_per_word):
                bits = (words >> plane.bits * number) & plane.mask
                steps[..., number :: plane.steps_per_word] |= bits << plane.shift
    # A wide group was cut up, and each part has its scale.
    firsts = np.arange(0, depth, form.group) // panels.group_depth
    types = dict(scales=scale_dtype(form.scale_type), offsets=scale_dtype(form.scale_type), zeros=np.uint8)
    arrays: dict[str, Any] = {name: field(name, types[name])[..., firsts] for name in types if name in panels.fields}
    if form.block:
        by_block = [field(name, np.uint8) for name in ("multipliers", "minima") if name in panels.fields]
        by_block = [by_block[0] & 0xF, by_block[0] >> 4] if panels.minima_share_bytes else by_block
        by_block[0] = by_block[0].view(np.int8)
        arrays |= zip(
            ("multipliers", "minima"), (x[..., : ceil_div(depth, form.block)] for x in by_block), strict=False
        )
    if form.has_row_scales:
        arrays["row_scales"] = packed[..., panels.row_scales_offset :].view(np.float32).reshape(*rows, 1)
    if form.has_order:
        arrays["order"] = header.view(np.int32)[:depth]
    return Coded(form, depth, codes[..., :depth], **arrays)
