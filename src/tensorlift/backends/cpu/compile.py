"""Chooses a kernel for each step of a plan, packs its weights, and emits the module."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, Protocol

import numpy as np

from tensorlift.backends.cpu.builder import Module
from tensorlift.backends.cpu.dispatch import add_team_functions
from tensorlift.backends.cpu.image import Argument, Call, Cost, Image, Pool
from tensorlift.backends.cpu.kernels.attention import AttentionKernel, PageLayout, StoreKernel
from tensorlift.backends.cpu.kernels.lookup import LookupKernel, SelectKernel
from tensorlift.backends.cpu.kernels.matmul import MatmulKernel
from tensorlift.backends.cpu.kernels.pointwise import MapKernel
from tensorlift.backends.cpu.kernels.rows import RowKernel, Runs
from tensorlift.backends.cpu.targets import Target
from tensorlift.plan import Plan, steps
from tensorlift.plan.steps import Buffer, Step, View
from tensorlift.weights.packing import FloatType
from tensorlift.weights.store import WeightStore

MAX_ROWS = 512


class KernelDescription(Hashable, Protocol):
    @property
    def name(self) -> str: ...

    @property
    def emit(self) -> Callable[..., None]: ...


class Compiled(NamedTuple):
    image: Image
    source: str


def compile_plan(plan: Plan, target: Target, store: WeightStore, progress: Callable[[int, int], None]) -> Compiled:
    compiler, ordered = _Compiler(plan, target, store), plan.body + plan.head
    for done, step in enumerate(ordered):
        compiler.add(step, in_head=done >= len(plan.body))
        progress(done + 1, len(ordered))
    return compiler.finish()


class _Compiler:
    def __init__(self, plan: Plan, target: Target, store: WeightStore) -> None:
        self._plan, self._target, self._store = plan, target, store
        self._module = Module(target)
        self._kernels: dict[KernelDescription, str] = {}
        self._calls: list[Call] = []
        self._page_bytes: dict[int | None, int] = {}
        # Keys and values are cached in the type of the weights that came before them.
        self._cache_type: FloatType = "float32"

    def add(self, step: Step, in_head: bool) -> None:
        rows = Argument("wanted_count" if in_head else "rows")
        waits = step in self._plan.schedule.waits
        for kernel, arguments, cost in self._launches(step, rows):
            if kernel not in self._kernels:
                self._kernels[kernel] = self._module.kernel(kernel.name, kernel.emit, [x.is_pointer for x in arguments])
            self._calls.append(Call(self._kernels[kernel], tuple(arguments), waits, tuple(step.specs), cost, in_head))
            waits = True

    def finish(self) -> Compiled:
        add_team_functions(self._module)
        image = Image(
            target=str(self._target),
            calls=tuple(self._calls),
            pools=tuple(Pool(reach, size) for reach, size in self._page_bytes.items()),
            context=self._plan.context,
            vocabulary=self._plan.logits.width,
            id_limit=self._plan.id_limit,
            max_rows=MAX_ROWS,
            arena_bytes=4 * MAX_ROWS * self._plan.schedule.width,
            scratch_bytes=self._module.scratch_bytes,
            ids_offset=self._address(self._plan.ids).value,
            positions_offset=self._address(self._plan.positions).value,
        )
        return Compiled(image, str(self._module.ir))

    def _launches(self, step: Step, rows: Argument) -> list[tuple[Any, list[Argument], Cost]]:
        y, x = self._address(step.output.buffer), step.inputs[0]
        match step:
            case steps.MapStep():
                operands = [self._operand(view) for view in step.inputs]
                output = step.output.buffer.width, step.output.columns.ravel()
                kernel = MapKernel.over(step.formula, output, [(stride, columns) for _, stride, columns in operands])
                return [(kernel, [rows, y, *(address for address, _, _ in operands)], Cost())]
            case steps.RowStep():
                arguments = [rows, y, self._address(x.buffer), *map(self._start, step.inputs[1:])]
                return [(RowKernel(step.op, _runs(x, step.op.cols)), arguments, Cost())]
            case steps.SelectStep():
                return [(SelectKernel(x.buffer.width), [rows, y, self._start(x), Argument("wanted")], Cost())]
            case steps.LookupStep():
                table = self._store.matrices([step.table])
                arguments = [rows, y, self._start(x), Argument("weights", table.offset)]
                return [(LookupKernel(table.panels, x.columns.size, x.buffer.width), arguments, Cost())]
            case steps.MatmulStep():
                return [self._matmul(step, rows, y)]
            case steps.AttentionStep():
                return self._attention(step, y)
        raise TypeError(f"{type(step).__name__} has no CPU kernel")

    def _matmul(self, step: steps.MatmulStep, rows: Argument, y: Argument) -> tuple[Any, list[Argument], Cost]:
        offset, panels, outputs = self._store.matrices(step.matrices)
        self._cache_type = panels.dtype
        strides = tuple(0 if view.is_shared else view.buffer.width for view in step.epilogue_inputs)
        x_stride, products = step.inputs[0].buffer.width // step.repeat, len(step.matrices)
        kernel = MatmulKernel(panels, outputs, x_stride, products, step.norm, step.epilogue, strides, step.repeat)
        cost = Cost(
            operations=2 * step.repeat * products * outputs * panels.depth,
            bytes=products * outputs * panels.bytes // panels.width,
            dtype=panels.dtype,
        )
        return kernel, [rows, y, Argument("weights", offset), *map(self._start, step.inputs)], cost

    def _attention(self, step: steps.AttentionStep, y: Argument) -> list[tuple[Any, list[Argument], Cost]]:
        q, k, v, *sinks = step.inputs
        (heads, size), (key_heads, value_size) = q.columns.shape, v.columns.shape
        layout = PageLayout(self._cache_type, self._target.panel_width, key_heads, size, value_size)
        reach = step.mask.window or step.mask.chunk
        offset = self._page_bytes.setdefault(reach, 0)
        self._page_bytes[reach] += layout.bytes
        pool = list(self._page_bytes).index(reach)
        state = [
            Argument("segment_count"),
            Argument("segments"),
            Argument("integer", pool),
            Argument("integer", offset),
        ]
        store = StoreKernel(layout, _runs(k, size), _runs(v, value_size))
        attend = AttentionKernel(layout, _runs(q, size), step.scale, step.mask, step.softcap)
        cost = Cost(
            operations_per_key=2 * heads * (size + value_size),
            bytes_per_key=key_heads * (size + value_size) * (4 if layout.dtype == "float32" else 2),
            reach=reach,
            dtype=layout.dtype,
        )
        return [
            (store, [*state, self._address(k.buffer), self._address(v.buffer)], Cost()),
            (attend, [*state, y, self._address(q.buffer), *map(self._start, sinks)], cost),
        ]

    def _address(self, buffer: Buffer, column: int = 0) -> Argument:
        if buffer is self._plan.logits:
            return Argument("logits")
        return Argument("arena", 4 * (MAX_ROWS * self._plan.schedule.offsets[buffer] + column))

    def _start(self, view: View) -> Argument:
        """The address of a view that is contiguous, or is shared and can be stored so."""
        if view.is_shared:
            return Argument("weights", self._store.vector(view.shared_values))
        assert view.is_contiguous
        return self._address(view.buffer, int(view.columns.flat[0]))

    def _operand(self, view: View) -> tuple[Argument, int, np.ndarray]:
        if view.is_shared:
            return self._start(view), 0, np.arange(view.columns.size)
        return self._address(view.buffer), view.buffer.width, view.columns.ravel()


def _runs(view: View, length: int) -> Runs:
    starts = view.runs(length)
    assert starts is not None
    return Runs(view.buffer.width, starts)
