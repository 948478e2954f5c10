"""What must hold of an op's arguments before native code sees them. Each error names its argument."""

from collections.abc import Sequence
from numbers import Real

import torch
from torch.autograd import forward_ad

from tensorlift.errors import BadTypeError, BadValueError
from tensorlift.pytorch.ops.devices import gpu_obstacle

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
INTEGERS = (torch.int32, torch.int64)
_LARGEST = torch.finfo(torch.float32).max
_is_transformed = torch._C._are_functorch_transforms_active


def given(optional: Sequence[str] = (), **tensors: object) -> None:
    """What only Python can see: PyTorch's dispatcher would convert a number, and would drop a tangent in silence."""
    has_tangents, is_transformed = forward_ad._current_level >= 0, _is_transformed()
    for name, x in tensors.items():
        if not isinstance(x, torch.Tensor):
            if x is None and name in optional:
                continue
            raise BadTypeError(f"`{name}` must be a tensor, not {type(x).__name__}")
        if x.layout != torch.strided or x.is_nested:
            raise BadTypeError(f"`{name}` must be a dense tensor")
        if has_tangents and forward_ad.unpack_dual(x).tangent is not None:
            raise BadValueError(f"`{name}` has a tangent, and tensorlift's ops have no forward-mode derivative")
        if is_transformed and x.requires_grad:
            raise BadValueError(f"`{name}` is inside a torch.func transform, where tensorlift's ops have no derivative")


def number(name: str, value: object, least: float = -_LARGEST) -> float:
    if not isinstance(value, (float, Real, torch.SymInt, torch.SymFloat)):
        raise BadTypeError(f"`{name}` must be a number, not {type(value).__name__}")
    if not least <= value <= _LARGEST:  # type: ignore[operator]
        raise BadValueError(f"`{name}` must be finite{'' if least < 0 else f' and at least {least}'}, not {value}")
    return float(value)


def expect(
    name: str,
    x: torch.Tensor | None,
    shape: Sequence[int | str] | None = None,
    beside: torch.Tensor | None = None,
    dtypes: Sequence[torch.dtype] = FLOATS,
) -> None:
    """A letter in `shape` stands for any size. Tensors are all on the CPU, on one GPU or on the meta device."""
    if x is None:
        return
    if x.dtype not in dtypes:
        raise BadTypeError(f"`{name}` must be {' or '.join(map(str, dtypes))}, not {x.dtype}")
    if not (x.is_cpu or x.is_cuda or x.is_meta):
        raise BadValueError(f"`{name}` must be on the CPU or a CUDA device, not on {x.device}")
    if beside is not None and x.device != beside.device:
        raise BadValueError(f"`{name}` is on {x.device}, and the first argument on {beside.device}")
    if shape is None or (type(shape) is torch.Size and shape == x.shape):
        return
    if x.dim() != len(shape) or [want for want, size in zip(shape, x.shape) if type(want) is not str and want != size]:  # noqa: B905
        raise BadValueError(f"`{name}` must have shape [{', '.join(map(str, shape))}], not {list(x.shape)}")


def expect_rows(name: str, x: torch.Tensor) -> None:
    expect(name, x)
    if not x.dim():
        raise BadValueError(f"`{name}` must have at least one axis")


def required(name: str, x: torch.Tensor | None, needed: bool) -> None:
    if needed and x is None:
        raise BadValueError(f"`{name}` is needed for the gradients that are wanted")


def is_plain(*tensors: torch.Tensor | None) -> bool:
    """A subclass, or another layout, may have its own way to compute a function."""
    return all(
        x is None or (type(x) in (torch.Tensor, torch.nn.Parameter) and x.layout == torch.strided and not x.is_nested)
        for x in tensors
    )


def unsupported(*tensors: torch.Tensor | None) -> str | None:
    """Why the ops cannot take these tensors, for callers that can leave them to PyTorch."""
    if torch.compiler.is_exporting():
        return "tensors of torch.export"  # Whatever reads that graph, such as `load`, knows only PyTorch's own ops.
    if _is_transformed():
        return "tensors of a torch.func transform"
    for x in tensors:
        if x is None:
            continue
        if not (x.is_cpu or x.is_cuda) or x.dtype not in FLOATS:
            return f"{x.dtype} on {x.device.type}"
        if x.is_cuda and (obstacle := gpu_obstacle(x.device.index)):
            return f"{x.dtype} on cuda, where the kernels need {obstacle}"
    return None
