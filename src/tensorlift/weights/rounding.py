"""Rounds a float32 checkpoint's matrices to bfloat16 as they are read, so that all later stages see a 16-bit one."""

import numpy as np

from tensorlift.plan.statics import BFLOAT16, Stored
from tensorlift.specs import LayoutSpec, Program, Symbol
from tensorlift.specs.operands import matrix_of


def matrix_parameters(program: Program) -> set[Symbol]:
    """Those that a matmul or a lookup reads, at most rearranged. Rounding a norm or a bias would gain nothing."""
    behind = set(filter(None, map(matrix_of, program.specs)))
    for spec in reversed(program.specs):
        if isinstance(spec, LayoutSpec) and spec.output in behind:
            behind.update(spec.inputs)
    return {symbol for symbol in behind if program[symbol].role == "parameter"}


def in_bfloat16(values: Stored) -> Stored:
    """What is in 16 bits or fewer already stays as it is."""
    if not isinstance(values, np.ndarray) or values.dtype not in (np.float32, np.float64):
        return values
    from ml_dtypes import bfloat16  # A warm start does without it.

    return values.astype(bfloat16).view(BFLOAT16)
