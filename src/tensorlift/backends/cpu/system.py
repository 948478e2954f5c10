"""All that depends on the operating system. Where Linux offers more, the portable form does without."""

import contextlib
import ctypes
import mmap
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tensorlift.backends.cpu import cgroups, macos

if sys.platform == "win32":
    from tensorlift.backends.cpu import windows

_HUGE_PAGE = 2 << 20
_SYSTEM = Path("/sys/devices/system")


def usable_cores() -> int:
    """The cores in this process's affinity, counting hyperthreads once, and no more than its container's quota."""
    if sys.platform == "darwin":
        return max(1, macos.fast_cores())
    if sys.platform == "win32":
        return max(1, windows.usable_cores())
    if sys.platform != "linux":
        return os.cpu_count() or 1
    cores = _count_cores(os.sched_getaffinity(0))
    return max(1, min([cores, *cgroups.core_quotas()]))


def default_threads() -> int:
    """The usable cores of one NUMA node. Weights lie on a single node, and other nodes read them slowly."""
    return min(usable_cores(), max(map(_count_cores, _nodes()), default=sys.maxsize))


def team_cpus(threads: int) -> set[int] | None:
    """The NUMA node to keep a team on, if there are several and one has enough cores. The caller's own comes first."""
    nodes = _nodes()
    if len(nodes) < 2:
        return None
    here = ctypes.CDLL(None).sched_getcpu()
    large_enough = [cpus for cpus in nodes if _count_cores(cpus) >= threads]
    return max(large_enough, key=lambda cpus: here in cpus, default=None)


def thread_kept_on(cpus: set[int] | None) -> contextlib.AbstractContextManager[None]:
    # Every pass comes here, and an idle generator would cost a small model's step nearly 1%.
    return contextlib.nullcontext() if cpus is None else _with_affinity(cpus)


@contextlib.contextmanager
def _with_affinity(cpus: set[int]) -> Iterator[None]:
    before = os.sched_getaffinity(0)
    try:
        with contextlib.suppress(OSError):  # The container's CPUs may have changed since.
            os.sched_setaffinity(0, cpus)
        yield
    finally:
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, before)


def _nodes() -> list[set[int]]:
    """The CPUs that this thread may use on each NUMA node that has some."""
    if sys.platform != "linux":
        return []
    folders = sorted((_SYSTEM / "node").glob("node[0-9]*"))
    nodes = ({int(cpu.name[3:]) for cpu in folder.glob("cpu[0-9]*")} for folder in folders)
    return [allowed for cpus in nodes if (allowed := cpus & os.sched_getaffinity(0))]


def _count_cores(cpus: set[int]) -> int:
    return len({cgroups.read(_SYSTEM / f"cpu/cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in cpus})


def request_amx() -> int:
    """Asks Linux to save the tiles' registers for this process, which it must before their first use. 0 or an errno."""
    if sys.platform != "linux":
        return 0
    arch_prctl, request_permission, tile_data = map(ctypes.c_long, (158, 0x1023, 18))
    failed = ctypes.CDLL(None, use_errno=True).syscall(arch_prctl, request_permission, tile_data)
    return ctypes.get_errno() if failed else 0


def memory_bytes() -> int:
    import psutil  # Here and below, because a warm start does without it.

    return psutil.virtual_memory().total


def available_memory() -> int:
    """The bytes that this process may still take, under its container's limits, `ulimit -v` and the free memory.

    The file cache counts as free, and mapped weights are part of it.
    """
    import psutil

    headroom = [psutil.virtual_memory().available, *cgroups.memory_headroom()]
    if sys.platform != "win32":
        import resource

        limit, _ = resource.getrlimit(resource.RLIMIT_AS)
        if limit != resource.RLIM_INFINITY:
            headroom.append(limit - psutil.Process().memory_info().vms)
    return max(0, min(headroom))


def arm_features() -> frozenset[str]:
    """Which of the optional instructions that kernels use a 64-bit Arm CPU has, by LLVM's names."""
    if sys.platform == "darwin":
        return macos.arm_features()
    if sys.platform != "linux":
        return frozenset()
    getauxval = ctypes.CDLL(None).getauxval
    # AT_HWCAP's HWCAP_ATOMICS and HWCAP_ASIMDDP, and AT_HWCAP2's HWCAP2_I8MM.
    bits = {"lse": (16, 8), "dotprod": (16, 20), "i8mm": (26, 13)}
    return frozenset(name for name, (entry, bit) in bits.items() if getauxval(ctypes.c_ulong(entry)) >> bit & 1)


def yield_function() -> int:
    """The address of a C function without parameters that lets another thread have this core."""
    function = ctypes.CDLL("kernel32").SwitchToThread if sys.platform == "win32" else ctypes.CDLL(None).sched_yield
    return _address(function)


class OpenMp(NamedTuple):
    """The addresses of a runtime's functions. Only Microsoft's interface has the last."""

    fork: int = 0
    thread_number: int = 0
    thread_count: int = 0
    set_threads: int = 0


def openmp_functions(library: str) -> OpenMp | None:
    """Those of the runtime that a loaded library is linked to, if it has one.

    LLVM's and Intel's runtimes offer GNU's interface too, or on Windows Microsoft's.
    """
    queries = "omp_get_thread_num", "omp_get_num_threads"
    if sys.platform == "win32":  # It looks for no symbol in a library's dependencies.
        runtime, names = windows.loaded_library("libiomp5md"), ["_vcomp_fork", *queries, "_vcomp_set_num_threads"]
    else:
        runtime, names = ctypes.CDLL(library), ["GOMP_parallel", *queries]
    return OpenMp(*(_address(getattr(runtime, name)) for name in names)) if hasattr(runtime, names[0]) else None


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def map_file(path: Path) -> np.ndarray:
    opener = None
    if sys.platform == "win32":
        opener = windows.open_deletable
    with open(path, "rb", opener=opener) as file:
        return _with_huge_pages(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


@contextlib.contextmanager
def temporary_folder() -> Iterator[Path]:
    """One whose files may stay mapped after it ends."""
    with tempfile.TemporaryDirectory(prefix="tensorlift-", ignore_cleanup_errors=True) as name:
        try:
            yield Path(name)
        finally:
            if sys.platform == "win32":
                for path in Path(name).iterdir():
                    with contextlib.suppress(OSError):
                        windows.delete_once_closed(path)


def zeroed_memory(size: int) -> np.ndarray:
    """Page-aligned bytes that take no memory until they are touched, and that a forked process does not share."""
    # Windows has no fork, and would charge for both a copy and its original.
    access = mmap.ACCESS_WRITE if sys.platform == "win32" else mmap.ACCESS_COPY
    return _with_huge_pages(mmap.mmap(-1, max(size, 1), access=access))


def ask_for_huge_pages(address: int, size: int) -> None:
    """For memory that another allocator has just mapped. Touching it in small pages can take longer than filling it."""
    if sys.platform == "linux":
        skipped = -address % mmap.PAGESIZE
        _advise(address + skipped, size - skipped, mmap.MADV_HUGEPAGE)


def allow_reclaim(address: int, size: int) -> None:
    """Until these pages are written again, the system may take them back when it runs short."""
    if sys.platform == "linux":
        _advise(address, size, mmap.MADV_FREE)


def _advise(address: int, size: int, advice: int) -> None:
    ctypes.CDLL(None).madvise(ctypes.c_void_p(address), ctypes.c_size_t(size), advice)


def _with_huge_pages(memory: mmap.mmap) -> np.ndarray:
    if sys.platform == "linux" and len(memory) >= _HUGE_PAGE:
        with contextlib.suppress(OSError):  # A kernel may be built without them.
            memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8)
