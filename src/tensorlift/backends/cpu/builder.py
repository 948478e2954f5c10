"""The vector builder's kernels: their arguments, scratch memory, subroutines and the sharing of work."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import count
from typing import Any, get_args, get_type_hints

from llvmlite import ir

from tensorlift.arithmetic import round_up
from tensorlift.backends.arguments import Named, mapped
from tensorlift.backends.cpu.control import Builder
from tensorlift.backends.cpu.targets import Target
from tensorlift.backends.cpu.team import SCRATCH_HEADER_BYTES, Header
from tensorlift.backends.cpu.values import (
    CACHE_LINE,
    I64,
    PTR,
    SIZES,
    Bool,
    Index,
    Int,
    Pointer,
    Variable,
)

# Looking at every other thread would cost a large team more than it saves.
NEIGHBOURS_HELPED = 3


class Module:
    """A set of functions that are compiled together."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.ir = ir.Module("tensorlift")
        self.subroutines: dict[Hashable, Kernel] = {}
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
    for name in hints.keys() & types.keys():
        declared, given = hints[name], types[name]
        for kind in given.values() if isinstance(given, dict) else [given or type(None)]:
            if kind not in (declared, *get_args(declared)):
                raise TypeError(f"{emit.__qualname__} takes {declared} as `{name}`, not {kind.__name__}")


class Kernel(Builder):
    """One function of a module, which may be run by a team of threads."""

    target: Target
    thread: Int
    threads: Int
    scratch_memory: Pointer

    def __init__(self, module: Module, function: ir.Function) -> None:
        super().__init__(function, module.target)
        self.module = module
        self._scratch_used = SCRATCH_HEADER_BYTES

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

    def scratch(self, dtype: str, count: int) -> Pointer:
        start = self._scratch_used
        self._scratch_used += round_up(count * SIZES[dtype], CACHE_LINE)
        self.module.scratch_bytes = max(self.module.scratch_bytes, self._scratch_used)
        return (self.scratch_memory + start).cast(dtype)

    def call(self, key: tuple[Hashable, ...], emit: Callable[..., None], *arguments: Pointer | Index) -> None:
        """Calls a subroutine, which is emitted once per key. The key starts with its name."""
        values = [x if isinstance(x, Pointer) else self.index(x) for x in arguments]
        if key not in self.module.subroutines:
            k = self.module.function(str(key[0]), [PTR if isinstance(x, Pointer) else I64 for x in values])
            k.ir.function.linkage = "internal"
            k.ir.function.attributes.add("noinline")
            emit(k, *k.parameters(*(x.dtype if isinstance(x, Pointer) else None for x in values)))
            k.ir.ret_void()
            self.module.subroutines[key] = k
        subroutine = self.module.subroutines[key]
        self.setups |= subroutine.setups
        self.ir.call(subroutine.ir.function, [x.raw for x in values])
