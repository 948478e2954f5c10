"""Runs a kernel on buffers that each lie between unreadable pages, and turns a fault into an exception."""

import ctypes
import mmap
import platform
import signal
from collections import Counter, defaultdict
from functools import cache
from typing import NamedTuple

import numpy as np

from tensorlift.backends.cpu import jit
from tensorlift.backends.cpu.builder import Module
from tensorlift.backends.cpu.targets import Target
from tensorlift.backends.cpu.team import Header
from tensorlift.backends.cpu.values import I32, I64, PTR, VOID, Int

# A buffer that does not fill its pages touches only one of its guards, so kernels run once against each.
SIDES = "start", "end"
# Far more than one page, since an access that is a row out skips the pages in between.
GUARD_BYTES = 1 << 20
MOST_THREADS = 64

# How often each kernel has finished between guards, by the name of its class or function.
finished = Counter()

HAS_GUARDS = platform.libc_ver()[0] == "glibc"
_libc = ctypes.CDLL(None) if HAS_GUARDS else None
# glibc's values, and its layouts of siginfo_t and struct sigaction in int64 slots.
_SA_SIGINFO, _SA_NODEFER, _FAULT_ADDRESS_SLOT, _FLAGS_SLOT = 4, 0x40000000, 2, 17
_NO_FAULT = -1


class GuardFault(AssertionError):
    pass


class _Region:
    def __init__(self, size):
        self._mapping = mmap.mmap(-1, size + 2 * GUARD_BYTES, mmap.MAP_PRIVATE)
        self.start = address_of(np.frombuffer(self._mapping, np.uint8)) + GUARD_BYTES
        self.end = self.start + size
        for guard in self.start - GUARD_BYTES, self.end:
            assert _libc.mprotect(ctypes.c_void_p(guard), ctypes.c_size_t(GUARD_BYTES), 0) == 0


# By size. Mapping and first touching them would take longer than the kernels do.
_regions = defaultdict(list)


class _Placed(NamedTuple):
    name: str
    start: int
    size: int


class Fence:
    """Buffers whose start or end, by `side`, is flush against a guard. They last until the next fence is made."""

    def __init__(self, side):
        self._side, self._taken, self._placed = side, Counter(), []

    def place(self, name, size):
        """The address of a buffer with no defined contents."""
        room = max(mmap.PAGESIZE, 1 << (size - 1).bit_length())
        if self._taken[room] == len(_regions[room]):
            _regions[room].append(_Region(room))
        region = _regions[room][self._taken[room]]
        self._taken[room] += 1
        start = region.start if self._side == "start" else region.end - size
        self._placed.append(_Placed(name, start, size))
        return start

    def copy(self, name, address, size):
        ctypes.memmove(start := self.place(name, size), address, size)
        return start

    def array(self, name, values):
        return self.copy(name, address_of(values), values.nbytes)

    def integers(self, name, values):
        return self.array(name, np.array(values, np.int64))

    def run(self, kernel, function, arguments, threads):
        """Each thread's share in turn. `arguments` is the address of their table."""
        assert threads <= MOST_THREADS
        fault = _trap().run(function, arguments, threads)
        if fault != _NO_FAULT:
            raise GuardFault(f"{kernel} touched {self._describe(fault)}")
        finished[kernel.partition(" ")[0]] += 1

    def _describe(self, address):
        for name, start, size in self._placed:
            if start - GUARD_BYTES <= address < start + size + GUARD_BYTES:
                return f"byte {address - start} of {name}, which has {size}"
        return f"the address {address:#x}, which is near none of its buffers"


def address_of(values):
    return values.ctypes.data


def view(address, count, dtype):
    return np.frombuffer((ctypes.c_char * (count * np.dtype(dtype).itemsize)).from_address(address), dtype)


class _Trap:
    """Native code that calls a kernel under a handler of SIGSEGV, which jumps back out of it."""

    def __init__(self):
        self._memory = np.zeros((4, 128), np.int64)
        self._fault, self._jump, self._ours, self._theirs = map(address_of, self._memory)
        # Of scratch memory, a kernel that was compiled to be movable touches only the headers.
        self._headers = np.zeros((MOST_THREADS, Header.SLOTS), np.int64)
        self._headers[:, Header.STRIDE] = self._headers.strides[0]
        module = Module(Target())
        self._emit_handler(module.function("on_fault", [I32, PTR, PTR]))
        self._emit_call(module.function("trapped", [I64, PTR, I64], I64))
        self._library = jit.Library(jit.object_code(str(module.ir), Target()), ["on_fault", "trapped"])
        # The handler never returns, so the signal must not be blocked while it runs.
        self._memory[2, [0, _FLAGS_SLOT]] = self._library["on_fault"], _SA_SIGINFO | _SA_NODEFER
        self.run = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 4)(self._library["trapped"])

    def _emit_handler(self, k):
        _, information, _ = k.parameters(None, "int64", "byte")
        k.index(self._fault).as_pointer("int64")[0] = information[_FAULT_ADDRESS_SLOT]
        _call(k, _libc._longjmp, I64(self._jump), I32(1))
        k.ir.unreachable()

    def _emit_call(self, k):
        function, arguments, threads = k.parameters(None, "int64", None)
        fault, headers = (k.index(x).as_pointer("int64") for x in (self._fault, address_of(self._headers)))
        fault[0] = _NO_FAULT
        for thread in k.range(threads):
            headers[thread * self._headers.shape[1]] = 0
        _call(k, _libc.sigaction, I32(int(signal.SIGSEGV)), I64(self._ours), I64(self._theirs))
        with k.when(_call(k, _libc._setjmp, I64(self._jump)).equals(0)):
            for thread in k.range(threads):
                scratch = headers + thread * self._headers.shape[1]
                function.call(VOID, arguments.raw, thread.raw, threads.raw, scratch.raw)
        _call(k, _libc.sigaction, I32(int(signal.SIGSEGV)), I64(self._theirs), I64(0))
        k.ir.ret(fault[0].raw)


_trap = cache(_Trap)


def _call(k, function, *arguments):
    return Int(k, k.index(ctypes.cast(function, ctypes.c_void_p).value).call(I32, *arguments))
