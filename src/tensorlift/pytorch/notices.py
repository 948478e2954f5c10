"""What the user is told about code that stays with PyTorch."""

import inspect
import warnings
from collections.abc import Callable

import torch

from tensorlift.frontend.locations import source_line


def defined_at(function: Callable[..., object]) -> str:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return source_line(code.co_filename, code.co_firstlineno) if code else "<unknown>:0"


def leave_to_pytorch(what: str, reason: str) -> None:
    # An export is meant to see the original code.
    if not torch.compiler.is_exporting():
        warnings.warn(f"tensorlift leaves {what} to PyTorch: {reason}", stacklevel=1)
