"""Finds the line of the user's code that an op came from."""

import contextlib
import inspect
import os
import traceback
from collections.abc import Callable, Iterable
from importlib.util import find_spec
from types import CodeType, FrameType
from typing import NamedTuple, Self

import torch
from torch._guards import ShapeGuard
from torch.fx import traceback as fx_traceback
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.overrides import TorchFunctionMode

from tensorlift.specs import Refusal, RefusedError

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
    """Where a guard arose. Its own frame cannot tell: that may be PyTorch's, and is never one that `exec` runs."""

    line: str  # the user's
    is_in_op: bool


class RecordLines(TorchFunctionMode):
    """Export records only frames named `forward`, which would hide the lines of helper functions."""

    def __init__(
        self, outermost: CodeType, shapes: ShapeEnv | None, origins: dict[object, Origin], most_guards: float
    ) -> None:
        """`origins` gets one for the condition of each guard that tracing adds to `shapes`, up to `most_guards`."""
        super().__init__()
        self._most_guards = most_guards
        self._outermost, self._shapes, self._origins = outermost, shapes, origins
        self._is_in_op = False

    def __enter__(self) -> Self:
        if self._shapes:
            self._shapes.guards = _WatchedGuards(self._shapes.guards, self._attribute)
        return super().__enter__()

    def __exit__(self, *exception: object) -> None:
        if self._shapes:
            self._shapes.guards = list(self._shapes.guards)
        super().__exit__(*exception)

    def _line(self) -> str:
        return user_line(traceback.walk_stack(inspect.currentframe()), self._outermost)

    def _attribute(self, guard: ShapeGuard) -> None:
        self._origins[guard.expr] = Origin(self._line(), self._is_in_op)
        if len(self._origins) > self._most_guards:
            raise RefusedError([Refusal("too many of the code's sizes depend on the number of tokens", self._line())])

    def __torch_function__(self, func: Op, types: object, args: Args = (), kwargs: Kwargs = None) -> object:
        fx_traceback.set_stack_trace([self._line()])
        was_in_op, self._is_in_op = self._is_in_op, True
        try:
            return func(*args, **(kwargs or {}))
        finally:
            self._is_in_op = was_in_op


class _WatchedGuards(list[ShapeGuard]):
    def __init__(self, guards: Iterable[ShapeGuard], watcher: Callable[[ShapeGuard], None]) -> None:
        super().__init__(guards)
        self._watcher = watcher

    def append(self, guard: ShapeGuard) -> None:
        self._watcher(guard)
        super().append(guard)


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
    frames = traceback.walk_stack(inspect.currentframe())
    return user_line((frame, line) for frame, line in frames if frame.f_code.co_filename != contextlib.__file__)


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
