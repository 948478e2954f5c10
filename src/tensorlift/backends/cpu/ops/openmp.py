"""Runs one kernel on the threads of an OpenMP runtime that the process already has.

A team of our own would spin while that runtime's threads work, and they while ours do.
"""

import ctypes
import struct
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from tensorlift.backends.cpu import jit, system
from tensorlift.backends.cpu.builder import Module
from tensorlift.backends.cpu.ops.arrays import Array, Floats
from tensorlift.backends.cpu.targets import Target
from tensorlift.backends.cpu.team import Header
from tensorlift.backends.cpu.values import I32, I64, PTR, VOID, Int

# The slots before a kernel's own arguments. The first four are a `system.OpenMp`.
_FORK, _THREAD_NUMBER, _THREAD_COUNT, _SET_THREADS, _THREADS, _SCRATCH, _HEADER_SLOTS = range(7)


class ArrayForm(NamedTuple):
    """An array takes a slot for its address, then one for each size and each stride."""

    dtype: str
    rank: int


# `int` and `float` each take a slot, and any other named tuple is a record of forms. The rest are constants, on which
# the kernel is specialised.
Form = ArrayForm | type[int] | type[float] | Hashable


def compile_kernel(target: Target, emit: Callable[..., None], forms: Mapping[str, Form]) -> bytes:
    module = Module(target)
    body, table = module.team_function(emit.__name__)
    body.ir.function.attributes.add("noinline")
    slots = (table[slot] for slot in count(_HEADER_SLOTS))
    emit(body, **{name: _argument(form, slots) for name, form in forms.items()})
    body.finish()
    _add_entries(module, body.ir.function)
    return jit.object_code(str(module.ir), target)


def _argument(form: Any, slots: Iterator[Int]) -> object:
    if isinstance(form, ArrayForm):
        base = next(slots).as_pointer(form.dtype)
        shape, strides = (tuple(next(slots) for _ in range(form.rank)) for _ in range(2))
        return Array(Floats(base.k, base.raw, form.dtype) if "float" in form.dtype else base, shape, strides)
    if hasattr(form, "_make"):
        return form._make(_argument(field, slots) for field in form)
    if form is float:
        return next(slots).resized(I32).as_float()
    return next(slots) if form is int else form


def _layout(form: Form) -> str:
    if isinstance(form, ArrayForm):
        return f"{1 + 2 * form.rank}q"
    if isinstance(form, tuple):
        return "".join(map(_layout, form))
    return "f4x" if form is float else "q" if form is int else ""


def _add_entries(module: Module, body: ir.Function) -> None:
    """`launch(table)` runs the body on each thread, and `scratch_bytes()` says what memory each needs."""
    k = module.function("member", [PTR])
    (table,) = k.parameters("int64")
    thread, threads = (Int(k, table[slot].call(I32)).resized(I64) for slot in (_THREAD_NUMBER, _THREAD_COUNT))
    scratch = table[_SCRATCH].as_pointer("byte") + thread * module.scratch_bytes
    k.ir.call(body, [table.raw, thread.raw, threads.raw, scratch.raw])
    k.ir.ret_void()
    member = k.ir.function

    k = module.function("launch", [PTR])
    (table,) = k.parameters("int64")
    threads, scratch = table[_THREADS], table[_SCRATCH].as_pointer("byte")
    for thread in k.range(threads):
        header = (scratch + thread * module.scratch_bytes).cast("int64")
        header[Header.NEXT_ITEM], header[Header.STRIDE] = 0, module.scratch_bytes
    with k.when(threads > 1):
        if "windows" in module.target.triple:
            is_parallel, argument_count = I32(1), I32(1)
            table[_SET_THREADS].call(VOID, threads.resized(I32).raw)
            table[_FORK].call(VOID, is_parallel, argument_count, member, table.raw)
        else:
            table[_FORK].call(VOID, member, table.raw, threads.resized(I32).raw, I32(0))
    with k.when(threads <= 1):
        k.ir.call(body, [table.raw, I64(0), I64(1), scratch.raw])
    k.ir.ret_void()

    module.function("scratch_bytes", [], I64).ir.ret(I64(module.scratch_bytes))


class _Scratch(threading.local):
    """Each calling thread has its own, so calls need no lock."""

    memory = np.zeros(0, np.uint8)
    address = 0


_scratch = _Scratch()


class LoadedKernel:
    """`runtime` is from `system.openmp_functions`. Without one, a call must ask for one thread."""

    def __init__(self, code: bytes, forms: Mapping[str, Form], runtime: tuple[int, ...] | None) -> None:
        self._library = jit.Library(code, ["launch", "scratch_bytes"])
        self._launch = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(self._library["launch"])
        self._scratch_bytes = ctypes.CFUNCTYPE(ctypes.c_int64)(self._library["scratch_bytes"])()
        self._runtime = runtime or system.OpenMp()
        self._pack = struct.Struct(f"<{_HEADER_SLOTS}q{''.join(map(_layout, forms.values()))}").pack

    def __call__(self, threads: int, slots: Sequence[int | float]) -> None:
        if len(_scratch.memory) < threads * self._scratch_bytes:
            _scratch.memory = system.zeroed_memory(threads * self._scratch_bytes)
            _scratch.address = _scratch.memory.ctypes.data
        self._launch(self._pack(*self._runtime, threads, _scratch.address, *slots))
