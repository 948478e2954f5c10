"""A cache in a plain attribute is no buffer, so export cannot follow what is written to it. It gets a stand-in."""

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tensorlift.frontend.locations import Args, Kwargs, Op, current_line
from tensorlift.specs import Refusal, RefusedError

_WRITES = ("__setitem__", "index_copy_")
_READS_NO_VALUES = ("__get__", "size", "dim")


class PlainCaches(TorchFunctionMode):
    """A stand-in starts undefined, so to read more of it than was written is refused."""

    def __init__(self) -> None:
        super().__init__()
        self._stand_ins: dict[Tensor, Tensor] = {}
        self._read: set[Tensor] = set()
        self._casts: dict[Tensor, Tensor] = {}  # to the attributes that they were made from

    def __torch_function__(self, func: Op, types: object, args: Args = (), kwargs: Kwargs = None) -> object:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        first = args[0] if args and isinstance(args[0], Tensor) and self._is_plain(args[0]) else None
        if first is not None and name == "to":
            cast = func(*args, **kwargs)
            assert isinstance(cast, Tensor)
            self._casts[cast] = self._casts.get(first, first)
            return cast
        if first is not None and name in _WRITES and isinstance(args[-1], Tensor) and is_fake(args[-1]):
            self._stand_ins[first] = torch.empty(first.shape, dtype=first.dtype)
        if self._stand_ins:
            args, kwargs = tree_map_only(Tensor, lambda x: self._stand_ins.get(x, x), (args, kwargs))
        if name not in _READS_NO_VALUES:
            self._read.update(x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor) and self._is_plain(x))
        if self._stand_ins and not set(map(self._memory, self._read)).isdisjoint(map(self._memory, self._stand_ins)):
            reason = "the code reads what an earlier call left in a cache. Read only the rows that this call writes."
            raise RefusedError([Refusal(reason, current_line())])
        return func(*args, **kwargs)

    def _is_plain(self, x: Tensor) -> bool:
        return x not in self._stand_ins and (x in self._casts or (type(x) is Tensor and not is_fake(x)))

    def _memory(self, x: Tensor) -> int:
        return self._casts.get(x, x).untyped_storage().data_ptr()
