"""The gradients of the gated delta rule, in the letters of `delta`.

A thread first replays its head, keeping each chunk's E and a checkpoint of its state. It then takes the chunks in
reverse. With D the gradient of the state at a chunk's end, and dY already scaled:

    du[i] = (PᵀdY + L[−1] ⊙ K·D)[i] − Σⱼ A[j, i]·dv[j]      dv[i] = β[i]·du[i]      dβ[i] = du[i]·e[i]
    M = dY·Uᵀ ⊙ L      N = −dV·Uᵀ ⊙ L below the diagonal
    dQ = (γ ⊙ dY)·Sᵀ + M·K      dK = (L[−1] ⊙ U)·Dᵀ − (γ ⊙ dV)·Sᵀ + MᵀQ + N·K + NᵀK
    D ← γ[−1]·D + Qᵀ(γ ⊙ dY) − Kᵀ(γ ⊙ dV)
"""

from tensorlift.arithmetic import round_up
from tensorlift.backends.cpu.builder import Kernel
from tensorlift.backends.cpu.kernels.matrices import Factors, dot, products, row_product, transpose
from tensorlift.backends.cpu.matrix import Matrix
from tensorlift.backends.cpu.ops.arrays import Array
from tensorlift.backends.cpu.ops.delta import CHUNK, Chunk
from tensorlift.backends.cpu.values import Float, Int, Pointer, Variable
from tensorlift.backends.op_records import DeltaGradients, DeltaOperands, DeltaShape


def replay_floats(shape: DeltaShape, lanes: int) -> int:
    """The room that a thread needs for each chunk of the longest sequence."""
    return (round_up(shape.key_size, lanes) + CHUNK) * round_up(shape.value_size, lanes)


def gated_delta_backward(
    k: Kernel,
    shape: DeltaShape,
    replays: Array | None,
    dy: Array,
    dfinal: Array | None,
    scale: Float,
    gradients: DeltaGradients[Array],
    operands: DeltaOperands[Array],
) -> None:
    """The gradients of v and the initial state need no `replays`."""
    chunk = Chunk(k, shape, operands)
    backward = _Backward(k, chunk, gradients, replays)
    for _ in chunk.heads():
        if replays:
            backward.replay()
        chunk.load_state(backward.dstate, dfinal)
        for done in k.range(chunk.count):
            backward.step(chunk.count - 1 - done, dy, scale)
        chunk.store_state(gradients.initial_state, backward.dstate)


class _Backward:
    def __init__(self, k: Kernel, chunk: Chunk, wanted: DeltaGradients[Array], replays: Array | None) -> None:
        self._k, self._chunk, self.wanted, self._replays = k, chunk, wanted, replays
        keys, values = chunk.keys_wide, chunk.values_wide
        self._reads_state = bool(wanted.q or wanted.k or wanted.g)
        self.dstate = chunk.state  # The replay is over by the time that this is needed.
        self._dstate_by_column = Matrix.scratch(k, values, keys)
        self._updates_by_column = Matrix.scratch(k, values, CHUNK)
        self._dy, self._du, self._dv = (Matrix.scratch(k, CHUNK, values) for _ in range(3))
        self._dq, self._dk, self._dk_onward = (Matrix.scratch(k, CHUNK, keys) for _ in range(3))
        # M, N, and the gradient of ln L.
        self._dscores, self._doverlaps, self._ddecays = (Matrix.scratch(k, CHUNK, CHUNK) for _ in range(3))
        self._dgates = k.scratch("float32", CHUNK)

    def _errors(self, number: Int) -> Matrix:
        """A chunk's E."""
        assert self._replays
        return Matrix(self._replays.at(self._k.thread, number), self._chunk.values_wide)

    def _checkpoint(self, number: Int) -> Matrix:
        """Its Sᵀ, which follows."""
        return Matrix(self._errors(number).row(CHUNK), self._chunk.keys_wide)

    def replay(self) -> None:
        k, chunk = self._k, self._chunk
        chunk.load_state(chunk.state, chunk.operands.initial_state)
        for number in k.range(chunk.count):
            chunk.errors = self._errors(number)
            if self._reads_state:
                transpose(k, self._checkpoint(number), chunk.state, chunk.keys_wide, chunk.values_wide)
            chunk.load(number, coming=1)
            chunk.solve()
            with k.when(number + 1 < chunk.count):
                chunk.advance()

    def step(self, number: Int, dy: Array, scale: Float) -> None:
        k, chunk, wanted = self._k, self._chunk, self.wanted
        chunk.load(number, coming=-1)
        chunk.load_queries()
        chunk.load_rows(self._dy, dy, chunk.shape.value_size)
        for row in k.range(chunk.tokens):
            for lanes in k.vectors(chunk.values_wide):
                self._dy.row(row)[lanes] *= scale
        self._solve()
        if wanted.v:
            chunk.store(wanted.v, self._dv, chunk.shape.value_size)
        if wanted.beta:
            for row in k.range(chunk.tokens):
                error = self._errors(number).row(row)
                chunk.at(wanted.beta, row)[0] = dot(k, chunk.values_wide, self._du.row(row), error)
        if self._reads_state:
            self._within_chunk(self._errors(number))
        chunk.scale_rows(self._dy, self._dy, chunk.from_start)
        chunk.scale_rows(self._dv, self._dv, chunk.from_start, by=-1.0)
        if self._reads_state:
            self._through_state(self._checkpoint(number))
            self._finish_directions()
        recalled = Factors(chunk.queries.T, self._dy, chunk.tokens), Factors(chunk.keys.T, self._dv, chunk.tokens)
        chunk.decay_and_add(self.dstate, *recalled)

    def _solve(self) -> None:
        """Finds dU and dV."""
        k, chunk, du, wide = self._k, self._chunk, self._du, self._chunk.values_wide
        to_end = chunk.to_end
        for row, lanes, total in products(k, chunk.rows, wide, Factors(chunk.keys, self.dstate, chunk.shape.key_size)):
            du.row(row)[lanes] = total * to_end[row]
        for row, lanes, total in products(k, chunk.rows, wide, Factors(chunk.scores.T, self._dy, chunk.rows, "upper")):
            du.row(row)[lanes] += total
        for done in k.range(chunk.rows):
            later = Factors(chunk.overlaps.T, self._dv, chunk.rows, "upper")
            for row, lanes, total in row_product(k, chunk.rows - 1 - done, wide, later):
                du.row(row)[lanes] = solved = du.row(row)[lanes] - total
                self._dv.row(row)[lanes] = solved * chunk.betas[row]

    def _within_chunk(self, errors: Matrix) -> None:
        """Finds U again, then M and N."""
        k, chunk, size = self._k, self._chunk, self._chunk.shape.value_size
        chunk.scale_rows(chunk.updates, errors, chunk.betas)
        transpose(k, self._updates_by_column, chunk.updates, chunk.rows, chunk.values_wide)
        for row, lanes, total in products(k, chunk.rows, CHUNK, Factors(self._dy, self._updates_by_column, size)):
            total = chunk.before(row + 1, lanes).select(total, 0.0)
            self._dscores.row(row)[lanes] = total * chunk.decays.row(row)[lanes]
            self._ddecays.row(row)[lanes] = total * chunk.scores.row(row)[lanes]
        if self.wanted.k or self.wanted.g:
            for row, lanes, total in products(k, chunk.rows, CHUNK, Factors(self._dv, self._updates_by_column, size)):
                total = chunk.before(row, lanes).select(-total, 0.0)
                self._doverlaps.row(row)[lanes] = total * chunk.decays.row(row)[lanes]
                self._ddecays.row(row)[lanes] += total * chunk.overlaps.row(row)[lanes]

    def _through_state(self, checkpoint: Matrix) -> None:
        """The parts of dQ and dK that pass through S or D."""
        k, chunk, wanted = self._k, self._chunk, self.wanted
        parts = [(self._dq, self._dy, checkpoint)] if wanted.q or wanted.g else []
        if wanted.k or wanted.g:
            transpose(k, self._dstate_by_column, self.dstate, chunk.keys_wide, chunk.values_wide)
            chunk.scale_rows(chunk.updates, chunk.updates, chunk.to_end)
            parts += [(self._dk, self._dv, checkpoint), (self._dk_onward, chunk.updates, self._dstate_by_column)]
        for target, left, right in parts:
            term = Factors(left, right, chunk.shape.value_size)
            for row, lanes, total in products(k, chunk.rows, chunk.keys_wide, term):
                target.row(row)[lanes] = total
        if wanted.g:
            self._store_gates(wanted.g, checkpoint)

    def _store_gates(self, dg: Array, checkpoint: Matrix) -> None:
        """A gate scales every path from before its token to that token or later.

        Those paths are summed as they are. A difference of running sums would leave a steep gate only rounding noise.
        """
        k, chunk, wide = self._k, self._chunk, self._chunk.keys_wide
        overlap = [Variable(k.vector(0.0)) for _ in range(wide // k.lanes)]
        for row in k.range(chunk.shape.value_size):
            for total, lanes in zip(overlap, k.whole_vectors(wide), strict=True):
                dstate = self._dstate_by_column.row(row)[lanes]
                total.value = checkpoint.row(row)[lanes].fma(dstate, total.value)
        to_end = Variable(sum((x.value for x in overlap), k.vector(0.0)).across(Float.__add__) * chunk.whole_decay)
        for row in k.range(chunk.tokens):
            self._dgates[row] = to_end.value
            to_end.value += dot(k, wide, chunk.keys.row(row), self._dk_onward.row(row))

        columns = k.whole_vectors(CHUNK)
        from_start, from_tokens = Variable(k.scalar(0.0)), [Variable(k.vector(0.0)) for _ in columns]
        for done in k.range(chunk.tokens):
            row, crossing = chunk.tokens - 1 - done, k.vector(0.0)
            for directions, gradients in ((chunk.queries, self._dq), (chunk.keys, self._dk)):
                from_start.value += dot(k, wide, directions.row(row), gradients.row(row))
            for lanes, paths in zip(columns, from_tokens, strict=True):
                paths.value += self._ddecays.row(row)[lanes]
                crossing += chunk.before(row, lanes).select(paths.value, 0.0)
            chunk.at(dg, row)[0] = self._dgates[row] + from_start.value + crossing.across(Float.__add__)

    def _finish_directions(self) -> None:
        k, chunk, rows = self._k, self._chunk, self._chunk.rows
        if self.wanted.q:
            term = Factors(self._dscores, chunk.keys, rows, triangle="lower")
            for row, lanes, total in products(k, rows, chunk.keys_wide, term):
                self._dq.row(row)[lanes] += total
            self._store_directions(self.wanted.q, self._dq, chunk.queries, chunk.query_scales)
        if self.wanted.k:
            terms = (
                Factors(self._dscores.T, chunk.queries, rows, "upper"),
                Factors(self._doverlaps, chunk.keys, rows, "lower"),
                Factors(self._doverlaps.T, chunk.keys, rows, "upper"),
            )
            for row, lanes, total in products(k, rows, chunk.keys_wide, *terms):
                self._dk.row(row)[lanes] += total + self._dk_onward.row(row)[lanes]
            self._store_directions(self.wanted.k, self._dk, chunk.keys, chunk.key_scales)

    def _store_directions(self, target: Array, gradients: Matrix, directions: Matrix, scales: Pointer) -> None:
        k, chunk = self._k, self._chunk
        for row in k.range(chunk.tokens) if chunk.shape.normalises else ():
            gradient, unit = gradients.row(row), directions.row(row)
            along = dot(k, chunk.keys_wide, gradient, unit)
            for lanes in k.vectors(chunk.keys_wide):
                gradient[lanes] = (gradient[lanes] - unit[lanes] * along) * scales[row]
        chunk.store(target, gradients, chunk.shape.key_size)
