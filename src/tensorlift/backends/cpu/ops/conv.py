"""The causal convolution of x [B, C, T] with weight [C, K].

`seq_idx` [B, T], if given, numbers each token's sequence, and taps read only that sequence's tokens.
"""

from collections.abc import Iterator

from tensorlift.arithmetic import round_up
from tensorlift.backends.cpu.builder import Kernel
from tensorlift.backends.cpu.kernels.formulas import RowEmitter
from tensorlift.backends.cpu.kernels.matrices import transpose
from tensorlift.backends.cpu.matrix import Matrix
from tensorlift.backends.cpu.ops.arrays import Array
from tensorlift.backends.cpu.values import Bool, Float, Index, Int, Lanes, Pointer, Variable
from tensorlift.backends.op_records import ConvShape
from tensorlift.plan.rows import SILU, SILU_SLOPE

STRIP_CHANNELS = 256
BLOCK_TOKENS = 64


def causal_conv(
    k: Kernel, op: ConvShape, y: Array, x: Array, weight: Array, bias: Array | None, seq_idx: Array | None
) -> None:
    strip = _Strip(op, k, y, seq_idx)
    inputs, outputs = strip.block(), strip.block()
    for _ in strip.each(weight, bias):
        for first, end in strip.blocks():
            strip.load(inputs, x, (first - strip.history).max(0), end)
            for token, lanes in strip.elements(first, end):
                total = strip.convolved(inputs, token, lanes)
                strip.row(outputs, token)[lanes] = RowEmitter(k, SILU, dict(gate=total))(lanes) if op.silu else total
            strip.store(y, outputs, first, end)


def causal_conv_backward(
    k: Kernel,
    op: ConvShape,
    dx: Array | None,
    dweight: Array | None,
    dbias: Array | None,
    dy: Array,
    x: Array | None,
    weight: Array | None,
    bias: Array | None,
    seq_idx: Array | None,
) -> None:
    strip = _Strip(op, k, dy, seq_idx)
    inputs, gradients, outputs = (strip.block() for _ in range(3))
    sums = Matrix.scratch(k, op.taps + 1, STRIP_CHANNELS)
    for _ in strip.each(weight, bias):
        for row, lanes in strip.elements(0, op.taps + 1):
            sums.row(row)[lanes] = 0.0
        for first, end in strip.blocks():
            reach = (end + strip.history).min(dy.shape[2])
            strip.load(gradients, dy, first, reach)
            if x:
                strip.load(inputs, x, (first - strip.history).max(0), reach)
            for token, lanes in strip.elements(first, reach) if op.silu else ():
                total = strip.convolved(inputs, token, lanes)
                strip.row(gradients, token)[lanes] *= RowEmitter(k, SILU_SLOPE, dict(gate=total))(lanes)
            if dx:
                for token, lanes in strip.elements(first, end):
                    strip.row(outputs, token)[lanes] = strip.passed_back(gradients, token, lanes)
                strip.store(dx, outputs, first, end)
            if dweight or dbias:
                taps = range(op.taps) if dweight else range(0)
                strip.accumulate(sums, taps, gradients, inputs, first, end)
        for channel in k.range(strip.width):
            if dweight:
                for tap in range(op.taps):
                    dweight.at(strip.left + channel, tap)[0] = sums.row(tap)[channel]
            if dbias:
                dbias.at(strip.left + channel)[0] = sums.row(op.taps)[channel]


class _Strip:
    """Some channels, which one thread takes through all tokens. A block holds a row for each token, in float32."""

    left: Int
    width: Int
    _batch: Int
    _origin: Int

    def __init__(self, op: ConvShape, k: Kernel, like: Array, seq_idx: Array | None) -> None:
        self._op, self._k, self._shape, self._seq_idx, self.history = op, k, like.shape, seq_idx, op.taps - 1
        # A transpose may start at any row, and runs on to the end of a vector.
        self._rows = round_up(BLOCK_TOKENS + 2 * self.history, k.lanes) + k.lanes
        self._by_channel = Matrix.scratch(k, 0 if op.channels_last else STRIP_CHANNELS, self._rows)
        self._weights = Matrix.scratch(k, op.taps + 1, STRIP_CHANNELS)

    def block(self) -> Matrix:
        return Matrix.scratch(self._k, self._rows, STRIP_CHANNELS)

    def each(self, weight: Array | None, bias: Array | None) -> Iterator[None]:
        k, channels = self._k, self._shape[1]
        for number in k.balance(channels.ceil_div(STRIP_CHANNELS)):
            self.left = number * STRIP_CHANNELS
            self.width = (channels - self.left).min(STRIP_CHANNELS)
            for channel in k.range(self.width):
                if weight:
                    for tap in range(self._op.taps):
                        self._weights.row(tap)[channel] = weight.at(self.left + channel, tap)[0]
                self._weights.row(self._op.taps)[channel] = bias.at(self.left + channel)[0] if bias else 0.0
            yield

    def blocks(self) -> Iterator[tuple[Int, Int]]:
        batch, _, tokens = self._shape
        for number in self._k.range(batch):
            for first in self._k.range(0, tokens, BLOCK_TOKENS):
                self._batch, self._origin = number, first - self.history
                yield first, (first + BLOCK_TOKENS).min(tokens)

    def row(self, block: Matrix, token: Int) -> Pointer:
        return block.row(token - self._origin)

    def columns(self) -> Iterator[Lanes]:
        return map(Lanes, self._k.range(0, self.width, self._k.lanes))

    def elements(self, first: Index, end: Index) -> Iterator[tuple[Int, Lanes]]:
        return ((token, lanes) for token in self._k.range(first, end) for lanes in self.columns())

    def _reaches(self, token: Int, distance: int) -> Bool:
        if not self._seq_idx:
            return token >= distance
        own, earlier = (self._seq_idx.at(self._batch, x)[0] for x in (token, (token - distance).max(0)))
        return (token >= distance) & own.equals(earlier)

    def tapped(self, x: Matrix, token: Int, tap: int, lanes: Lanes) -> Float:
        distance = self.history - tap
        return self._reaches(token, distance).select(self.row(x, token - distance)[lanes], 0.0)

    def convolved(self, x: Matrix, token: Int, lanes: Lanes) -> Float:
        total = self._weights.row(self._op.taps)[lanes]
        for tap in range(self._op.taps):
            total = self.tapped(x, token, tap, lanes).fma(self._weights.row(tap)[lanes], total)
        return total

    def passed_back(self, dy: Matrix, token: Int, lanes: Lanes) -> Float:
        total, last = self._k.vector(0.0), self._shape[2] - 1
        for distance in range(self._op.taps):
            reader = token + distance
            reads = (reader <= last) & self._reaches(reader.min(last), distance)
            gradient = reads.select(self.row(dy, reader)[lanes], 0.0)
            total = gradient.fma(self._weights.row(self.history - distance)[lanes], total)
        return total

    def accumulate(self, sums: Matrix, taps: range, dy: Matrix, x: Matrix, first: Int, end: Int) -> None:
        """A block is summed on its own first, so that rounding errors grow slowly with the length."""
        bias_row = self.history + 1
        for lanes in self.columns():
            totals = {row: Variable(self._k.vector(0.0)) for row in (*taps, bias_row)}
            for token in self._k.range(first, end):
                gradient = self.row(dy, token)[lanes]
                totals[bias_row].value += gradient
                for tap in taps:
                    totals[tap].value = gradient.fma(self.tapped(x, token, tap, lanes), totals[tap].value)
            for row, total in totals.items():
                sums.row(row)[lanes] += total.value

    def load(self, block: Matrix, source: Array, first: Int, end: Int) -> None:
        rows = Matrix(self.row(block, first), block.stride)
        for own, theirs, lanes in self._pairs(rows, source, first, end):
            own[lanes] = theirs[lanes]
        if not self._op.channels_last:
            transpose(self._k, rows, self._by_channel, self.width, end - first)

    def store(self, target: Array, block: Matrix, first: Int, end: Int) -> None:
        rows = Matrix(self.row(block, first), block.stride)
        if not self._op.channels_last:
            transpose(self._k, self._by_channel, rows, end - first, self.width)
        for own, theirs, lanes in self._pairs(rows, target, first, end):
            theirs[lanes] = own[lanes]

    def _pairs(self, rows: Matrix, array: Array, first: Int, end: Int) -> Iterator[tuple[Pointer, Pointer, Lanes]]:
        """Each contiguous run of the array, beside its place in this thread's memory."""
        k, corner = self._k, array.at(self._batch, self.left, first)
        if self._op.channels_last:
            own, theirs, runs, length = rows, Matrix(corner, array.strides[2]), end - first, self.width
        else:
            own, theirs, runs, length = self._by_channel, Matrix(corner, array.strides[1]), self.width, end - first
        for run in k.range(runs):
            for lanes in k.vectors(length):
                (theirs.row(run + 4) + lanes.start).prefetch()
                yield own.row(run), theirs.row(run), lanes
