"""Windows's own ways to count cores, find libraries and delete files."""

import ctypes
import msvcrt
import os
import sys
from ctypes.wintypes import DWORD, HANDLE
from pathlib import Path

import numpy as np

assert sys.platform == "win32"  # Type checkers on other systems stop here.

# SYSTEM_LOGICAL_PROCESSOR_INFORMATION. Each record is a core, a cache, a node or a package, with a mask of its CPUs.
_PROCESSOR_RECORD = np.dtype([("cpus", np.uint64), ("kind", np.uint32), ("rest", "V20")])
_CORE = 0
_THIS_PROCESS = _NO_HANDLE = HANDLE(-1)
_GENERIC_READ, _SHARE_READ_WRITE_DELETE, _OPEN_EXISTING = DWORD(1 << 31), 7, 3

_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
_kernel32.CreateFileW.restype = _kernel32.GetModuleHandleW.restype = HANDLE


def usable_cores() -> int:
    """Those in the process's affinity. Windows shows a process one group of at most 64 CPUs."""
    records = np.zeros(1024, _PROCESSOR_RECORD)
    _kernel32.GetLogicalProcessorInformation(records.ctypes, ctypes.byref(DWORD(records.nbytes)))
    allowed, present = ctypes.c_uint64(), ctypes.c_uint64()
    _kernel32.GetProcessAffinityMask(_THIS_PROCESS, ctypes.byref(allowed), ctypes.byref(present))
    cores = records["cpus"][records["kind"] == _CORE]
    # A process with threads in several groups has no mask.
    return int(np.count_nonzero(cores & allowed.value if allowed.value else cores))


def loaded_library(name: str) -> ctypes.CDLL | None:
    handle = _kernel32.GetModuleHandleW(name)
    return ctypes.CDLL(name, handle=handle) if handle else None


def open_deletable(path: str, flags: int) -> int:
    """An opener for reading, after which `delete_once_closed` is allowed."""
    handle = _kernel32.CreateFileW(path, _GENERIC_READ, _SHARE_READ_WRITE_DELETE, None, _OPEN_EXISTING, 0, None)
    if handle == _NO_HANDLE.value:
        error = ctypes.get_last_error()
        raise OSError(None, ctypes.FormatError(error), path, error)
    return msvcrt.open_osfhandle(handle, flags)


def delete_once_closed(path: Path) -> None:
    """A mapped file cannot be deleted outright. This takes effect with its last user, even one that is killed."""
    os.close(os.open(path, os.O_RDONLY | os.O_TEMPORARY))
