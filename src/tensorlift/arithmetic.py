"""Rounding of sizes, for Python's integers and for a kernel's."""

from typing import Any


def ceil_div(size: Any, divisor: Any) -> Any:
    return (size + (divisor - 1)) // divisor


def round_up(size: Any, multiple: Any) -> Any:
    return ceil_div(size, multiple) * multiple
