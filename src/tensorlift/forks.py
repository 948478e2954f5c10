"""Locks and `os.fork`. A child has only the thread that forked, so it would wait for ever on another thread's lock."""

import os
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import cached_property, partial
from typing import Any, TypeVar

_Lock = TypeVar("_Lock")
_Owner = TypeVar("_Owner")
_freed: weakref.WeakSet[Any] = weakref.WeakSet()
_renewed: weakref.WeakKeyDictionary[Any, Callable[[Any], None]] = weakref.WeakKeyDictionary()


def freed_in_children(lock: _Lock) -> _Lock:
    """For a lock on data that is usable wherever its holder stops. A fork does not wait for it."""
    _freed.add(lock)
    return lock


def renewed_in_children(owner: _Owner, renew: Callable[[_Owner], None]) -> None:
    """For a record of the threads that wait, which a child does not have."""
    _renewed[owner] = renew


def awaited_by_forks(lock: AbstractContextManager[object]) -> None:
    """For a global lock on data that is not. A fork waits until the lock is free."""
    release = partial(lock.__exit__, None, None, None)
    _register(before=lock.__enter__, after_in_parent=release, after_in_child=release)


def _free_locks() -> None:
    for lock in (*_freed, *_property_locks()):
        if lock.acquire(blocking=False):  # It is free, or it is this thread's own RLock.
            lock.release()
        else:
            lock._at_fork_reinit()
    for owner, renew in list(_renewed.items()):
        renew(owner)


def _property_locks() -> Iterator[Any]:
    """Before Python 3.12, a `cached_property` holds one lock for all instances while it computes."""
    if sys.version_info < (3, 12):
        modules = [module for name, module in sys.modules.items() if name.startswith("tensorlift.")]
        classes = {x for module in modules for x in vars(module).values() if issubclass(type(x), type)}
        yield from (vars(x)["lock"] for kind in classes for x in vars(kind).values() if type(x) is cached_property)


def _register(**hooks: Callable[[], object]) -> None:
    if sys.platform != "win32":
        os.register_at_fork(**hooks)


_register(after_in_child=_free_locks)
