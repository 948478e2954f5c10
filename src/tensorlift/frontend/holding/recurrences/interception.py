"""Passes the calls of a model's functions through a handler.

A function's own code is swapped, and not a name for it. So it does not matter whether the caller has it as a global, an
attribute, an import or a wrapper's closure.
"""

import builtins
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from types import CodeType, FunctionType
from typing import Any
from unittest import mock

from tensorlift.frontend.holding.recurrences.reach import Reach, imports_something_new, is_model_function, nested_code

# It is given the original function, and the arguments with their defaults filled in.
Handler = Callable[[FunctionType, tuple[Any, ...], dict[str, Any]], object]

_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_PLACEHOLDER = "the detour"


@contextmanager
def intercepting(root: object, handler_for: Callable[[FunctionType], Handler | None]) -> Iterator[None]:
    """Covers what can be reached from `root`, and from the modules that its code imports as it runs."""
    reach, covered, importers = Reach(), set[FunctionType](), set[int]()
    plain_import = builtins.__import__

    def cover(item: object) -> None:
        for function in filter(is_model_function, reach.extend(item)):
            if function in covered:
                continue
            covered.add(function)
            code = function.__code__
            if imports_something_new(function):
                if not importers:  # Not before it is needed, since PyTorch imports thousands of times in a trace.
                    undo.enter_context(mock.patch.object(builtins, "__import__", covering_import))
                importers.add(id(function.__globals__))
            if not code.co_flags & _SUSPENDS and (handler := handler_for(function)):
                covered.add(undo.enter_context(detoured(function, handler)))

    def covering_import(name: str, globals: Any = None, *args: Any, **kwargs: Any) -> object:
        module = plain_import(name, globals, *args, **kwargs)
        if id(globals) in importers:
            cover(module)
        return module

    with ExitStack() as undo:
        cover(root)
        yield


@contextmanager
def detoured(function: FunctionType, handler: Handler) -> Iterator[FunctionType]:
    """Gives the function as it was."""
    detour, code = _Detour(function, handler), function.__code__
    function.__code__ = detour.code()
    try:
        yield detour.__wrapped__
    finally:
        function.__code__ = code


class _Detour:
    def __init__(self, function: FunctionType, handler: Handler) -> None:
        self.__handler = handler
        self.__wrapped__ = FunctionType(
            function.__code__, function.__globals__, function.__name__, function.__defaults__, function.__closure__
        )
        self.__wrapped__.__kwdefaults__ = function.__kwdefaults__

    def __call__(self, /, *args: Any, **kwargs: Any) -> object:
        return self.__handler(self.__wrapped__, args, kwargs)

    def code(self) -> CodeType:
        """It lies at the original's first line, so that this is where a handler's ops are said to come from."""
        original = self.__wrapped__.__code__
        code = _forwarding(original)
        return code.replace(
            co_consts=tuple(self if constant == _PLACEHOLDER else constant for constant in code.co_consts),
            co_names=code.co_names + original.co_names,  # These tell a loop which globals its turns could change.
            co_name=original.co_name,
            co_filename=original.co_filename,
            co_firstlineno=original.co_firstlineno,
        )


def _forwarding(code: CodeType) -> CodeType:
    """Code that passes its arguments on. Decorators read its parameters, and Python counts its free variables."""
    names, starred, double_starred = inspect.getargs(code)
    positional, keywords = names[: code.co_argcount], names[code.co_argcount :]
    rest = [f"*{starred}"] if starred else []
    extras = [f"**{double_starred}"] if double_starred else []
    parameters = [*positional, *(rest or ["*"] * bool(keywords)), *keywords, *extras]
    if code.co_posonlyargcount:
        parameters.insert(code.co_posonlyargcount, "/")
    arguments = [*positional, *rest, *(f"{name}={name}" for name in keywords), *extras]
    return _compiled(", ".join(parameters), ", ".join(arguments), ", ".join(code.co_freevars))


@cache
def _compiled(parameters: str, arguments: str, free: str) -> CodeType:
    source = f"def outer({free}):\n def inner({parameters}): return {_PLACEHOLDER!r}.__call__({arguments}); ({free})"
    *_, inner = nested_code(compile(source, __file__, "exec"))
    return inner
