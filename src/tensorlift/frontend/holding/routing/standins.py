"""What all stand-ins share: they pass for tensors, and send every call to the mode that made them."""

import sys
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from types import FrameType
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.overrides import handle_torch_function

from tensorlift.frontend.holding.routing.claims import refuse
from tensorlift.frontend.locations import Op, is_library

PLAIN_LOOP = "Pick an expert's rows with torch.where(ids == expert), and add its results up with index_add_."
_BINARY = "add sub mul truediv floordiv mod pow matmul and or"
_OPERATORS = [prefix + name for name in _BINARY.split() for prefix in ("", "r", "i")]
_OPERATORS += ["neg", "abs", "invert", "eq", "ne", "lt", "le", "gt", "ge", "bool", "iter", "getitem", "setitem"]


@cache
def method(name: str) -> Op:
    """Unlike `Tensor`'s own, this takes a stand-in as well as a tensor."""

    def call(self: object, *args: object, **kwargs: object) -> object:
        return getattr(self, name)(*args, **kwargs)

    call.__name__ = name
    return call


def _sender(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: handle_torch_function(method(name), (self,), self, *args, **kwargs)


def is_users(frame: FrameType) -> bool:
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    return not is_library(frame.f_code.co_filename) and package not in sys.stdlib_module_names and package != "sympy"


class StandIn:
    # Without a dict, a stand-in is no part of the Python state that loops and skips are checked for.
    __slots__ = ()
    __hash__ = object.__hash__

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` reads this, so the user's code takes the branch that it takes in PyTorch."""
        caller = sys._getframe(1)
        return self.real_type() if is_users(caller) or caller.f_code is torch.is_tensor.__code__ else type(self)

    def real_type(self) -> type:
        return Tensor

    def answer(self, func: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
        """The result of a call of which this is an argument."""
        unsupported(func.__name__)

    @classmethod
    def __torch_function__(cls, func: Op, *call: object) -> NoReturn:
        unsupported(func.__name__)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not (name == "astype" or callable(getattr(Tensor, name, None))):
            raise AttributeError(f"what depends on the tokens' choice of experts has no `{name}` while it is traced")
        return partial(_sender(name), self)

    def __index__(self) -> int:
        refuse("this needs a Python number that depends on which experts the tokens chose.", PLAIN_LOOP)

    def __len__(self) -> int:
        return self.__index__()


for _name in _OPERATORS:
    setattr(StandIn, f"__{_name}__", _sender(f"__{_name}__"))


def unsupported(name: str) -> NoReturn:
    refuse(f"`{name}` is not supported here: it does not treat each of an expert's rows on its own.", PLAIN_LOOP)


def leaves(value: object) -> Iterator[object]:
    if isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves(item)
    else:
        yield value


def replaced(value: Any, change: Callable[[Any], object]) -> Any:
    """The same arguments, with each leaf changed."""
    if type(value) in (list, tuple):
        return type(value)(replaced(item, change) for item in value)
    return {key: replaced(item, change) for key, item in value.items()} if type(value) is dict else change(value)


def is_writing(func: Op, kwargs: dict[str, Any]) -> bool:
    """By PyTorch's conventions, whether a call changes its first argument."""
    name = getattr(func, "__name__", "")
    is_operator = name == "__setitem__" or (name.startswith("__i") and name[3:-2] in _BINARY.split())
    return is_operator or (name.endswith("_") and not name.endswith("__")) or bool(kwargs.get("inplace"))


def same_sizes(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Adds no guard on the number of tokens."""
    return len(first) == len(second) and all(statically_known_true(x == y) for x, y in zip(first, second, strict=True))


def storage_of(tensor: Tensor) -> int:
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage()._cdata
