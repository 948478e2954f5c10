"""Calls generated kernels on tensors. A kernel is compiled once for its tensors' types, whatever their sizes."""

import os
import threading
import warnings
from collections.abc import Callable, Hashable
from functools import cache
from typing import Any

import torch

from tensorlift.backends import files
from tensorlift.backends.cpu import system
from tensorlift.backends.cpu.ops.openmp import ArrayForm, Form, LoadedKernel, compile_kernel
from tensorlift.backends.cpu.targets import Target, select_target
from tensorlift.compiler import cache as stored
from tensorlift.forks import awaited_by_forks
from tensorlift.pytorch.ops.devices import gpu_kernels, uses_gpu

# With fewer elements than this, waking other threads takes longer than it saves.
_SERIAL_BELOW = 1 << 14

_kernels: dict[Hashable, LoadedKernel] = {}
_compiling = threading.Lock()
awaited_by_forks(_compiling)


def threads_for(elements: int) -> int:
    return 1 if elements < _SERIAL_BELOW or not _openmp() else torch.get_num_threads()


def target() -> Target:
    return _target(os.environ.get("TENSORLIFT_CPU"))


def with_rows(x: Any) -> Any:
    """An optional tensor, copied only if its last axis is not contiguous."""
    return x if x is None or x.stride(-1) == 1 else x.contiguous()


def launch(emit: Callable[..., None], threads: int, *arguments: Any) -> None:
    """Tensors, integers and floats reach the kernel as values, and anything else as a constant.

    On a GPU, the kernel of the same name runs in its place.
    """
    if uses_gpu(next(x for x in arguments if isinstance(x, torch.Tensor))):
        return getattr(gpu_kernels(), emit.__name__)(*arguments)
    key: list[Any] = [emit, target()]
    slots: list[Any] = []
    for x in arguments:
        if isinstance(x, torch.Tensor):
            key.append((x.dtype, x.dim()))
            slots += (x.data_ptr(), *x.shape, *x.stride())
        elif type(x) in (int, float):
            key.append(type(x))
            slots.append(x)
        else:
            key.append(x)
    (_kernels.get(tuple(key)) or _load(*key))(threads, slots)


def _load(emit: Callable[..., None], target: Target, *kinds: Any) -> LoadedKernel:
    forms: list[Form] = [ArrayForm(str(x[0]).removeprefix("torch."), x[1]) if type(x) is tuple else x for x in kinds]
    options = {"kernel": emit.__name__, "target": str(target), "arguments": repr(forms)}
    with _compiling:
        if (key := (emit, target, *kinds)) not in _kernels:
            folder = stored.kernel(
                options, lambda to: (to / files.CODE).write_bytes(compile_kernel(target, emit, forms))
            )
            _kernels[key] = LoadedKernel((folder / files.CODE).read_bytes(), forms, _openmp())
        return _kernels[key]


@cache
def _target(setting: str | None) -> Target:
    return select_target()


@cache
def _openmp() -> tuple[int, ...] | None:
    functions = system.openmp_functions(torch._C.__file__)
    if functions is None:
        warnings.warn("this PyTorch has no GNU OpenMP interface, so tensorlift's ops run on one thread", stacklevel=1)
    return functions
