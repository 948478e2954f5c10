"""The vector builder: control flow, scratch memory and the sharing of work between threads."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from itertools import count
from typing import Any, Protocol, get_args, get_type_hints

import numpy as np
from llvmlite import ir

from tensorlift.arithmetic import round_up
from tensorlift.backends.arguments import Named, mapped
from tensorlift.backends.cpu.targets import Target
from tensorlift.backends.cpu.team import SCRATCH_HEADER_BYTES, Header
from tensorlift.backends.cpu.values import (
    CACHE_LINE,
    ELEMENTS,
    F32,
    I32,
    I64,
    PTR,
    SIZES,
    Bool,
    Float,
    Index,
    Int,
    Lanes,
    Pointer,
    Variable,
    constant,
)

# Looking at every other thread would cost a large team more than it saves.
NEIGHBOURS_HELPED = 3


class Setup(Hashable, Protocol):
    """A state of the CPU that some instructions need, for the length of a kernel."""

    def enter(self, k: Kernel) -> None: ...

    def leave(self, k: Kernel) -> None: ...


class Module:
    """A set of functions that are compiled together."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.ir = ir.Module("tensorlift")
        self.shared: dict[Hashable, Any] = {}
        self.scratch_bytes = SCRATCH_HEADER_BYTES

    def function(self, name: str, parameters: Sequence[ir.Type], result: ir.Type | None = None) -> Kernel:
        signature = ir.FunctionType(result or ir.VoidType(), parameters)
        function = ir.Function(self.ir, signature, self.ir.get_unique_name(name))
        function.attributes.add("nounwind")
        return Kernel(self, function)

    def team_function(self, name: str) -> tuple[Kernel, Pointer]:
        """`void name(int64 *arguments, thread, threads, void *scratch)`, which all threads call, and its arguments."""
        k = self.function(name, [PTR, I64, I64, PTR])
        table, k.thread, k.threads, k.scratch_memory = k.parameters("int64", None, None, "byte")
        return k, table

    def kernel(self, name: str, emit: Callable[..., None], types: Named[type]) -> str:
        """Adds a team function whose arguments are each an `Int` or a float32 `Pointer`, and returns its name."""
        _check_types(emit, types)
        k, table = self.team_function(name)
        slots = (table[slot] for slot in count())
        emit(k, **mapped(types, lambda kind: next(slots).as_pointer("float32") if kind is Pointer else next(slots)))
        k.finish()
        return k.ir.function.name


def _check_types(emit: Callable[..., None], types: Named[type]) -> None:
    """An address that was taken for a size, or a size for an address, would only show in native code."""
    hints = get_type_hints(emit)
    for name, given in types.items():
        for kind in given.values() if isinstance(given, dict) else [given or type(None)]:
            if kind not in (hints.get(name), *get_args(hints.get(name))):
                raise TypeError(f"{emit.__qualname__} takes {hints.get(name)} as `{name}`, not {kind.__name__}")


class Kernel:
    """One function under construction."""

    thread: Int
    threads: Int
    scratch_memory: Pointer

    def __init__(self, module: Module, function: ir.Function) -> None:
        self.module = module
        self.target = module.target
        self.lanes = module.target.lanes
        self.ir = ir.IRBuilder(function.append_basic_block("entry"))
        self._scratch_used = SCRATCH_HEADER_BYTES
        self.setups: set[Setup] = set()
        # The entry block holds the stack's slots and the setups, and nothing else.
        body = function.append_basic_block("body")
        self.ir.branch(body)
        self.ir.position_at_end(body)

    def finish(self) -> None:
        """Returns from a function that is no subroutine. It has the setups of all the subroutines that it calls."""
        for setup in self.setups:
            with self.ir.goto_entry_block():
                setup.enter(self)
            setup.leave(self)
        self.ir.ret_void()

    def leave_subroutine(self) -> None:
        """Must end the body of a `when`."""
        self.ir.ret_void()

    def parameters(self, *dtypes: str | None) -> list[Any]:
        """The function's parameters: a pointer for each type, and an integer for each None."""
        pairs = zip(self.ir.function.args, dtypes, strict=True)
        return [Int(self, raw) if dtype is None else Pointer(self, raw, dtype) for raw, dtype in pairs]

    def index(self, value: Index) -> Int:
        return value if isinstance(value, Int) else Int(self, constant(I64, value))

    def scalar(self, value: float) -> Float:
        return Float(self, constant(F32, value))

    def vector(self, value: float) -> Float:
        return Float(self, constant(ir.VectorType(F32, self.lanes), value))

    def floats(self, values: Iterable[float]) -> Float:
        return Float(self, ir.Constant(ir.VectorType(F32, self.lanes), [constant(F32, x) for x in values]))

    def lane_numbers(self) -> Int:
        return Int(self, ir.Constant(ir.VectorType(I32, self.lanes), list(range(self.lanes))))

    def intrinsic(self, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
        if name not in self.module.ir.globals:
            ir.Function(self.module.ir, ir.FunctionType(result, [x.type for x in arguments]), name)
        return self.ir.call(self.module.ir.globals[name], arguments)

    def when(self, condition: Bool) -> AbstractContextManager[Any]:
        return self.ir.if_then(condition.raw)

    def loop_while(self, condition: Callable[[], Bool]) -> Iterator[None]:
        """Like every loop here, a generator that yields once: the body of its `for` is emitted, not run."""
        test, body, done = (self.ir.append_basic_block(name) for name in ("test", "loop", "done"))
        self.ir.branch(test)
        self.ir.position_at_end(test)
        self.ir.cbranch(condition().raw, body, done)
        self.ir.position_at_end(body)
        yield
        self.ir.branch(test)
        self.ir.position_at_end(done)

    def range(self, start: Index, stop: Index | None = None, step: Index = 1) -> Iterator[Int]:
        start, stop = (0, start) if stop is None else (start, stop)
        counter = Variable(self.index(start))
        for _ in self.loop_while(lambda: counter.value < stop):
            yield counter.value
            counter.value += step

    def share(self, total: Index) -> Iterator[Int]:
        """This thread's part of range(total). Parts are contiguous, so each thread reads one stream."""
        return self.range(self.thread * total // self.threads, (self.thread + 1) * total // self.threads)

    def balance(self, total: Index) -> Iterator[Int]:
        """Like `share`, but a thread that has finished its part helps with its neighbours'. Cores differ in speed.

        Each thread publishes (number of this loop) << 32 | (its next item), and items are claimed by exchanging that
        word. All threads must reach the same loops in the same order.
        """
        header = self.scratch_memory.cast("int64")
        loop = (header.load_atomic() >> 32) + 1 & 0x7FFFFFFF
        header.store_atomic(loop << 32 | self.thread * total // self.threads)
        for distance in self.range(self.threads.min(1 + NEIGHBOURS_HELPED)):
            owner = (self.thread + distance) % self.threads
            word = (self.scratch_memory + (owner - self.thread) * header[Header.STRIDE]).cast("int64")
            end, seen = loop << 32 | (owner + 1) * total // self.threads, Variable(self.index(0))

            def unclaimed(word: Pointer = word, end: Int = end, seen: Variable[Int] = seen) -> Bool:
                seen.value = word.load_atomic()
                return (seen.value >= loop << 32) & (seen.value < end)

            for _ in self.loop_while(unclaimed):
                with self.when(word.exchange(seen.value, seen.value + 1)):
                    yield seen.value & 0xFFFFFFFF

    def vectors(self, count: Index) -> Iterator[Lanes]:
        """Covers range(count): a loop over whole vectors, then a masked one for the rest."""
        whole = count // self.lanes * self.lanes
        if isinstance(whole, Int) or whole:
            yield from map(Lanes, self.range(0, whole, self.lanes))
        if isinstance(count, Int):
            with self.when(count > whole):
                yield self.first_lanes(whole, count - whole)
        elif count > whole:
            yield self.first_lanes(whole, count - whole)

    def whole_vectors(self, count: int) -> list[Lanes]:
        """Covers range(count), a multiple of the lanes, without a loop."""
        return [Lanes(start) for start in range(0, count, self.lanes)]

    def first_lanes(self, start: Index, count: Index) -> Lanes:
        return Lanes(start, self.lane_numbers() < self.index(count).resized(I32))

    def scratch(self, dtype: str, count: int) -> Pointer:
        """Memory of this thread's own, with no defined contents."""
        start = self._scratch_used
        self._scratch_used += round_up(count * SIZES[dtype], CACHE_LINE)
        self.module.scratch_bytes = max(self.module.scratch_bytes, self._scratch_used)
        return (self.scratch_memory + start).cast(dtype)

    def stack(self, dtype: str, count: int) -> Pointer:
        """A little memory of this function's own, which stays out of the registers. Subroutines have no scratch."""
        with self.ir.goto_entry_block():
            slot = self.ir.alloca(ELEMENTS[dtype], count)
            slot.align = CACHE_LINE
        return Pointer(self, self.ir.inttoptr(self.ir.ptrtoint(slot, I64), PTR), dtype).opaque()

    def table(self, values: Sequence[int]) -> Pointer:
        key = ("table", tuple(values))
        if key not in self.module.shared:
            kind = ir.ArrayType(I32, len(values))
            data = self.module.shared[key] = ir.GlobalVariable(
                self.module.ir, kind, self.module.ir.get_unique_name("table")
            )
            data.initializer, data.global_constant, data.linkage = ir.Constant(kind, list(values)), True, "private"
        return Pointer(self, self.ir.inttoptr(self.ir.ptrtoint(self.module.shared[key], I64), PTR), "int32")

    def pick(self, values: Sequence[int], index: Int) -> Int:
        """values[index], by arithmetic if the values are evenly spaced."""
        spacings = set(np.diff(values).tolist())
        if len(spacings) <= 1:
            return index * max(spacings, default=0) + values[0]
        return self.table(values)[index].resized(I64)

    def gather(self, source: Pointer, offsets: Int, mask: Bool | None) -> Any:
        """A lane at a time, which on most CPUs is as fast as a gather instruction. Masked lanes read offset 0."""
        offsets = offsets if mask is None else mask.select(offsets, 0)
        elements = [source[offsets.lane(lane).resized(I64)] for lane in range(self.lanes)]
        vector = elements[0].splat().raw
        for lane, element in enumerate(elements):
            vector = self.ir.insert_element(vector, element.raw, I32(lane))
        return type(elements[0])(self, vector)

    def call(self, key: tuple[Hashable, ...], emit: Callable[..., None], *arguments: Pointer | Index) -> None:
        """Calls a subroutine, which is emitted once per key. The key starts with its name."""
        values = [x if isinstance(x, Pointer) else self.index(x) for x in arguments]
        if key not in self.module.shared:
            k = self.module.function(str(key[0]), [PTR if isinstance(x, Pointer) else I64 for x in values])
            k.ir.function.linkage = "internal"
            k.ir.function.attributes.add("noinline")
            emit(k, *k.parameters(*(x.dtype if isinstance(x, Pointer) else None for x in values)))
            k.ir.ret_void()
            self.module.shared[key] = k
        subroutine = self.module.shared[key]
        self.setups |= subroutine.setups
        self.ir.call(subroutine.ir.function, [x.raw for x in values])
