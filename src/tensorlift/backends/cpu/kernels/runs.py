"""How kernels find a view's elements in a buffer."""

from dataclasses import dataclass

from tensorlift.backends.cpu.values import Int, Pointer


@dataclass(frozen=True)
class Runs:
    """Where a buffer's groups of contiguous elements start, within rows that lie `stride` apart."""

    stride: int
    starts: tuple[int, ...]

    def __len__(self) -> int:
        return len(self.starts)

    def at(self, base: Pointer, row: Int, group: Int) -> Pointer:
        return base + (row * self.stride + base.k.pick(self.starts, group))
