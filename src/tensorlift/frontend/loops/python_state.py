"""Shows that a turn leaves Python as it found it, but for its tensors and the lists that collect its results.

A turn that starts from the same state as the one before it runs the same code, and so do all that follow.
"""

import dis
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from itertools import pairwise
from random import Random
from types import FrameType

import numpy as np
from torch import Tensor

from tensorlift.frontend.loops.index import Index, refuse
from tensorlift.frontend.untouched import SYMBOLIC, holders_from

JOINS = ("stack", "cat", "concat", "concatenate")


def list_lengths(frame: FrameType) -> dict[str, int]:
    return {name: len(value) for name, value in frame.f_locals.items() if type(value) is list}


def snapshot(frame: FrameType, growing: set[str], tensor: Callable[[Tensor], object]) -> dict[str, object]:
    """All that the frame's code can reach, by variable. `tensor` says what a tensor is to the present turn."""
    variables = {name: frame.f_globals[name] for name in frame.f_code.co_names if name in frame.f_globals}
    # A comprehension's iterator is its variable ".0".
    variables |= {name: x for name, x in frame.f_locals.items() if name.isidentifier()}
    numbers: dict[int, int] = {}

    def described(value: object) -> object:
        if isinstance(value, Tensor):
            return tensor(value)
        if isinstance(value, (Index, slice, *SYMBOLIC)):
            return repr(value)
        if isinstance(value, Iterator | Random):
            refuse(f"`{name}` could give each turn something else. Index a tensor by the loop's index.")
        if isinstance(value, np.ndarray | bytearray | deque):
            return list(map(described, value)) if isinstance(value, deque) else bytes(value.copy())
        return numbers.get(id(value), (type(value), value if isinstance(value, Hashable) else id(value)))

    state: dict[str, object] = {}
    for name, value in variables.items():
        if name in growing:
            continue
        holders = [(holder, contents) for holder, contents in holders_from(value) if id(holder) not in numbers]
        numbers |= {id(holder): len(numbers) + number for number, (holder, _) in enumerate(holders)}
        inner = [[(described(key), described(x)) for key, x in contents.items()] for _, contents in holders]
        state[name] = described(value), inner
    return state


def check_only_collected(frame: FrameType, name: str) -> None:
    """The list has three items where it would have one for each token, so nothing may count or index them."""
    code = frame.f_code
    later = [x for x in dis.get_instructions(code) if x.offset > frame.f_lasti and isinstance(x.argval, str | tuple)]
    # An instruction may load two variables, or store one and load another.
    names = [(x.opname, word) for x in later for word in (x.argval if type(x.argval) is tuple else [x.argval])]
    is_read = name in code.co_cellvars + code.co_freevars
    for (_, before), ((opname, word), (_, after)) in zip(
        [("", ""), *names], pairwise([*names, ("", "")]), strict=False
    ):
        if word == name and opname in ("STORE_FAST", "STORE_NAME"):
            break
        is_read |= word == name and "ATTR" not in opname and after != "append" and before not in JOINS
    if is_read:
        refuse(
            f"the list `{name}` grows with the tokens, and is read other than by torch.stack or torch.cat. "
            "Keep the last value in a variable, and stack the list in this function."
        )
