"""Tensors as kernels take them: a pointer, and then its strides. Sizes are arguments, since a script's change."""

from typing import TypeAlias

import torch
import triton
import triton.language as tl
from torch import Tensor

from tensorlift.backends.gpu.device import launching_on
from tensorlift.backends.gpu.maths import FUSED, Int, Pointer

Array: TypeAlias = tl.tuple


def launch(function: triton.JITFunction, device: torch.device, grid: tuple[int, ...], /, **arguments: object) -> None:
    """None reaches the kernel as a constant, so what is absent costs nothing."""
    if all(grid):
        with launching_on(device):
            function[grid](**{name: array(x) for name, x in arguments.items()}, **FUSED)


def array(x: object) -> Array:
    return (x.detach(), *x.stride()) if isinstance(x, Tensor) else x


@triton.jit
def at(x: Array, first: Int, second: Int = None, third: Int = None) -> Pointer:
    """A tensor may have more than 2³¹ elements."""
    place = x[0] + tl.cast(first, tl.int64) * x[1]
    if second is not None:
        place += tl.cast(second, tl.int64) * x[2]
    if third is not None:
        place += tl.cast(third, tl.int64) * x[3]
    return place
