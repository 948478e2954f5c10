"""Everything about a pass that its kernels read, in one piece of device memory and one copy.

Its sections are the segments, each row's id, position and owning segment, the wanted rows, and each tile's segment
and first row. The segments' page tables follow. Ids and positions are int32, and all else is int64.
"""

from array import array
from itertools import accumulate

import torch

from tensorlift.backends.gpu.kernels.base import TILE_ROWS, PassSizes
from tensorlift.backends.image import PAGE_TOKENS, Image
from tensorlift.backends.protocol import Pass
from tensorlift.backends.segment import SLOTS

_SECTIONS = "segments", "ids", "positions", "owners", "wanted_rows", "tiles"


def _starts(sizes: PassSizes) -> list[int]:
    """Of the sections, and of what follows. Triton would compile a kernel again for an odd one."""
    lengths = len(SLOTS) * sizes.segments, sizes.rows, sizes.rows, sizes.rows, sizes.wanted, 2 * sizes.tiles
    return list(accumulate((length + length % 2 for length in lengths), initial=0))


class PassTable:
    def __init__(self, image: Image, device: torch.device) -> None:
        most, tables = image.max_rows, len(image.pools) * (2 + image.context // PAGE_TOKENS)
        size = _starts(PassSizes(most, most, most, most))[-1] + most * tables
        self._memory = torch.empty(size, dtype=torch.int64, device=device)

    def sections(self, sizes: PassSizes) -> dict[str, torch.Tensor]:
        return {name: self._memory[start:] for name, start in zip(_SECTIONS, _starts(sizes), strict=False)}

    def upload(self, batch: Pass) -> PassSizes:
        tiles = [x for n, own in enumerate(batch.segments) for top in range(0, own.rows, TILE_ROWS) for x in (n, top)]
        sizes = PassSizes(len(batch.ids), len(batch.wanted_rows), len(batch.segments), len(tiles) // 2)
        segments, owners, pages = (array("q") for _ in range(3))
        starts = _starts(sizes)
        base = self._memory.data_ptr() + 8 * starts[-1]
        for number, (segment, tables) in enumerate(zip(batch.segments, batch.page_tables, strict=True)):
            addresses = list(accumulate((8 * len(x) for x in tables), initial=base + 8 * len(pages)))
            for table in (*tables, addresses[:-1]):
                pages.extend(table)
            segments.extend(segment._replace(pools=addresses[-1]))
            owners.extend([number] * segment.rows)
        sections = segments, batch.ids, batch.positions, owners, batch.wanted_rows, array("q", tiles), pages
        whole = bytearray()
        for start, section in zip(starts, sections, strict=True):
            whole += bytes(8 * start - len(whole)) + section.tobytes()
        host = torch.frombuffer(whole, dtype=torch.int64)
        self._memory[: len(host)].copy_(host.pin_memory() if self._memory.is_cuda else host, non_blocking=True)
        return sizes
