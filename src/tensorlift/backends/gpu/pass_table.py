"""Everything about a pass that its kernels read, as int64 in one piece of device memory and one copy.

Its sections are the segments, each row's id and owning segment, the wanted rows, and each tile's segment and first
row. The segments' page tables follow.
"""

from array import array
from collections.abc import Sequence
from itertools import accumulate

import torch

from tensorlift.backends.gpu.kernels.base import TILE_ROWS, PassSizes
from tensorlift.backends.image import PAGE_TOKENS, Image
from tensorlift.backends.protocol import SegmentWork
from tensorlift.backends.segment import SLOTS

_SECTIONS = "segments", "ids", "owners", "wanted_rows", "tiles"


def _starts(sizes: PassSizes) -> list[int]:
    """Of the sections, and of what follows. Triton would compile a kernel again for an odd one."""
    lengths = len(SLOTS) * sizes.segments, sizes.rows, sizes.rows, sizes.wanted, 2 * sizes.tiles
    return list(accumulate((length + length % 2 for length in lengths), initial=0))


class PassTable:
    def __init__(self, image: Image, device: torch.device) -> None:
        most, tables = image.max_rows, len(image.pools) * (2 + image.context // PAGE_TOKENS)
        size = _starts(PassSizes(most, most, most, most))[-1] + most * tables
        self._memory = torch.empty(size, dtype=torch.int64, device=device)

    def sections(self, sizes: PassSizes) -> dict[str, torch.Tensor]:
        return {name: self._memory[start:] for name, start in zip(_SECTIONS, _starts(sizes), strict=False)}

    def upload(self, batch: Sequence[SegmentWork]) -> PassSizes:
        tiles = [x for n, work in enumerate(batch) for top in range(0, len(work.ids), TILE_ROWS) for x in (n, top)]
        sizes = PassSizes(sum(len(x.ids) for x in batch), sum(x.wanted for x in batch), len(batch), len(tiles) // 2)
        segments, ids, owners, wanted, pages = (array("q") for _ in range(5))
        base = self._memory.data_ptr() + 8 * _starts(sizes)[-1]
        for number, work in enumerate(batch):
            addresses = list(accumulate((8 * len(x) for x in work.page_tables), initial=base + 8 * len(pages)))
            for table in (*work.page_tables, addresses[:-1]):
                pages.extend(table)
            segments.extend(work.segment._replace(first_row=len(ids), pools=addresses[-1]))
            ids.extend(work.ids)
            owners.extend([number] * len(work.ids))
            wanted.extend(range(len(ids) - work.wanted, len(ids)))
        whole = array("q")
        for section in segments, ids, owners, wanted, tiles:
            whole.extend([*section, *[0] * (len(section) % 2)])
        host = torch.frombuffer(whole + pages, dtype=torch.int64)
        self._memory[: len(host)].copy_(host.pin_memory() if self._memory.is_cuda else host, non_blocking=True)
        return sizes
