"""Finds the line of the user's code that an op came from."""

import inspect
import os
import traceback
from collections.abc import Callable, Iterable, Sized
from importlib.util import find_spec
from types import CodeType, FrameType
from typing import NamedTuple

import torch
from torch.fx import traceback as fx_traceback
from torch.overrides import TorchFunctionMode

# Where no line of the user's is to be found, as in a model made of torch.nn's modules alone.
IN_TORCH = "<torch.nn>:0"
# einops only spells reshapes, so the line that calls it says more than its own.
_PACKAGES = filter(None, map(find_spec, ("torch", "tensorlift", "einops")))
_LIBRARY_FOLDERS = tuple(folder + os.sep for x in _PACKAGES for folder in x.submodule_search_locations or ())

# A call, as a `TorchFunctionMode` is shown it.
Op = Callable[..., object]
Args = tuple[object, ...]
Kwargs = dict[str, object] | None


class Origin(NamedTuple):
    """Where a guard arose. Its own frame cannot tell, since PyTorch skips the frames of code that `exec` runs."""

    line: str  # the user's, of the op that it arose in or before
    is_in_op: bool


class RecordLines(TorchFunctionMode):
    """Export records only frames named `forward`, which would hide the lines of helper functions."""

    def __init__(self, outermost: CodeType, guards: Sized, origins: list[Origin]) -> None:
        """`origins` gets one for each of the `guards` that tracing adds."""
        super().__init__()
        self._outermost, self._guards, self._origins = outermost, guards, origins
        self._attribute(Origin("", is_in_op=True))

    def __exit__(self, *exception: object) -> None:
        self._attribute(Origin("", is_in_op=False))
        super().__exit__(*exception)

    def _attribute(self, origin: Origin) -> None:
        self._origins += [origin] * (len(self._guards) - len(self._origins))

    def __torch_function__(self, func: Op, types: object, args: Args = (), kwargs: Kwargs = None) -> object:
        line = user_line(traceback.walk_stack(inspect.currentframe()), self._outermost)
        fx_traceback.set_stack_trace([line])
        self._attribute(Origin(line, is_in_op=False))
        result = func(*args, **(kwargs or {}))
        self._attribute(Origin(line, is_in_op=True))
        return result


def user_line(frames: Iterable[tuple[FrameType, int]], outermost: CodeType | None = None) -> str:
    """Frames run from the innermost outwards."""
    for frame, line in frames:
        if frame.f_code is outermost:
            break
        if not is_library(frame.f_code.co_filename):
            return source_line(frame.f_code.co_filename, line)
    return IN_TORCH


def current_line() -> str:
    """The innermost line of the user's that is running."""
    return user_line(traceback.walk_stack(inspect.currentframe()))


def forward_line(module: torch.nn.Module) -> str:
    """Where the module's `forward` starts. If that is PyTorch's own, the line that passed the module to us."""
    code = getattr(inspect.unwrap(module.forward), "__code__", None)
    if code is None or is_library(code.co_filename):
        return current_line()
    return source_line(code.co_filename, code.co_firstlineno)


def is_library(path: str) -> bool:
    return path.startswith(_LIBRARY_FOLDERS)


def source_line(path: str, line: int | None) -> str:
    return f"{os.path.basename(path)}:{line}"
