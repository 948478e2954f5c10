"""Finds the line of the user's code that an op came from."""

import inspect
import os
import traceback
from collections.abc import Iterable
from types import CodeType, FrameType
from typing import Any

import torch
from torch.fx import traceback as fx_traceback
from torch.overrides import TorchFunctionMode

_LIBRARY_FOLDERS = tuple(os.path.dirname(file) + os.sep for file in (torch.__file__, __file__))


class RecordLines(TorchFunctionMode):
    """Export records only frames named `forward`, which would hide the lines of helper functions."""

    def __init__(self, outermost: CodeType) -> None:
        super().__init__()
        self._outermost = outermost

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        fx_traceback.set_stack_trace([user_line(traceback.walk_stack(inspect.currentframe()), self._outermost)])
        return func(*args, **(kwargs or {}))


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
