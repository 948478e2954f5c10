"""Puts back what a module's code assigns while it is traced or tried, such as a table that it builds on first use."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import torch


@contextmanager
def untouched(module: object) -> Iterator[None]:
    """Covers the attributes of the module, of its class and of the objects that it holds, and their containers."""
    saved = [(holder, _contents(holder)) for holder in _holders(module)]
    try:
        yield
    finally:
        for holder, contents in saved:
            now = _contents(holder)
            if now.keys() != contents.keys() or any(now[key] is not value for key, value in contents.items()):
                _restore(holder, contents)


@contextmanager
def on_copied_buffers(module: torch.nn.Module) -> Iterator[None]:
    """For running the module on real tensors, which it may write in place."""
    with untouched(module):
        copies = {buffer: buffer.clone() for buffer in module.buffers()}
        for part in module.modules():
            part._buffers.update({name: copies[x] for name, x in part._buffers.items() if x is not None})
        yield


def _holders(root: object) -> list[Any]:
    """The dicts, lists, sets and classes that can be reached from the root."""
    seen: dict[int, Any] = {}
    pending = [root]
    while pending:
        if id(item := pending.pop()) in seen:
            continue
        if isinstance(item, dict | list | set | tuple) or (isinstance(item, type) and _is_followed(item)):
            seen[id(item)] = item
            pending += _contents(item).values()
        elif not isinstance(item, type) and _is_followed(type(item)) and hasattr(item, "__dict__"):
            seen[id(item)] = item
            pending += [vars(item), *type(item).__mro__]
    return [item for item in seen.values() if isinstance(item, dict | list | set | type)]


def _is_followed(kind: type) -> bool:
    """Loggers, queues and the like are shared with other threads, whose changes are not ours to undo."""
    if issubclass(kind, torch.Tensor | FunctionType | ModuleType):
        return False
    return kind is SimpleNamespace or kind.__module__.partition(".")[0] not in sys.stdlib_module_names


def _contents(holder: Any) -> dict[Any, Any]:
    if isinstance(holder, type):
        return {name: value for name, value in vars(holder).items() if not name.startswith("__")}
    if isinstance(holder, set):
        return {item: item for item in holder}
    return dict(dict.items(holder) if isinstance(holder, dict) else enumerate(holder))


def _restore(holder: Any, contents: dict[Any, Any]) -> None:
    if isinstance(holder, type):
        for name in _contents(holder).keys() - contents.keys():
            delattr(holder, name)
        for name, value in contents.items():
            setattr(holder, name, value)
    elif isinstance(holder, list):
        holder[:] = contents.values()
    else:
        holder.clear()
        holder.update(contents)
