"""Matmul over packed weights, with a norm before it and any formula after it."""

from dataclasses import dataclass
from functools import partial

from tensorlift.backends.cpu.builder import Kernel
from tensorlift.backends.cpu.kernels.blocks import PlainRows, Routing, SortedRows
from tensorlift.backends.cpu.kernels.maths import compute
from tensorlift.backends.cpu.kernels.products import block_product
from tensorlift.backends.cpu.kernels.rows import normalise
from tensorlift.backends.cpu.kernels.runs import Runs
from tensorlift.backends.cpu.values import Int, Pointer, Variable
from tensorlift.backends.image import MAX_ROWS
from tensorlift.plan.formula import COPY, Formula
from tensorlift.plan.steps import RowOp
from tensorlift.weights.packing import AnyPanels


@dataclass(frozen=True)
class MatmulKernel:
    """y = epilogue(x·W₀ᵀ … , operands), for `products` matrices whose panels take turns.

    A token has a row for each of `source`'s runs. With `routing`, each row has its expert's matrices, and only the
    experts that have rows are read.
    """

    panels: AnyPanels
    outputs: int
    source: Runs
    products: int = 1
    norm: RowOp | None = None
    epilogue: Formula = COPY
    operand_strides: tuple[int, ...] = ()
    routing: Routing | None = None

    @property
    def name(self) -> str:
        before = f"{self.norm.kind}_norm_" if self.norm else "expert_" if self.routing else ""
        return f"{before}matmul_{self.panels.dtype}{'' if self.epilogue == COPY else '_map'}"

    def emit(self, k: Kernel, tokens: Int, y: Pointer, weights: Pointer, x: Pointer, *others: Pointer) -> None:
        """`others` are the norm's weight and bias or the experts' ids, then the epilogue's operands."""
        split = len(others) - len(self.operand_strides)
        vectors, operands = others[:split], others[split:]
        panels, repeat = self.panels, len(self.source)
        product = block_product(k, panels, self.products, weights)
        blocks: PlainRows | SortedRows
        if self.routing:
            blocks = SortedRows(k, self.routing, others[0], tokens * repeat, MAX_ROWS * repeat, product)
        else:
            blocks = PlainRows(k, tokens * repeat, product, panels.count(self.outputs))

        # Work is a block of rows times a panel. Threads stage their own rows, and so never wait for each other.
        count, current = panels.count(self.outputs), Variable(k.index(-1))
        for item in k.balance(blocks.count * count):
            block, column = item // count, item % count
            matrix, first, present = blocks.block(block)
            with k.when(block.differs(current.value)):
                current.value = block
                for place in k.range(present):
                    rows = blocks.row(first + place), blocks.row(first + (place + 1).min(present - 1))
                    source, coming = (self.source.at(x, row // repeat, row % repeat) for row in rows)
                    if self.norm:
                        product.stage(place, partial(self._normalise, k, source, vectors), coming)
                    else:
                        product.copy(place, source, coming)
            panel = weights.cast("byte") + panels.header_bytes
            panel += (matrix * count + column) * (self.products * panels.bytes)
            for top, height in product.tiles(present, panel):
                for place in k.range(top, top + height):
                    left = column * panels.width
                    self._finish(
                        k, product.sums(place), left, *self._places(y, operands, blocks.row(first + place), left)
                    )
                    # A panel's piece of each row is too short for the CPU to see the next one coming.
                    with k.when(place + product.height < present):
                        for coming in self._places(y, operands, blocks.row(first + place + product.height), left):
                            coming.prefetch_all(panels.width)

    def _normalise(self, k: Kernel, x: Pointer, vectors: tuple[Pointer, ...], staged: Pointer) -> None:
        assert self.norm
        normalise(k, self.norm, staged, x, *vectors)

    def _places(self, y: Pointer, operands: tuple[Pointer, ...], row: Int, left: Int) -> list[Pointer]:
        """Where this row's outputs from `left` on go, and then where their operands lie."""
        token, column = row // len(self.source), row % len(self.source) * self.outputs + left
        beside = [x + (token * stride + column) for x, stride in zip(operands, self.operand_strides, strict=True)]
        return [y + (row * self.outputs + left), *beside]

    def _finish(self, k: Kernel, sums: Pointer, left: Int, y: Pointer, *beside: Pointer) -> None:
        width = self.panels.width
        for lanes in k.vectors((self.outputs - left).min(width) if self.outputs % width else width):
            values = [(sums + product * width)[lanes] for product in range(self.products)] + [x[lanes] for x in beside]
            y[lanes] = compute(k, self.epilogue, values)
