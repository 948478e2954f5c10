"""Code that reads the value of a constant, as in `if self.uses_bias:` on a buffer.

Export replaces each buffer with a tensor that has no values. This remembers how every tensor that depends only on
buffers was made, and repeats those calls on the real ones when the code asks for a Python value.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from tensorlift.frontend.locations import Args, Kwargs, Op, current_line
from tensorlift.frontend.untouched import SYMBOLIC
from tensorlift.specs import Refusal, RefusedError

_READS = {"__bool__", "__int__", "__float__", "__index__", "item", "tolist", "is_nonzero", "equal", "allclose"}


class _Known(NamedTuple):
    value: Callable[[], Any]
    buffers: frozenset[str]  # the names of those that it is made from
    version: int  # PyTorch counts the writes to a tensor and to its views


@contextmanager
def buffers_readable(module: torch.nn.Module, real: Mapping[str, Tensor]) -> Iterator[None]:
    """`real` has the buffers as they were before export took them out of the module."""
    traced = dict(module.named_buffers(remove_duplicate=False))
    with _Constants(traced, real) as constants:
        yield
    kept = dict(module.named_buffers(remove_duplicate=False))
    for name, line in constants.read_at.items():
        # The next call would read another value, and might take another branch.
        if kept.get(name) is not traced[name] or not constants.known(traced[name]):
            raise RefusedError([Refusal(f"the code reads {name} and changes it", line)])


class _Constants(TorchFunctionMode):
    def __init__(self, traced: Mapping[str, Tensor], real: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.read_at: dict[str, str] = {}  # a source line, by the name of a buffer
        self._exposed: set[str] = set()  # buffers that may be written without a count
        self._known: Any = WeakIdKeyDictionary()
        for name in traced.keys() & real.keys():
            self._remember(traced[name], real[name].detach, frozenset([name]))

    def known(self, tensor: Tensor) -> _Known | None:
        found = self._known.get(tensor)
        return found if found and found.version == tensor._version and not found.buffers & self._exposed else None

    def __torch_function__(self, func: Op, types: object, args: Args = (), kwargs: Kwargs = None) -> object:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if getattr(func, "__self__", None) is Tensor.data and (exposed := self._known.pop(args[0], None)):
            self._exposed |= exposed.buffers
        if (operands := self._known_operands(args, kwargs)) is None:
            return func(*args, **kwargs)
        buffers = frozenset().union(*(x.buffers for x in operands.values()))
        # Only the recipes are kept, so that no traced tensor outlives its use.
        arguments = tree_map_only(Tensor, lambda x: _Operand(operands[id(x)].value), (args, kwargs))
        repeat = cache(partial(_repeat, func, *arguments))
        if name in _READS:
            with _disable_current_modes(), torch._C.DisableTorchFunction(), torch.random.fork_rng(devices=[]):
                before = torch.get_rng_state()
                value = repeat()
                is_random = not torch.equal(before, torch.get_rng_state())
            if not is_random:
                self.read_at |= dict.fromkeys(buffers - self.read_at.keys(), current_line())
                return value
            self._exposed |= buffers  # What was drawn is remembered, and must not pass for a constant later.
        result = func(*args, **kwargs)
        if "empty" not in name:
            parts = dict(enumerate(result)) if isinstance(result, tuple) else {None: result}
            for place, part in parts.items():
                # An op that works in place gives back its operand, whose old recipe no longer holds.
                if isinstance(part, Tensor) and id(part) not in operands:
                    self._remember(part, partial(_part, repeat, place), buffers)
        return result

    def _known_operands(self, args: Args, kwargs: dict[str, object]) -> dict[int, _Known] | None:
        """By their identity, if they are all that the call reads, and a buffer is behind one of them."""
        operands = {}
        for x in tree_leaves((args, kwargs)):
            if isinstance(x, Tensor) and (known := self.known(x)):
                operands[id(x)] = known
            elif isinstance(x, (Tensor, *SYMBOLIC)) or (isinstance(x, slice) and not _is_plain(x)):
                return None
        return operands or None

    def _remember(self, tensor: Tensor, value: Callable[[], Any], buffers: frozenset[str]) -> None:
        if is_fake(tensor) and not tensor.is_inference():
            self._known[tensor] = _Known(value, buffers, tensor._version)


class _Operand:
    def __init__(self, value: Callable[[], Any]) -> None:
        self.value = value


def _repeat(func: Op, args: Args, kwargs: dict[str, object]) -> object:
    args, kwargs = tree_map_only(_Operand, lambda x: x.value(), (args, kwargs))
    return func(*args, **kwargs)


def _part(whole: Callable[[], Any], place: int | None) -> Any:
    return whole() if place is None else whole()[place]


def _is_plain(part: slice) -> bool:
    return all(isinstance(x, int | None) for x in (part.start, part.stop, part.step))
