"""Gives each layer its place in a sequence's state, on any backend."""

from tensorlift.arithmetic import round_up
from tensorlift.backends.image import Argument, Pool


class StateLayout:
    def __init__(self, line_bytes: int) -> None:
        self._line_bytes = line_bytes
        self._page_bytes: dict[int | None, int] = {}
        self.recurrent_bytes = 0

    @property
    def pools(self) -> tuple[Pool, ...]:
        return tuple(Pool(reach, size) for reach, size in self._page_bytes.items())

    def pool(self, reach: int | None) -> int:
        """The number of the pool for layers that look back this far."""
        self._page_bytes.setdefault(reach, 0)
        return list(self._page_bytes).index(reach)

    def reserve_in_pages(self, reach: int | None, size: int) -> Argument:
        """An offset in bytes into each of that pool's pages."""
        offset = self._page_bytes.get(reach, 0)
        self._page_bytes[reach] = offset + size
        return Argument("integer", offset)

    def reserve_recurrent(self, floats: int) -> Argument:
        """An offset in floats, on a cache line of its own."""
        offset = self.recurrent_bytes // 4
        self.recurrent_bytes += round_up(4 * floats, self._line_bytes)
        return Argument("integer", offset)
