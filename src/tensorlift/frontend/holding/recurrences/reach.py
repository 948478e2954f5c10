"""Finds the functions and values that code can get at, without running it."""

import dis
import sys
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from importlib.util import resolve_name
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, TypeGuard

import torch

_LIBRARIES = {*sys.stdlib_module_names, "numpy", "tensorlift", "torch", "transformers"}
_PLAIN = bool | int | float | str | None
_CONTAINERS = list | tuple | set | frozenset | deque
# Calling an object reads these, and no code of the user's says so.
_IMPLIED_NAMES = ("forward", "__call__", "__wrapped__", "_modules")


class Reach:
    """An attribute is followed once its name turns up: in code that was reached, or as a string for `getattr`."""

    def __init__(self) -> None:
        self._seen: dict[int, object] = {}
        self._names = set(_IMPLIED_NAMES)
        self._unnamed: defaultdict[str, list[object]] = defaultdict(list)

    def extend(self, *roots: object) -> list[object]:
        """What these roots add. A plain value is listed wherever it occurs."""
        found = list(roots)
        for item in found:
            if isinstance(item, str):
                self._names.add(item)
                found += self._unnamed.pop(item, ())
            elif not isinstance(item, _PLAIN | torch.Tensor) and id(item) not in self._seen:
                self._seen[id(item)] = item
                found += self._parts(item)
        return found

    def _parts(self, item: Any) -> Iterable[object]:
        match item:
            case dict():
                return dict.values(item)
            case CellType():
                return [] if item == CellType() else [item.cell_contents]
            case CodeType():
                return [*item.co_names, *item.co_consts]
            case FunctionType():
                return [*(item.__closure__ or ()), *self._named(vars(item)), *_read_by(item)]
            case MethodType():
                return [item.__func__, item.__self__]
            case partial():
                return [item.func, item.args, item.keywords]
            case staticmethod() | classmethod():
                return [item.__func__]
            case property():
                return [item.fget]
            case ModuleType():
                return self._named(vars(item)) if _is_model_code(item.__name__) else []
            case type():
                return [*self._named(vars(item)), *item.__bases__] if _is_model_code(item.__module__) else []
        if isinstance(item, _CONTAINERS):
            return item
        attributes = getattr(item, "__dict__", None)  # An object with a `__getattr__` may answer with anything.
        return [*self._named(attributes if isinstance(attributes, dict) else {}), type(item)]

    def _named(self, attributes: Mapping[str, object]) -> Iterator[object]:
        for name, value in list(attributes.items()):
            if name in self._names:
                yield value
            else:
                self._unnamed[name].append(value)


def is_model_function(item: object) -> TypeGuard[FunctionType]:
    return isinstance(item, FunctionType) and _is_model_code(item.__globals__.get("__name__"))


def fingerprint(items: Iterable[object]) -> Hashable:
    """Equal for two reaches that hold the same code and values, as those of a model's layers often do."""

    def mark(item: object) -> object:
        if isinstance(item, _PLAIN):
            return type(item), item
        is_opened = isinstance(item, dict | _CONTAINERS | CellType | MethodType) or hasattr(item, "__dict__")
        return type(item) if is_opened and not isinstance(item, torch.Tensor | type | ModuleType) else id(item)

    return tuple(map(mark, items))


def _is_model_code(module: str | None) -> bool:
    name = module or ""
    return name.partition(".")[0] not in _LIBRARIES or name.startswith("transformers.models.")


def _read_by(function: FunctionType) -> list[object]:
    """A library's function is followed only as far as what it wraps."""
    if not is_model_function(function):
        return []
    named = [function.__globals__.get(name) for code in nested_code(function.__code__) for name in code.co_names]
    # `import a.b` binds the package, and `from a.b import c` reads the module.
    modules = [sys.modules.get(part) for name, _ in _imports(function) for part in (name, name.partition(".")[0])]
    return [function.__code__, function.__defaults__, function.__kwdefaults__, *named, *modules]


def imports_something_new(function: FunctionType) -> bool:
    """Whether running it may load model code, which cannot be reached until then."""
    loaded = ((sys.modules.get(name), members) for name, members in _imports(function))
    return any(module is None or not vars(module).keys() >= set(members) for module, members in loaded)


def _imports(function: FunctionType) -> Iterator[tuple[str, tuple[str, ...]]]:
    """The modules of model code that it imports as it runs, and the names that it takes from each."""
    for code in nested_code(function.__code__):
        if dis.opmap["IMPORT_NAME"] not in code.co_code[::2]:
            continue
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for level, members, step in zip(steps, steps[1:], steps[2:], strict=False):
            if step.opname == "IMPORT_NAME":
                with suppress(ImportError):  # A relative import may lead out of its package.
                    name = resolve_name("." * level.argval + step.argval, function.__globals__.get("__package__"))
                    if _is_model_code(name):
                        yield name, members.argval or ()


def nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)
