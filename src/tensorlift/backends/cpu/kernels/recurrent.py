"""The causal convolution and the gated delta rule, and the rings that let both rewind.

A ring holds a spec's inputs for the latest positions, each at its position modulo the ring's size. A delta rule's
matrix stays at the `settled` position, and the tokens since then are replayed from the ring. Dropping those tokens
again therefore takes no work at all.
"""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar, NamedTuple

from tensorlift.backends.cpu.builder import Kernel
from tensorlift.backends.cpu.image import FREE_REWIND
from tensorlift.backends.cpu.kernels.maths import compute, exp
from tensorlift.backends.cpu.kernels.rows import Runs
from tensorlift.backends.cpu.kernels.spans import Span, spans
from tensorlift.backends.cpu.kernels.tile import STREAM_AHEAD_BYTES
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
                    (sources[-1] + (runs.stride + lanes.start)).prefetch(level=2)
                    total = k.vector(0.0)
                    for tap, source in enumerate(sources):
                        total = source[lanes].times_plus((weights + (tap * channels + left))[lanes], total)
                    others = [
                        (operand + (row * stride + left))[lanes]
                        for operand, stride in zip(operands, self.operand_strides, strict=True)
                    ]
                    (y + (row * channels + left))[lanes] = compute(k, self.epilogue, [total, *others])


class _Token(NamedTuple):
    query: Pointer
    key: Pointer
    value: Pointer
    g: Pointer
    beta: Pointer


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
        slabs = -(-value_size // width)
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
                end = span.position + span.rows
                inputs = partial(self._inputs, span, span.recurrent + ring_at, q, sources, head)
                recalled = self._recall(k, kept, inputs(span.settled).key, len(columns))
                for position in k.range(span.settled, end):
                    token, following, coming = (inputs((position + step).min(end - 1)) for step in range(3))
                    for source, size in zip(coming, (key_size, key_size, value_size, 1, 1), strict=True):
                        source.prefetch_all(size)
                    decay, beta = exp(token.g[0]), token.beta[0]
                    errors = [
                        (token.value[at] - x.value * decay) * beta for at, x in zip(columns, recalled, strict=True)
                    ]
                    before, after = ((position + step <= span.settles).select(kept, unsettled) for step in (0, 1))
                    outputs = [Variable(k.vector(0.0)) for _ in columns]
                    for total in recalled:
                        total.value = k.vector(0.0)
                    # One sweep updates the slab, and applies it to this query and to the next key.
                    for row in k.range(key_size):
                        key, query, next_key = token.key[row], token.query[row], following.key[row]
                        for vector, error in enumerate(errors):
                            lanes = Lanes(row * width + vector * k.lanes)
                            after[lanes] = element = error.times_plus(key, before[lanes] * decay)
                            outputs[vector].value = element.times_plus(query, outputs[vector].value)
                            recalled[vector].value = element.times_plus(next_key, recalled[vector].value)
                    with k.when(position >= span.position):
                        target = y + ((span.first_row + position - span.position) * heads + head) * value_size
                        for lanes, output in zip(columns, outputs, strict=True):
                            target[lanes] = output.value * self.scale

    def _inputs(
        self, span: Span, ring: Pointer, q: Pointer, sources: tuple[Pointer, ...], head: Int, position: Int
    ) -> _Token:
        """A replayed token has no query any more, and its output is dropped."""
        key_head = head // (self._sizes[0] // len(self.queries))
        remembered = (
            self.ring.read(ring, span, source, part, position, head if part else key_head)
            for part, source in enumerate(sources)
        )
        return _Token(self.queries.at(q, span.first_row + (position - span.position).max(0), key_head), *remembered)

    def _recall(self, k: Kernel, slab: Pointer, key: Pointer, vectors: int) -> list[Variable[Float]]:
        """key·slab for a pass's first token, summed as a sweep would."""
        totals = [Variable(k.vector(0.0)) for _ in range(vectors)]
        for row in k.range(self._sizes[1]):
            elements = slab + row * (vectors * k.lanes)
            (elements + STREAM_AHEAD_BYTES // 4).prefetch_all(vectors * k.lanes)
            for total, lanes in zip(totals, k.whole_vectors(vectors * k.lanes), strict=True):
                total.value = elements[lanes].times_plus(key[row], total.value)
        return totals
