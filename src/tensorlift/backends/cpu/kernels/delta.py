"""The gated delta rule."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from tensorlift.arithmetic import ceil_div, round_up
from tensorlift.backends.cpu.builder import Kernel
from tensorlift.backends.cpu.kernels.maths import exp
from tensorlift.backends.cpu.kernels.preview import BlockMixer, Token
from tensorlift.backends.cpu.kernels.ring import Ring
from tensorlift.backends.cpu.kernels.runs import Runs
from tensorlift.backends.cpu.kernels.spans import Span, spans
from tensorlift.backends.cpu.values import Float, Int, Lanes, Pointer, Variable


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
    decay_history: bool = True

    @property
    def _sizes(self) -> tuple[int, int, int, int]:
        """Value heads, the key size, the value size and a slab's width."""
        keys, values = self.ring["k"], self.ring["v"]
        vectors = min(self.SLAB_VECTORS, ceil_div(values.size, self.lanes))
        return len(values), keys.size, values.size, vectors * self.lanes

    @property
    def matrix_floats(self) -> int:
        heads, key_size, value_size, width = self._sizes
        return heads * key_size * round_up(value_size, width)

    def emit(
        self,
        k: Kernel,
        segments: Pointer,
        ring_offset: Int,
        matrices_offset: Int,
        y: Pointer,
        q: Pointer,
        sources: Mapping[str, Pointer],
        preview_weights: Mapping[str, Pointer],
    ) -> None:
        """`sources` hold the ring's parts for the rows of this pass."""
        heads, key_size, value_size, width = self._sizes
        slabs = ceil_div(value_size, width)
        unsettled = k.scratch("float32", key_size * width)
        mixer = BlockMixer(k, key_size, width, self.scale, self.decay_history) if preview_weights else None
        for span in spans(k, segments):
            weighed = Variable(k.index(-1))
            for item in k.balance(heads * slabs):
                head, left = item // slabs, item % slabs * width
                kept = span.recurrent + (matrices_offset + item * (key_size * width))
                starts = [left + start for start in range(0, width, k.lanes)]
                columns = [k.first_lanes(x, value_size - x) if value_size % width else Lanes(x) for x in starts]
                inputs = partial(self._inputs, span, span.recurrent + ring_offset, q, sources, head)
                outputs = partial(self._outputs, span, y, head)
                self._advance(k, span, inputs, kept, unsettled, columns, outputs)
                if mixer:
                    with k.when(span.previews):
                        token = partial(self._of_row, span, q, sources, head)
                        with k.when(head.differs(weighed.value)):
                            weighed.value = head
                            mixer.weigh(span.rows, token, **{name: x[head] for name, x in preview_weights.items()})
                        slab = span.state_pos_in.equals(span.position).select(kept, unsettled)
                        mixer.mix(span.rows, token, slab, columns, outputs)

    def _advance(
        self,
        k: Kernel,
        span: Span,
        inputs: Callable[[Int], Token],
        kept: Pointer,
        unsettled: Pointer,
        columns: list[Lanes],
        y: Callable[[Int], Pointer],
    ) -> None:
        """Takes a slab through the tokens that it lags behind, and through the pass's unless they are a preview."""
        _, key_size, value_size, width = self._sizes
        end = span.position + span.previews.select(0, span.rows)
        recalled = self._recall(k, kept, inputs(span.state_pos_in).k, len(columns))
        for position in k.range(span.state_pos_in, end):
            token, following, coming = (inputs((position + step).min(end - 1)) for step in range(3))
            for source, size in zip(coming, (key_size, key_size, value_size, 1, 1), strict=True):
                source.prefetch_all(size)
            decay, beta = exp(token.g[0]), token.beta[0]
            errors = [(token.v[at] - x.value * decay) * beta for at, x in zip(columns, recalled, strict=True)]
            before, after = ((position + step <= span.state_pos_out).select(kept, unsettled) for step in (0, 1))
            outputs = [Variable(k.vector(0.0)) for _ in columns]
            for total in recalled:
                total.value = k.vector(0.0)
            # One sweep updates the slab, and applies it to this query and to the next key.
            for row in k.range(key_size):
                key, query, next_key = token.k[row], token.q[row], following.k[row]
                for vector, error in enumerate(errors):
                    lanes = Lanes(row * width + vector * k.lanes)
                    after[lanes] = element = error.fma(key, before[lanes] * decay)
                    outputs[vector].value = element.fma(query, outputs[vector].value)
                    recalled[vector].value = element.fma(next_key, recalled[vector].value)
            with k.when(position >= span.position):
                for lanes, output in zip(columns, outputs, strict=True):
                    y(position - span.position)[lanes] = output.value * self.scale

    def _outputs(self, span: Span, y: Pointer, head: Int, row: Int) -> Pointer:
        heads, _, value_size, _ = self._sizes
        return y + ((span.first_row + row) * heads + head) * value_size

    def _of_row(self, span: Span, q: Pointer, sources: Mapping[str, Pointer], head: Int, row: Int) -> Token:
        row += span.first_row
        parts = {part: runs.at(sources[part], row, self._group(runs, head)) for part, runs in self.ring.parts}
        return Token(self.queries.at(q, row, self._group(self.queries, head)), **parts)

    def _inputs(
        self, span: Span, ring: Pointer, q: Pointer, sources: Mapping[str, Pointer], head: Int, position: Int
    ) -> Token:
        """A replayed token has no query any more, and its output is dropped."""
        row = span.first_row + (position - span.position).max(0)
        parts = {
            part: self.ring.read(ring, span, sources[part], part, position, self._group(runs, head))
            for part, runs in self.ring.parts
        }
        return Token(self.queries.at(q, row, self._group(self.queries, head)), **parts)

    def _group(self, runs: Runs, head: Int) -> Int:
        """Several value heads may share a key head."""
        return head // (len(self.ring["v"]) // len(runs))

    def _recall(self, k: Kernel, slab: Pointer, key: Pointer, vectors: int) -> list[Variable[Float]]:
        """key·slab for a pass's first token, summed as a sweep would."""
        totals = [Variable(k.vector(0.0)) for _ in range(vectors)]
        for row in k.range(self._sizes[1]):
            elements = slab + row * (vectors * k.lanes)
            (elements + k.target.stream_ahead_bytes // 4).prefetch_all(vectors * k.lanes)
            for total, lanes in zip(totals, k.whole_vectors(vectors * k.lanes), strict=True):
                total.value = elements[lanes].fma(key[row], total.value)
        return totals
