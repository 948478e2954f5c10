"""A scan as its kernels read it: the loops that take one item through one token."""

from typing import NamedTuple

from tensorlift.plan.formula import Formula

# The arrays of an item beside its operands. Its state after a token may lie in the same memory as that before it.
BEFORE, AFTER, SCRATCH, OUTPUT = OWN_ARRAYS = "before", "after", "scratch", "output"
# The input of a sweep's formula that holds its fold so far.
TOTAL = "total"


class Access(NamedTuple):
    """In floats: a stride for each axis of a sweep's shape, and the `step` along its depth."""

    array: str
    offset: int
    strides: tuple[int, ...]
    step: int


class Sweep(NamedTuple):
    """For each element of `shape`, a formula at each of `depth` steps. Along the last axis, all writes are contiguous.

    The formula's outputs are the value that is `stored` at each step, and then the next total, which begins as `start`
    and is `folded` into memory at the end. A sweep has either or both.
    """

    shape: tuple[int, ...]
    depth: int
    formula: Formula
    reads: tuple[tuple[str, Access], ...]
    stored: Access | None
    folded: Access | None
    start: float


class Sweeps(NamedTuple):
    """The sizes are one item's. Unless the state starts as zeros, the `first` sweeps write it."""

    items: int
    state_floats: int
    scratch_floats: int
    output_floats: int
    first: tuple[Sweep, ...]
    each_token: tuple[Sweep, ...]
