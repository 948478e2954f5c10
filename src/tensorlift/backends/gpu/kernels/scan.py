"""Any recurrence, from its sweeps. A program takes one item of one sequence through its tokens."""

import math

import triton
import triton.language as tl

from tensorlift.backends.gpu.formulas import Binding, evaluate
from tensorlift.backends.gpu.kernels.base import Kernel, PassSizes, at, item, span_of
from tensorlift.backends.gpu.kernels.ring import Ring, slot_of
from tensorlift.backends.gpu.maths import Block, Int, Many, Pointer, kernel, load, tile_for, typed
from tensorlift.plan.sweeps import OWN_ARRAYS, TOTAL, Sweeps

_TILE_ELEMENTS = 256


class ScanKernel(Kernel, frozen=True):
    """Each item has its kept state, its unsettled state, its scratch and a dropped output after the ring.

    The ring's parts are the operands that vary by token, and the `shared` ones follow them.
    """

    sweeps: Sweeps
    ring: Ring
    shared: tuple[str, ...]

    @property
    def name(self) -> str:
        return "scan" if self.sweeps.items > 1 else "serial_scan"

    @property
    def item_floats(self) -> int:
        return 2 * self.sweeps.state_floats + self.sweeps.scratch_floats + self.sweeps.output_floats

    def number_of(self, array: str) -> int:
        return (*OWN_ARRAYS, *self.ring.names, *self.shared).index(array)

    def tile(self, elements: int) -> int:
        return tile_for(elements, _TILE_ELEMENTS)

    def grid(self, sizes: PassSizes) -> tuple[int, ...]:
        return (sizes.segments * self.sweeps.items,)


@triton.constexpr_function
def _size(K: ScanKernel, field: str) -> int:
    """A field of its sweeps, or the number of them."""
    value = getattr(K.sweeps, field)
    return len(value) if isinstance(value, tuple) else value


@triton.constexpr_function
def _about(K: ScanKernel, n: int, fact: str) -> object:
    """Of a sweep, counting the first ones too."""
    sweep = (*K.sweeps.first, *K.sweeps.each_token)[n]
    return dict(
        sweep._asdict(),
        binding=Binding(sweep.formula, results=(TOTAL, *dict(sweep.reads))),
        elements=math.prod(sweep.shape),
        tile=K.tile(math.prod(sweep.shape)),
        axes=len(sweep.shape),
        reads=len(sweep.reads),
        stores=bool(sweep.stored),
        folds=bool(sweep.folded),
    )[fact]


@triton.constexpr_function
def _access(K: ScanKernel, n: int, which: int | str, fact: str, axis: int = 0) -> int:
    """Of a sweep's read by its number, or of a write by its name."""
    sweep = (*K.sweeps.first, *K.sweeps.each_token)[n]
    access = sweep.reads[which][1] if isinstance(which, int) else getattr(sweep, which)
    return dict(
        access._asdict(),
        array=K.number_of(access.array),
        stride=access.strides[axis],
        size=sweep.shape[axis],
        inner=math.prod(sweep.shape[axis + 1 :]),
    )[fact]


@triton.jit
def _place(K: tl.constexpr, n: tl.constexpr, which: tl.constexpr, arrays: Many, element: Block, step: Int) -> Pointer:
    place = arrays[_access(K, n, which, "array")] + _access(K, n, which, "offset") + step * _access(K, n, which, "step")
    for axis in tl.static_range(_about(K, n, "axes")):
        index = element // _access(K, n, which, "inner", axis) % _access(K, n, which, "size", axis)
        place += index * _access(K, n, which, "stride", axis)
    return place


@triton.jit
def _sweep(K: tl.constexpr, n: tl.constexpr, arrays: Many) -> None:
    for start in range(0, _about(K, n, "elements"), _about(K, n, "tile")):
        element = start + tl.arange(0, _about(K, n, "tile"))
        exists, total = element < _about(K, n, "elements"), tl.full(element.shape, _about(K, n, "start"), tl.float32)
        for step in range(_about(K, n, "depth")):
            inputs = (total,)  # type: Many
            for read in tl.static_range(_about(K, n, "reads")):
                inputs += (load(_place(K, n, read, arrays, element, step), exists),)
            outputs = evaluate(_about(K, n, "binding"), inputs, (), 0)
            if _about(K, n, "stores"):
                tl.store(_place(K, n, "stored", arrays, element, step), outputs[0], exists)
            total = outputs[len(outputs) - 1]
        if _about(K, n, "folds"):
            tl.store(_place(K, n, "folded", arrays, element, 0), total, exists)
    tl.debug_barrier()  # Other threads of the program read these results.


@ScanKernel.runs
@kernel
def _scan(
    K: tl.constexpr, segments: Pointer, offset: Int, y: Pointer, groups: Pointer, sources: Many, vectors: Many
) -> None:
    """`groups` [operands, items] says which run of each operand an item reads, or where that of a shared one starts."""
    items: tl.constexpr = _size(K, "items")
    span, own = span_of(segments, tl.program_id(0) // items), tl.program_id(0) % items
    kept, groups = span.recurrent + offset + K.ring.floats + own * K.item_floats, typed(groups, "int32") + own
    unsettled = kept + _size(K, "state_floats")
    scratch = unsettled + _size(K, "state_floats")
    shared = ()  # type: Many
    for n in tl.static_range(len(vectors)):
        shared += (typed(vectors[n], "float32") + tl.load(groups + (len(sources) + n) * items),)
    if span.state_pos_in == 0:
        for n in tl.static_range(_size(K, "first")):
            _sweep(K, n, (kept, kept, scratch, scratch) + sources + shared)  # noqa: RUF005
    for position in range(span.state_pos_in, span.position + span.rows):
        row, is_new = span.first_row + position - span.position, position >= span.position
        output = y + (row * items + own) * _size(K, "output_floats")
        arrays = (
            tl.where(position <= span.state_pos_out, kept, unsettled),
            tl.where(position < span.state_pos_out, kept, unsettled),
            scratch,
            tl.where(is_new, output, scratch + _size(K, "scratch_floats")),
        )  # type: Many
        for part in tl.static_range(len(sources)):
            group = tl.load(groups + part * items)
            remembered = slot_of(K.ring, part, span, offset, position) + group * item(K.ring.parts, part).size
            arrays += (tl.where(is_new, at(item(K.ring.parts, part), sources[part], row, group), remembered),)
        for m in tl.static_range(_size(K, "each_token")):
            _sweep(K, _size(K, "first") + m, arrays + shared)
