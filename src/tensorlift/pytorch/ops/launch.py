"""Calls generated kernels on tensors. A kernel is compiled once for its tensors' types, whatever their sizes."""

import math
import os
import threading
import warnings
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor

from tensorlift.backends import files
from tensorlift.backends.cpu import system
from tensorlift.backends.cpu.ops.openmp import ArrayForm, Form, LoadedKernel, compile_kernel
from tensorlift.backends.cpu.targets import Target, select_target
from tensorlift.compiler import cache as stored
from tensorlift.errors import BadValueError
from tensorlift.forks import awaited_by_forks
from tensorlift.pytorch.ops.devices import gpu_kernels, uses_gpu

T = TypeVar("T", Tensor, Tensor | None)

# With fewer elements than this, waking other threads takes longer than it saves.
_SERIAL_BELOW = 1 << 14

_kernels: dict[object, LoadedKernel] = {}
_compiling = threading.Lock()
awaited_by_forks(_compiling)


def threads_for(elements: int) -> int:
    return 1 if elements < _SERIAL_BELOW or not _openmp() else torch.get_num_threads()


def target() -> Target:
    return _target(os.environ.get("TENSORLIFT_CPU"))


def with_rows(x: T) -> T:
    """It is copied only if its last axis is not contiguous."""
    return x if x is None or x.stride(-1) == 1 else x.contiguous()


def as_matrix(x: T) -> T:
    return x if x is None else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def launch(emit: Callable[..., None], threads: int, /, **arguments: Any) -> None:
    """Tensors, integers and floats reach the kernel as values, in a named tuple too. Anything else is a constant.

    On a GPU, the kernel of the same name runs in its place.
    """
    for first in arguments.values():
        if isinstance(first, Tensor):
            break
    if uses_gpu(first):
        if (kernel := getattr(gpu_kernels(), emit.__name__, None)) is None:
            raise BadValueError(f"{emit.__name__} has no GPU kernel, so its tensors must be on the CPU")
        return kernel(**arguments)
    slots: list[int | float] = []
    key = emit, target(), tuple(arguments), tuple(_forms(arguments.values(), slots))
    (_kernels.get(key) or _load(*key))(threads, slots)


def _forms(values: Iterable[Any], slots: list[int | float]) -> list[Form]:
    """What a kernel is compiled for. What it reads when it is called goes to `slots`."""
    forms: list[Form] = []
    for x in values:
        if isinstance(x, Tensor):
            forms.append(_array_form(x.dtype, x.dim()))
            slots += (x.data_ptr(), *x.shape, *x.stride())
        elif type(x) in (int, float):
            forms.append(type(x))
            slots.append(x)
        else:
            forms.append(x._make(_forms(x, slots)) if hasattr(x, "_make") else x)
    return forms


@cache
def _array_form(dtype: torch.dtype, rank: int) -> ArrayForm:
    return ArrayForm(str(dtype).removeprefix("torch."), rank)


def _load(emit: Callable[..., None], target: Target, names: tuple[str, ...], kinds: tuple[Form, ...]) -> LoadedKernel:
    forms = dict(zip(names, kinds, strict=True))
    options = {"kernel": emit.__name__, "target": str(target), "arguments": repr(forms)}
    with _compiling:
        if (key := (emit, target, names, kinds)) not in _kernels:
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
