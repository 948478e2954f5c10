"""The rings that let a convolution and a delta rule rewind.

A ring holds a spec's inputs for the latest positions, each at its position modulo the ring's size. A delta rule's
matrix stays at the `settled` position, and the tokens since then are replayed from the ring. Dropping those tokens
again therefore takes no work at all.
"""

from dataclasses import dataclass
from typing import ClassVar

from tensorlift.backends.cpu.builder import Kernel
from tensorlift.backends.cpu.kernels.runs import Runs
from tensorlift.backends.cpu.kernels.spans import Span, spans
from tensorlift.backends.cpu.values import Int, Pointer
from tensorlift.backends.image import FREE_REWIND


@dataclass(frozen=True)
class Ring:
    """A slot holds, one after another, each part's groups of `size` floats. `history` slots precede `settled`."""

    parts: tuple[tuple[Runs, int], ...]
    history: int

    @property
    def slots(self) -> int:
        return FREE_REWIND + self.history

    @property
    def floats(self) -> int:
        return self.slots * self._start(len(self.parts))

    def _start(self, part: int) -> int:
        return sum(len(runs) * size for runs, size in self.parts[:part])

    def at(self, memory: Pointer, part: int, position: Int, group: Int) -> Pointer:
        slot = (position + self.slots) % self.slots  # Positions before the start hold the ring's first zeros.
        return memory + (slot * self._start(len(self.parts)) + self._start(part) + group * self.parts[part][1])

    def read(self, memory: Pointer, span: Span, source: Pointer, part: int, position: Int, group: Int) -> Pointer:
        """From this pass's rows if the position is among them, and otherwise from the ring."""
        fresh = self.parts[part][0].at(source, span.first_row + position - span.position, group)
        return (position >= span.position).select(fresh, self.at(memory, part, position, group))


@dataclass(frozen=True)
class RememberKernel:
    """Adds a pass's inputs to a ring, once every thread has finished reading it."""

    name: ClassVar[str] = "remember"

    ring: Ring

    def emit(
        self, k: Kernel, segment_count: Int, segments: Pointer, ring_offset: Int, sources: tuple[Pointer, ...]
    ) -> None:
        for span in spans(k, segment_count, segments):
            end = span.position + span.previews.select(0, span.rows)
            first = (span.settles - self.ring.history).max(span.position)
            for part, ((runs, size), source) in enumerate(zip(self.ring.parts, sources, strict=True)):
                for item in k.share((end - first) * len(runs)):
                    position, group = first + item // len(runs), item % len(runs)
                    row = runs.at(source, span.first_row + position - span.position, group)
                    for lanes in k.vectors(size):
                        self.ring.at(span.recurrent + ring_offset, part, position, group)[lanes] = row[lanes]
