"""The gated delta rule, a chunk of tokens at a time, so that nearly all of its work is matrix products.

Within a chunk that starts from the state S, with L[i, j] the decay from after token j to after token i, and γ[i] the
decay from the chunk's start:

    A = K·Kᵀ ⊙ L below the diagonal      e[i] = v[i] − γ[i]·Sᵀk[i] − Σⱼ A[i, j]·u[j]      u[i] = β[i]·e[i]
    P = Q·Kᵀ ⊙ L                         y = scale·(γ ⊙ Q·S + P·U)                        S ← γ[−1]·S + Kᵀ(L[−1] ⊙ U)

Decays are running products of factors, never quotients, so nothing overflows however steep they are.
"""

from collections.abc import Iterator

from tensorlift.arithmetic import round_up
from tensorlift.backends.cpu.builder import Kernel
from tensorlift.backends.cpu.kernels.maths import exp
from tensorlift.backends.cpu.kernels.matrices import TILE_ROWS, Factors, dot, products, row_product, transpose
from tensorlift.backends.cpu.matrix import Matrix
from tensorlift.backends.cpu.ops.arrays import Array
from tensorlift.backends.cpu.values import I32, Bool, Float, Int, Lanes, Pointer, Variable
from tensorlift.backends.op_records import L2_EPS, DeltaOperands, DeltaShape

# The products within a chunk grow with this, and the passes over the state shrink.
CHUNK = 32
# A decay below this counts as zero. Its products would be subnormal, which some CPUs take a hundred times longer over.
_NEGLIGIBLE = 2.0**-64


def gated_delta(
    k: Kernel, shape: DeltaShape, y: Array, final: Array | None, scale: Float, operands: DeltaOperands[Array]
) -> None:
    chunk = Chunk(k, shape, operands)
    outputs = Matrix.scratch(k, CHUNK, chunk.values_wide)
    for _ in chunk.heads():
        chunk.load_state(chunk.state, operands.initial_state)
        for number in k.range(chunk.count):
            chunk.load(number, coming=1)
            chunk.load_queries()
            chunk.solve()
            recalled = Factors(chunk.queries, chunk.state, shape.key_size)
            for row, lanes, total in products(k, chunk.rows, chunk.values_wide, recalled):
                outputs.row(row)[lanes] = total * chunk.from_start[row]
            attended = Factors(chunk.scores, chunk.updates, chunk.rows, triangle="lower")
            for row, lanes, total in products(k, chunk.rows, chunk.values_wide, attended):
                outputs.row(row)[lanes] = (outputs.row(row)[lanes] + total) * scale
            chunk.store(y, outputs, shape.value_size)
            chunk.advance()
        chunk.store_state(final, chunk.state)


class Chunk:
    """One value head's chunk, in a thread's own memory. Rows and columns are padded with zeros."""

    sequence: Int
    head: Int
    count: Int
    tokens: Int
    rows: Int
    _batch: Int
    _start: Int
    _end: Int

    def __init__(self, k: Kernel, shape: DeltaShape, operands: DeltaOperands[Array]) -> None:
        self._k, self.shape, self.operands = k, shape, operands
        self.keys_wide, self.values_wide = round_up(shape.key_size, k.lanes), round_up(shape.value_size, k.lanes)
        self.state = Matrix.scratch(k, self.keys_wide, self.values_wide)
        self.queries, self.keys = (Matrix.scratch(k, CHUNK, self.keys_wide) for _ in range(2))
        self.errors, self.updates = (Matrix.scratch(k, CHUNK, self.values_wide) for _ in range(2))
        self._keys_by_column = Matrix.scratch(k, self.keys_wide, CHUNK)
        # L, A and P.
        self.decays, self.overlaps, self.scores = (Matrix.scratch(k, CHUNK, CHUNK) for _ in range(3))
        self.from_start, self.betas, self.query_scales, self.key_scales = (
            k.scratch("float32", CHUNK) for _ in range(4)
        )

    def heads(self) -> Iterator[None]:
        """This thread's part of all sequences' value heads."""
        (batch, tokens, heads), bounds = self.operands.g.shape, self.operands.cu_seqlens
        for item in self._k.balance((bounds.shape[0] - 1 if bounds else batch) * heads):
            self.sequence, self.head = item // heads, item % heads
            self._key_head = self.head // (heads // self.operands.k.shape[2])
            zero = self._k.index(0)
            self._batch, self._start, self._end = (
                (zero, bounds.at(self.sequence)[0], bounds.at(self.sequence + 1)[0])
                if bounds
                else (self.sequence, zero, tokens)
            )
            self.count = (self._end - self._start).ceil_div(CHUNK)
            yield

    def at(self, array: Array, row: Int, head: Int | None = None) -> Pointer:
        return array.at(self._batch, self._first + row, self.head if head is None else head)

    @property
    def to_end(self) -> Pointer:
        return self.decays.row(self.tokens - 1)

    @property
    def whole_decay(self) -> Float:
        return self.from_start[self.tokens - 1]

    def load(self, number: Int, coming: int) -> None:
        """Reads a chunk's keys and gates, and forms L and A. The chunk that is `coming` from here is prefetched."""
        k, self._coming = self._k, coming * CHUNK
        self._first = self._start + number * CHUNK
        self.tokens = (self._end - self._first).min(CHUNK)
        self.rows = round_up(self.tokens, TILE_ROWS)
        self._load_directions(self.keys, self.key_scales, self.operands.k)
        transpose(k, self._keys_by_column, self.keys, CHUNK, self.keys_wide)
        self._load_gates()
        overlaps = Factors(self.keys, self._keys_by_column, self.shape.key_size)
        for row, lanes, total in products(k, self.rows, CHUNK, overlaps):
            self.overlaps.row(row)[lanes] = self.before(row, lanes).select(total * self.decays.row(row)[lanes], 0.0)

    def load_queries(self) -> None:
        self._load_directions(self.queries, self.query_scales, self.operands.q)
        scores = Factors(self.queries, self._keys_by_column, self.shape.key_size)
        for row, lanes, total in products(self._k, self.rows, CHUNK, scores):
            self.scores.row(row)[lanes] = self.before(row + 1, lanes).select(total * self.decays.row(row)[lanes], 0.0)

    def before(self, row: Int, lanes: Lanes) -> Bool:
        """Which of these columns are those of earlier tokens than the row's."""
        return self._k.lane_numbers() < (row - lanes.start).resized(I32)

    def _load_gates(self) -> None:
        k, columns = self._k, self._k.whole_vectors(CHUNK)
        for lanes in columns:
            self.from_start[lanes] = self.betas[lanes] = 0.0
        for row in k.range(self.tokens):
            self.from_start[row], self.betas[row] = (self.at(x, row)[0] for x in (self.operands.g, self.operands.beta))
            for array in (self.operands.g, self.operands.beta):
                self.at(array, row + self._coming).prefetch(level=2)
        for lanes in columns:
            self.from_start[lanes] = exp(self.from_start[lanes])
        since_start, since = Variable(k.scalar(1.0)), [Variable(k.vector(0.0)) for _ in columns]
        for row in k.range(self.rows):
            factor = self.from_start[row]
            self.from_start[row] = since_start.value = _flushed(since_start.value * factor)
            for lanes, decay in zip(columns, since, strict=True):
                own = self.before(row + 1, lanes).to_float()
                decay.value = self.before(row, lanes).select(_flushed(decay.value * factor), own)
                self.decays.row(row)[lanes] = decay.value

    def _load_directions(self, target: Matrix, scales: Pointer, source: Array) -> None:
        k, size = self._k, self.shape.key_size
        self.load_rows(target, source, size, self._key_head)
        for row in k.range(self.tokens) if self.shape.normalises else ():
            vector = target.row(row)
            scales[row] = scale = 1.0 / (dot(k, size, vector, vector) + L2_EPS).sqrt()
            for lanes in k.vectors(self.keys_wide):
                vector[lanes] *= scale

    def load_rows(self, target: Matrix, source: Array, size: int, head: Int | None = None) -> None:
        k = self._k
        for row in k.range(self.tokens):
            self.at(source, row + self._coming, head).prefetch_all(size, level=2)
            for lanes in k.vectors(size):
                target.row(row)[Lanes(lanes.start)] = self.at(source, row, head)[lanes]
        self._clear(target, self.tokens, CHUNK, round_up(size, k.lanes))

    def store(self, target: Array, source: Matrix, size: int) -> None:
        for row in self._k.range(self.tokens):
            self.at(target, row + self._coming).prefetch_all(size, level=2)
            for lanes in self._k.vectors(size):
                self.at(target, row)[lanes] = source.row(row)[lanes]

    def solve(self) -> None:
        """Finds E and U."""
        k, errors = self._k, self.errors
        assert self.operands.v
        self.load_rows(errors, self.operands.v, self.shape.value_size)
        recalled = Factors(self.keys, self.state, self.shape.key_size)
        for row, lanes, total in products(k, self.rows, self.values_wide, recalled):
            errors.row(row)[lanes] -= total * self.from_start[row]
        earlier = Factors(self.overlaps, self.updates, self.rows, triangle="lower")
        for row in k.range(self.rows):
            for _, lanes, total in row_product(k, row, self.values_wide, earlier):
                errors.row(row)[lanes] = error = errors.row(row)[lanes] - total
                self.updates.row(row)[lanes] = error * self.betas[row]

    def advance(self) -> None:
        """Moves the state to the chunk's end, which uses U up."""
        self.scale_rows(self.updates, self.updates, self.to_end)
        self.decay_and_add(self.state, Factors(self.keys.T, self.updates, self.tokens))

    def scale_rows(self, target: Matrix, source: Matrix, factors: Pointer, by: Float | float = 1.0) -> None:
        for row in self._k.range(self.rows):
            factor = factors[row] * by
            for lanes in self._k.vectors(self.values_wide):
                target.row(row)[lanes] = source.row(row)[lanes] * factor

    def decay_and_add(self, state: Matrix, *terms: Factors) -> None:
        decay = self.whole_decay
        for row, lanes, total in products(self._k, self.keys_wide, self.values_wide, *terms):
            state.row(row)[lanes] = state.row(row)[lanes].fma(decay, total)

    def load_state(self, target: Matrix, source: Array | None) -> None:
        if source:
            for row, lanes in self._state_elements():
                target.row(row)[Lanes(lanes.start)] = source.at(self.sequence, self.head, row)[lanes]
        self._clear(target, self.shape.key_size if source else 0, self.keys_wide, self.values_wide)

    def store_state(self, target: Array | None, source: Matrix) -> None:
        if target:
            for row, lanes in self._state_elements():
                target.at(self.sequence, self.head, row)[lanes] = source.row(row)[lanes]

    def _state_elements(self) -> Iterator[tuple[Int, Lanes]]:
        k, shape = self._k, self.shape
        return ((row, lanes) for row in k.range(shape.key_size) for lanes in k.vectors(shape.value_size))

    def _clear(self, target: Matrix, first: Int | int, end: int, cols: int) -> None:
        for row in self._k.range(first, end):
            for lanes in self._k.vectors(cols):
                target.row(row)[lanes] = 0.0


def _flushed(decay: Float) -> Float:
    return (decay < _NEGLIGIBLE).select(0.0, decay)
