"""Finds the line of the user's code that an op came from."""

import inspect
import os
import traceback
from collections.abc import Iterable, Sized
from types import CodeType, FrameType
from typing import Any

import torch
from torch.fx import traceback as fx_traceback
from torch.overrides import TorchFunctionMode

_LIBRARY_FOLDERS = tuple(os.path.dirname(file) + os.sep for file in (torch.__file__, __file__))


class RecordLines(TorchFunctionMode):
    """Export records only frames named `forward`, which would hide the lines of helper functions."""

    def __init__(self, outermost: CodeType, guards: Sized, guard_lines: list[str]) -> None:
        """`guard_lines` gets a line for each of the `guards` that tracing adds."""
        super().__init__()
        self._outermost, self._guards, self._guard_lines = outermost, guards, guard_lines

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        line = user_line(traceback.walk_stack(inspect.currentframe()), self._outermost)
        fx_traceback.set_stack_trace([line])
        result = func(*args, **(kwargs or {}))
        self._guard_lines += [line] * (len(self._guards) - len(self._guard_lines))
        return result


def user_line(frames: Iterable[tuple[FrameType, int]], outermost: CodeType) -> str:
    """Frames run from the innermost outwards."""
    for frame, line in frames:
        if frame.f_code is outermost:
            break
        if not is_library(frame.f_code.co_filename):
            return source_line(frame.f_code.co_filename, line)
    return "<torch.nn>:0"


def is_library(path: str) -> bool:
    return path.startswith(_LIBRARY_FOLDERS)


def source_line(path: str, line: int | None) -> str:
    return f"{os.path.basename(path)}:{line}"
