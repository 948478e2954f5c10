"""The causal convolution and the gated delta rule, and the rings that let both rewind.

A ring holds a spec's inputs for the latest positions, each at its position modulo the ring's size. A delta rule's
matrix stays at the `settled` position, and the tokens since then are replayed from the ring. Dropping those tokens
again therefore takes no work at all.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from tensorlift.backends.cpu.builder import Kernel
from tensorlift.backends.cpu.image import FREE_REWIND
from tensorlift.backends.cpu.kernels.maths import compute, exp
from tensorlift.backends.cpu.kernels.rows import Runs
from tensorlift.backends.cpu.kernels.spans import Span, spans
from tensorlift.backends.cpu.values import Float, Int, Lanes, Pointer, Variable
from tensorlift.plan.formula import Formula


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

    def emit(self, k: Kernel, count: Int, segments: Pointer, offset: Int, *sources: Pointer) -> None:
        for span in spans(k, count, segments):
            first = (span.settles - self.ring.history).max(span.position)
            for part, ((runs, size), source) in enumerate(zip(self.ring.parts, sources, strict=True)):
                for item in k.share((span.position + span.rows - first) * len(runs)):
                    position, group = first + item // len(runs), item % len(runs)
                    row = runs.at(source, span.first_row + position - span.position, group)
                    for lanes in k.vectors(size):
                        self.ring.at(span.recurrent + offset, part, position, group)[lanes] = row[lanes]


@dataclass(frozen=True)
class ConvKernel:
    """y = epilogue(Σⱼ weights [taps, channels] at j · x, operands)."""

    name: ClassVar[str] = "causal_conv"

    ring: Ring
    epilogue: Formula
    operand_strides: tuple[int, ...]

    def emit(
        self,
        k: Kernel,
        count: Int,
        segments: Pointer,
        offset: Int,
        y: Pointer,
        x: Pointer,
        weights: Pointer,
        *operands: Pointer,
    ) -> None:
        ((runs, size),), taps = self.ring.parts, self.ring.history + 1
        channels = len(runs) * size
        for span in spans(k, count, segments):
            for item in k.share(span.rows * len(runs)):
                token, group = item // len(runs), item % len(runs)
                row, left, oldest = span.first_row + token, group * size, span.position + token - (taps - 1)
                sources = [
                    self.ring.read(span.recurrent + offset, span, x, 0, oldest + tap, group) for tap in range(taps)
                ]
                for lanes in k.vectors(size):
                    total = k.vector(0.0)
                    for tap, source in enumerate(sources):
                        total = source[lanes].times_plus((weights + (tap * channels + left))[lanes], total)
                    others = [
                        (operand + (row * stride + left))[lanes]
                        for operand, stride in zip(operands, self.operand_strides, strict=True)
                    ]
                    (y + (row * channels + left))[lanes] = compute(k, self.epilogue, [total, *others])


@dataclass(frozen=True)
class DeltaKernel:
    """The plain recurrence. A slab of a head's matrix, a few vectors wide, stays in the first-level cache throughout.

    The ring's parts are k, v, g and beta. The matrices follow the ring in memory, slab by slab.
    """

    name: ClassVar[str] = "gated_delta"
    # With its two sums per vector, this many give the FMA units enough independent work.
    SLAB_VECTORS: ClassVar[int] = 4

    ring: Ring
    queries: Runs
    scale: float
    lanes: int

    @property
    def _sizes(self) -> tuple[int, int, int, int]:
        """Value heads, the key size, the value size and a slab's width."""
        (_, key_size), (values, value_size) = self.ring.parts[:2]
        return len(values), key_size, value_size, min(self.SLAB_VECTORS, -(-value_size // self.lanes)) * self.lanes

    @property
    def matrix_floats(self) -> int:
        heads, key_size, value_size, width = self._sizes
        return heads * key_size * -(-value_size // width) * width

    def emit(
        self,
        k: Kernel,
        count: Int,
        segments: Pointer,
        ring_at: Int,
        matrices_at: Int,
        y: Pointer,
        q: Pointer,
        *sources: Pointer,
    ) -> None:
        heads, key_size, value_size, width = self._sizes
        slabs, group = -(-value_size // width), heads // len(self.queries)
        unsettled = k.scratch("float32", key_size * width)
        for span in spans(k, count, segments):
            for item in k.balance(heads * slabs):
                head, left = item // slabs, item % slabs * width
                kept = span.recurrent + (matrices_at + item * (key_size * width))
                columns = [
                    k.first_lanes(left + start, value_size - left - start)
                    if value_size % width
                    else Lanes(left + start)
                    for start in range(0, width, k.lanes)
                ]
                for position in k.range(span.settled, span.position + span.rows):
                    key, value, g, beta = (
                        self.ring.read(
                            span.recurrent + ring_at, span, source, part, position, head if part else head // group
                        )
                        for part, source in enumerate(sources)
                    )
                    # A replayed token has no query any more, and its output is dropped.
                    row = span.first_row + (position - span.position).max(0)
                    before, after = ((position + step <= span.settles).select(kept, unsettled) for step in (0, 1))
                    query = self.queries.at(q, row, head // group)
                    outputs = self._step(
                        k, before, after, query, key, [value[lanes] for lanes in columns], g[0], beta[0]
                    )
                    with k.when(position >= span.position):
                        for lanes, output in zip(columns, outputs, strict=True):
                            (y + (row * heads + head) * value_size)[lanes] = output * self.scale

    def _step(
        self,
        k: Kernel,
        before: Pointer,
        after: Pointer,
        query: Pointer,
        key: Pointer,
        values: list[Float],
        g: Float,
        beta: Float,
    ) -> list[Float]:
        _, key_size, _, width = self._sizes
        decay = exp(g)

        def sums(weights: Pointer, term: Callable[[Int, int, Lanes], Float]) -> list[Float]:
            """Σ over the slab's rows of weight·term. Even and odd rows have their own sums, to hide latency."""
            totals = [[Variable(k.vector(0.0)) for _ in values] for _ in range(2)]

            def add(row: Int, into: list[Variable[Float]]) -> None:
                for vector, total in enumerate(into):
                    total.value = term(row, vector, Lanes(row * width + vector * k.lanes)).times_plus(
                        weights[row], total.value
                    )

            for row in k.range(0, key_size - 1, 2):
                add(row, totals[0])
                add(row + 1, totals[1])
            if key_size % 2:
                add(k.index(key_size - 1), totals[0])
            return [even.value + odd.value for even, odd in zip(*totals, strict=True)]

        recalled = sums(key, lambda row, vector, lanes: before[lanes])
        errors = [(value - known * decay) * beta for value, known in zip(values, recalled, strict=True)]

        def updated(row: Int, vector: int, lanes: Lanes) -> Float:
            after[lanes] = element = errors[vector].times_plus(key[row], before[lanes] * decay)
            return element

        return sums(query, updated)
