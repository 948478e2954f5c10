"""Shows that a turn leaves Python as it found it, but for its tensors and the lists that collect its results.

A turn that starts from the same state as the one before it runs the same code, and so do all that follow.
"""

import dis
import inspect
import sys
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from random import Random
from types import FrameType, FunctionType, MethodType

import numpy as np
from torch import Tensor

from tensorlift.frontend.loops.index import Index, refuse
from tensorlift.frontend.untouched import SYMBOLIC, Contents, holders_from

JOINS = ("stack", "cat", "concat", "concatenate")
_LIBRARIES = {*sys.stdlib_module_names, "torch", "transformers", "tensorlift"}


def list_lengths(frame: FrameType) -> dict[str, int]:
    return {name: len(value) for name, value in frame.f_locals.items() if type(value) is list}


def snapshot(frame: FrameType, growing: set[str], tensor: Callable[[Tensor], object]) -> dict[str, object]:
    """All that the frame's code can reach, by variable. `tensor` says what a tensor is to the present turn."""
    variables = {name: frame.f_globals[name] for name in frame.f_code.co_names if name in frame.f_globals}
    # A comprehension's iterator is its variable ".0".
    variables |= {name: x for name, x in frame.f_locals.items() if name.isidentifier()}
    numbers: dict[int, int] = {}
    opened: set[int] = set()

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
        holders = list(_new_holders(value, numbers, opened))
        inner = [[(described(key), described(x)) for key, x in contents.items()] for contents in holders]
        state[name] = described(value), inner
    return state


def _new_holders(value: object, numbers: dict[int, int], opened: set[int]) -> Iterator[Contents]:
    """The contents of each holder that the value leads to, and that has no number yet. It gets the next one."""
    found = [contents for holder, contents in holders_from(value) if _is_new(holder, numbers)]
    yield from found
    for item in (value, *(x for contents in found for x in contents.values())):
        if id(item) not in opened and (parts := _hidden_parts(item)):
            opened.add(id(item))
            numbers.setdefault(id(item), len(numbers))
            yield dict(enumerate(parts))
            for part in parts:
                yield from [] if id(part) in numbers else _new_holders(part, numbers, opened)


def _is_new(holder: object, numbers: dict[int, int]) -> bool:
    count = len(numbers)
    return numbers.setdefault(id(holder), count) == count


def _hidden_parts(item: object) -> list[object]:
    """What an object holds other than in a `__dict__`, a closure or as a container."""
    match item:
        case MethodType() if _is_users(item):
            return [item.__self__, item.__func__]
        case FunctionType() if _is_users(item):
            return [x for x in (item.__defaults__, item.__kwdefaults__, vars(item)) if x]
        case partial():
            return [item.func, item.args, item.keywords]
    if hasattr(kind := type(item), "__slots__") and _is_users(kind):
        return [getattr(item, name, None) for name, _ in inspect.getmembers(kind, inspect.ismemberdescriptor)]
    return []


def _is_users(definition: object) -> bool:
    return str(definition.__module__).partition(".")[0] not in _LIBRARIES


def check_only_collected(frame: FrameType, name: str) -> None:
    """The list has three items where it would have one for each token, so nothing may count or index them."""
    code = frame.f_code
    steps = list(dis.get_instructions(code))
    loop_end = next(x.argval for x in reversed(steps) if x.opname == "FOR_ITER" and x.offset <= frame.f_lasti)
    later = [x for x in steps if x.offset > frame.f_lasti and isinstance(x.argval, str | tuple)]
    # An instruction may load two variables, or store one and load another.
    names = [(x, word) for x in later for word in (x.argval if type(x.argval) is tuple else [x.argval])]
    is_read = name in code.co_cellvars + code.co_freevars
    words = ["", *(word for _, word in names), ""]
    for before, (step, word), after in zip(words, names, words[2:], strict=False):
        if word == name and step.opname in ("STORE_FAST", "STORE_NAME"):
            break
        # Inside the loop, a slice of the list could be empty for the first turns alone.
        is_joined = before in JOINS and step.offset >= loop_end
        is_read |= word == name and "ATTR" not in step.opname and after != "append" and not is_joined
    if is_read:
        refuse(
            f"the list `{name}` grows with the tokens, and is read other than by torch.stack or torch.cat "
            "after the loop. Keep the last value in a variable, and stack the list in this function."
        )
