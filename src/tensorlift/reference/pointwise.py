"""The meaning of each map and fold."""

import math
from collections.abc import Callable

import numpy as np


def sigmoid(x: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0.0, -x))


def silu(x: np.ndarray) -> np.ndarray:
    return x * sigmoid(x)


def round_to_bfloat16(x: np.ndarray) -> np.ndarray:
    """To nearest, with ties to even."""
    bits = np.asarray(x, np.float32).view(np.uint32)
    rounded = (bits + np.uint32(0x7FFF) + ((bits >> 16) & 1)) & np.uint32(0xFFFF0000)
    return np.where(np.isnan(x), x, rounded.view(np.float32))


MAPS: dict[str, Callable[..., np.ndarray]] = {
    "add": np.add,
    "mul": np.multiply,
    "pow": np.power,
    "max": np.maximum,
    "min": np.minimum,
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "where": np.where,
    "abs": np.abs,
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "tanh": np.tanh,
    "sigmoid": sigmoid,
    "erf": np.vectorize(math.erf, otypes=[np.float64]),
    "bfloat16": round_to_bfloat16,
    "float16": lambda x: np.asarray(x).astype(np.float16),
}


def apply_map(op: str, *operands: np.ndarray | float) -> np.ndarray:
    with np.errstate(all="ignore"):
        return np.asarray(MAPS[op](*(np.asarray(operand, np.float64) for operand in operands)), np.float64)


def apply_fold(op: str, x: np.ndarray, axis: int = -1) -> np.ndarray:
    return x.sum(axis, keepdims=True) if op == "sum" else x.max(axis, keepdims=True, initial=-np.inf)
