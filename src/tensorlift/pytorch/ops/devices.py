"""Which backend a tensor's kernels come from."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from types import ModuleType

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


def gpu_obstacle(index: int) -> str:
    """What the kernels lack on a GPU, if anything. Dynamo takes the result as a constant."""
    return device.obstacle_on(index) or ""


def uses_gpu(x: Tensor) -> bool:
    return x.is_cuda or bool(_interpreting)


@cache
def gpu_kernels() -> ModuleType:
    device.open_device()
    from tensorlift.backends.gpu import ops

    return ops
