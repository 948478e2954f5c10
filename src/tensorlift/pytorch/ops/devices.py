"""Which backend a tensor's kernels come from."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from torch import Tensor

from tensorlift.backends.gpu import device
from tensorlift.errors import TensorliftError

_interpreting: list[None] = []


@contextmanager
def interpreted() -> Iterator[None]:
    """While this lasts, on all threads, the ops run the GPU's kernels on CPU tensors. It needs TRITON_INTERPRET=1."""
    if device.open_device().type != "cpu":
        raise TensorliftError("interpreted() needs TRITON_INTERPRET=1")
    _interpreting.append(None)
    try:
        yield
    finally:
        _interpreting.pop()


def has_kernels(x: Tensor) -> bool:
    return x.is_cpu or (x.is_cuda and is_usable(x.device.index))


def is_usable(index: int) -> bool:
    return device.obstacle_on(index) is None


def uses_gpu(x: Tensor) -> bool:
    return x.is_cuda or bool(_interpreting)


@cache
def gpu_kernels() -> Any:
    device.open_device()
    from tensorlift.backends.gpu import ops

    return ops
