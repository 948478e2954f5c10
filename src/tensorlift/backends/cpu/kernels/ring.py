"""The rings that let a convolution and a delta rule rewind.

A ring holds a spec's inputs for the latest positions, each at its position modulo the ring's size. A delta rule's
matrix stays at the `state_pos_in` position, and the tokens since then are replayed from the ring. Dropping those tokens
again therefore takes no work at all.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import takewhile
from typing import ClassVar

from tensorlift.backends.cpu.builder import Kernel
from tensorlift.backends.cpu.kernels.runs import Runs
from tensorlift.backends.cpu.kernels.spans import Span, spans
from tensorlift.backends.cpu.values import Int, Pointer
from tensorlift.backends.image import FREE_REWIND


@dataclass(frozen=True)
class Ring:
    """A slot holds the groups of one named part after another. `history` slots precede `state_pos_in`."""

    parts: tuple[tuple[str, Runs], ...]
    history: int

    @staticmethod
    def of(history: int, **parts: Runs) -> "Ring":
        return Ring(tuple(parts.items()), history)

    def __getitem__(self, part: str) -> Runs:
        return dict(self.parts)[part]

    @property
    def slots(self) -> int:
        return FREE_REWIND + self.history

    @property
    def floats(self) -> int:
        return self.slots * self._start()

    def _start(self, part: str | None = None) -> int:
        """Within a slot. By default, its end."""
        return sum(len(runs) * runs.size for _, runs in takewhile(lambda named: named[0] != part, self.parts))

    def at(self, memory: Pointer, part: str, position: Int, group: Int) -> Pointer:
        slot = (position + self.slots) % self.slots  # Positions before the start hold the ring's first zeros.
        return memory + (slot * self._start() + self._start(part) + group * self[part].size)

    def read(self, memory: Pointer, span: Span, source: Pointer, part: str, position: Int, group: Int) -> Pointer:
        """From this pass's rows if the position is among them, and otherwise from the ring."""
        fresh = self[part].at(source, span.first_row + position - span.position, group)
        return (position >= span.position).select(fresh, self.at(memory, part, position, group))


@dataclass(frozen=True)
class RememberKernel:
    """Adds a pass's inputs to a ring, once every thread has finished reading it."""

    name: ClassVar[str] = "remember"

    ring: Ring

    def emit(self, k: Kernel, segments: Pointer, ring_offset: Int, sources: Mapping[str, Pointer]) -> None:
        for span in spans(k, segments):
            end = span.position + span.previews.select(0, span.rows)
            first = (span.state_pos_out - self.ring.history).max(span.position)
            for part, runs in self.ring.parts:
                for item in k.share((end - first) * len(runs)):
                    position, group = first + item // len(runs), item % len(runs)
                    row = runs.at(sources[part], span.first_row + position - span.position, group)
                    for lanes in k.vectors(runs.size):
                        self.ring.at(span.recurrent + ring_offset, part, position, group)[lanes] = row[lanes]
