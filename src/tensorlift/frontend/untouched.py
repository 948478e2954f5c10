"""Puts back what a module's code assigns while it is traced or tried, such as a table that it builds on first use."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import _lru_cache_wrapper as _Memo
from types import CellType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, TypeGuard

import torch
from torch._subclasses import FakeTensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from tensorlift.frontend.locations import Args, Kwargs, Op

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_TRACED = (FakeTensor, *SYMBOLIC)
Contents = dict[Any, object]  # by name, key or index
_LIBRARIES = {*sys.stdlib_module_names, "torch", "transformers", "tensorlift"}


@contextmanager
def untouched(module: object) -> Iterator[None]:
    """Covers the attributes of the module, of its class and of the objects that it holds, and their containers.

    The globals and closures of its functions may be other threads' too, so they go back only if tracing spoilt them.
    """
    own, reached = _reachable(module, in_functions=False), _reachable(module, in_functions=True)
    saved = {key: (x, _contents(x)) for key, x in reached.items() if isinstance(x, dict | list | set | type | CellType)}
    saved |= {key: (x.__globals__, dict(x.__globals__)) for key, x in reached.items() if _is_users(x)}
    memos = [(x, x.cache_info().misses) for x in reached.values() if isinstance(x, _Memo)]
    try:
        yield
    finally:
        news = {key: _new_values(*saved[key]) for key in saved}
        changed = {key: values for key, values in news.items() if values is not None}
        is_spoilt = any(isinstance(x, _TRACED) for x in tree_leaves([changed[key] for key in changed.keys() - own]))
        for key in changed:
            if is_spoilt or key in own:
                _restore(*saved[key])
        for memo, misses in memos:
            if memo.cache_info().misses != misses:
                memo.cache_clear()


@contextmanager
def on_copied_buffers(module: torch.nn.Module) -> Iterator[None]:
    """For running the module on real tensors, which it may write in place."""
    with untouched(module), _UndoneWrites(module):
        copies = {buffer: buffer.clone() for buffer in module.buffers()}
        for part in module.modules():
            part._buffers.update({name: copies[x] for name, x in part._buffers.items() if x is not None})
        yield


class _UndoneWrites(TorchFunctionMode):
    """Parameters are too large to copy in advance, so one is copied when code is about to change it or a view."""

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        self._unsaved: dict[int, list[torch.Tensor]] = {}
        for parameter in module.parameters():
            self._unsaved.setdefault(memory_of(parameter), []).append(parameter)
        self._saved: dict[torch.Tensor, torch.Tensor] = {}

    def __exit__(self, *exception: object) -> None:
        super().__exit__(*exception)
        for parameter, values in self._saved.items():
            parameter.data.copy_(values)

    def __torch_function__(self, func: Op, types: object, args: Args = (), kwargs: Kwargs = None) -> object:
        writes = re.fullmatch(r"\w*[^_]_|__(i(?!ter|nt|ndex|nvert)\w+|setitem)__", getattr(func, "__name__", ""))
        if writes and args and isinstance(args[0], torch.Tensor):
            self._saved |= {x: x.detach().clone() for x in self._unsaved.pop(memory_of(args[0]), ())}
        return func(*args, **(kwargs or {}))


def memory_of(tensor: torch.Tensor) -> int:
    """Equal for views of one tensor. Zero for one without plain memory, such as a sparse one or one under `vmap`."""
    try:
        return tensor.untyped_storage().data_ptr()
    except RuntimeError:
        return 0


def holders_from(value: object) -> list[tuple[object, Contents]]:
    """Each container, class and object that code could change if it had this value, with what it holds."""
    holders = _reachable(value, in_functions=True).values()
    return [(x, _named_globals(x) if _is_users(x) else _contents(x)) for x in holders if _is_users(x) or _is_holder(x)]


def _named_globals(function: FunctionType) -> Contents:
    return {name: function.__globals__.get(name) for name in function.__code__.co_names}


def _is_holder(item: object) -> bool:
    return isinstance(item, dict | list | set | tuple | CellType | type)


def _new_values(holder: object, contents: Contents) -> list[object] | None:
    """None if nothing has changed."""
    now = _contents(holder)
    new = [value for key, value in now.items() if key not in contents or contents[key] is not value]
    return new if new or len(now) != len(contents) else None


def _reachable(root: object, in_functions: bool) -> dict[int, Any]:
    seen: dict[int, object] = {}
    pending = [root]
    while pending:
        if id(item := pending.pop()) in seen:
            continue
        if isinstance(item, dict | list | set | tuple | CellType) or (isinstance(item, type) and _is_followed(item)):
            pending += _contents(item).values()
        elif in_functions and _is_users(item):
            pending += [*(item.__closure__ or ()), *map(item.__globals__.get, item.__code__.co_names)]
        elif in_functions and isinstance(item, _Memo | FunctionType | staticmethod):
            pending.append(getattr(item, "__wrapped__", None))
        elif not isinstance(item, type) and _is_followed(type(item)) and hasattr(item, "__dict__"):
            pending += [vars(item), *type(item).__mro__]
        else:
            continue
        seen[id(item)] = item
    return seen


def _is_users(item: object) -> TypeGuard[FunctionType]:
    return isinstance(item, FunctionType) and item.__globals__.get("__name__", "").partition(".")[0] not in _LIBRARIES


def _is_followed(kind: type) -> bool:
    """Loggers, queues and the like are shared with other threads, whose changes are not ours to undo."""
    if issubclass(kind, (torch.Tensor, FunctionType, ModuleType, *SYMBOLIC)):
        return False
    return kind is SimpleNamespace or kind.__module__.partition(".")[0] not in sys.stdlib_module_names


def _contents(holder: Any) -> Contents:
    if isinstance(holder, type):
        return {name: value for name, value in vars(holder).items() if not name.startswith("__")}
    if isinstance(holder, CellType):
        return {} if holder == CellType() else {0: holder.cell_contents}
    if isinstance(holder, set):
        return {item: item for item in holder}
    return dict(dict.items(holder) if isinstance(holder, dict) else enumerate(holder))


def _restore(holder: Any, contents: Contents) -> None:
    if isinstance(holder, type):
        for name in _contents(holder).keys() - contents.keys():
            delattr(holder, name)
        for name, value in contents.items():
            setattr(holder, name, value)
    elif isinstance(holder, list):
        holder[:] = contents.values()
    elif isinstance(holder, CellType):
        holder.cell_contents = contents.get(0)
    elif isinstance(holder, dict):  # Never empty on the way, since it may be a running function's globals.
        for key in holder.keys() - contents.keys():
            del holder[key]
        holder.update(contents)
    else:
        holder.clear()
        holder.update(contents)
