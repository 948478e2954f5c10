"""How kernels find a view's elements in a buffer."""

from dataclasses import dataclass

from tensorlift.backends.cpu.values import Int, Pointer
from tensorlift.plan.views import View


@dataclass(frozen=True)
class Runs:
    """Where a buffer's groups of `size` contiguous elements start, within rows that lie `stride` apart."""

    stride: int
    starts: tuple[int, ...]
    size: int

    @staticmethod
    def of(view: View, size: int | None = None) -> "Runs":
        """By default, the groups lie along the view's last axis."""
        size = size or view.shape[-1]
        starts = view.runs(size)
        assert starts is not None
        return Runs(view.stride, starts, size)

    def __len__(self) -> int:
        return len(self.starts)

    def at(self, base: Pointer, row: Int, group: Int) -> Pointer:
        return base + (row * self.stride + base.k.pick(self.starts, group))
