"""What a model's state dict held when it was compiled, and whether another can take its place."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping

import msgspec
import torch
from torch import Tensor

from tensorlift.errors import BadTypeError, BadValueError
from tensorlift.frontend.untouched import memory_of

_HASHED_VALUES = 1 << 20


class Parameter(msgspec.Struct, frozen=True, array_like=True):
    """`dtype` is the type that it was compiled in. Tied names have the same `first_name`."""

    shape: tuple[int, ...]
    dtype: str
    first_name: str


class StateLayout(msgspec.Struct, frozen=True):
    parameters: dict[str, Parameter]
    # The digest of each buffer's values, which the Program may hold as constants. None for state that is no tensor.
    others: dict[str, str | None]
    # Tensors that share a parameter's memory. They change with it in PyTorch, and are constants here.
    views: list[str]


def layout_of(model: torch.nn.Module, dtype_of: Callable[[str], torch.dtype]) -> StateLayout:
    first_names = {x: name for name, x in model.named_parameters()}
    parameters = {
        name: Parameter(tuple(x.shape), str(dtype_of(name)).removeprefix("torch."), first_names[x])
        for name, x in model.named_parameters(remove_duplicate=False)
    }
    buffers = dict(model.named_buffers(remove_duplicate=False))
    others = (name for name in model.state_dict() if name not in parameters)
    digests = {name: _digest(buffers[name]) if name in buffers else None for name in others}
    return StateLayout(parameters, digests, _views_of_parameters(model))


def _views_of_parameters(model: torch.nn.Module) -> list[str]:
    memory = set(map(memory_of, model.parameters())) - {0}
    return [
        f"{path}.{name}".removeprefix(".")
        for path, part in model.named_modules()
        for name, x in (vars(part) | part._buffers).items()
        if isinstance(x, Tensor) and not isinstance(x, torch.nn.Parameter) and memory_of(x) in memory
    ]


def tensor_reader(layout: StateLayout, state_dict: object, needed: Iterable[str]) -> Callable[[str], Tensor]:
    """Checks the whole state dict first. The reader gives a parameter on the CPU, in the type that was compiled."""
    if not isinstance(state_dict, Mapping):
        raise BadTypeError(f"update_weights takes a state dict, not {type(state_dict).__name__}")
    if layout.views:
        raise BadValueError(
            f"{layout.views[0]} is a view of a parameter, and its old values are compiled into the model. "
            "Load the model again, or take that view in forward"
        )
    names_given: dict[str, list[str]] = defaultdict(list)
    for name, value in state_dict.items():
        if parameter := layout.parameters.get(name):
            _check_parameter(name, _as_tensor(name, value), parameter)
            names_given[parameter.first_name].append(name)
        elif name not in layout.others:
            raise BadValueError(f"the state dict has {name}, which the model lacks.{_naming_hint(layout, name)}")
        elif (digest := layout.others[name]) and _digest(_as_tensor(name, value)) != digest:
            raise BadValueError(
                f"the buffer {name} has changed, and a buffer's values are compiled into the model. "
                "Load the model again, or make that buffer an nn.Parameter with requires_grad=False"
            )
    if missing := [name for name in needed if layout.parameters[name].first_name not in names_given]:
        more = f" and {len(missing) - 1} more" if missing[1:] else ""
        raise BadValueError(f"the state dict lacks {missing[0]}{more}. It must hold every weight that the model uses")
    for first, *aliases in names_given.values():
        for alias in aliases:
            if not _same_values(state_dict[first], state_dict[alias]):
                raise BadValueError(f"{first} and {alias} differ, but the model was compiled with them tied")

    def read(name: str) -> Tensor:
        parameter = layout.parameters[name]
        given: Tensor = state_dict[names_given[parameter.first_name][0]].detach()
        converted = given.to(getattr(torch, parameter.dtype))
        if converted.dtype == torch.float16 != given.dtype and (converted.isinf() & given.isfinite()).any():
            raise BadValueError(f"the tensor {name} has a value too large for float16, which the model was loaded in")
        return converted.cpu()

    return read


def _as_tensor(name: str, value: object) -> Tensor:
    if not isinstance(value, Tensor):
        raise BadTypeError(f"{name} must be a tensor, not {type(value).__name__}")
    is_wrapper = type(value).__torch_dispatch__ is not Tensor.__torch_dispatch__
    if value.is_meta or value.layout != torch.strided or is_wrapper:
        raise BadValueError(f"{name} must be a whole, dense tensor with values, and not a meta, sparse or sharded one")
    return value


def _check_parameter(name: str, given: Tensor, parameter: Parameter) -> None:
    if given.shape != parameter.shape:
        raise BadValueError(f"{name} has the shape {list(given.shape)}, and the model's is {list(parameter.shape)}")
    compiled = getattr(torch, parameter.dtype)
    # Narrower floats and integers come with scales, which a conversion would ignore.
    are_plain_floats = all(x.is_floating_point and x.itemsize > 1 for x in (given.dtype, compiled))
    if given.dtype != compiled and not are_plain_floats:
        raise BadValueError(
            f"{name} is {str(given.dtype).removeprefix('torch.')}, and the model's is {parameter.dtype}"
        )


def _naming_hint(layout: StateLayout, name: object) -> str:
    """torch.compile, DDP and PEFT each put a prefix before every name."""
    if known := [x for x in layout.parameters if str(name).endswith(f".{x}")]:
        return f" Remove the prefix {str(name).removesuffix(max(known, key=len))!r} from its names"
    return f" Its names are like {next(iter(layout.parameters), '')}"


def _same_values(first: Tensor, second: Tensor) -> bool:
    if (first.data_ptr(), first.stride(), first.dtype) == (second.data_ptr(), second.stride(), second.dtype):
        return True
    return torch.equal(first, second.to(first.device))


def _digest(buffer: Tensor) -> str:
    """A checkpoint's 16-bit buffers are compiled as float32, so the narrower floats count as that."""
    found = hashlib.sha256(repr(tuple(buffer.shape)).encode())
    for part in buffer.detach().reshape(-1).split(_HASHED_VALUES):
        is_narrow = part.is_floating_point() and part.itemsize < 4
        found.update((part.float() if is_narrow else part).numpy(force=True).tobytes())
    return found.hexdigest()
