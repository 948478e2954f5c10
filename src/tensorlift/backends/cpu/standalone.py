"""One kernel outside any model, with a team of its own."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tensorlift.backends.arguments import Named, flattened, mapped
from tensorlift.backends.cpu import jit
from tensorlift.backends.cpu.builder import Module
from tensorlift.backends.cpu.dispatch import add_team_functions
from tensorlift.backends.cpu.targets import Target
from tensorlift.backends.cpu.team import TEAM_FUNCTIONS, CallList, NativeCall, Team
from tensorlift.backends.cpu.values import Int, Pointer


class Standalone:
    """It is compiled for the names and types of the first call's arguments: arrays and integers."""

    def __init__(self, target: Target, threads: int, emit: Callable[..., None]) -> None:
        self._target, self._threads, self._emit = target, threads, emit
        self._types: Named[type] | None = None

    def __call__(self, **arguments: Any) -> None:
        self.compile(**arguments)
        self._slots[:] = [x.ctypes.data if isinstance(x, np.ndarray) else x for x in flattened(arguments)]
        self._team.run(self._schedule)

    def compile(self, **arguments: Any) -> None:
        types: Named[type] = mapped(arguments, lambda x: Pointer if isinstance(x, np.ndarray) else Int)
        if self._types is not None:
            assert list(types.items()) == list(self._types.items())
            return
        module = Module(self._target)
        name = module.kernel("standalone", self._emit, types)
        add_team_functions(module)
        library = jit.Library(jit.object_code(str(module.ir), self._target), [name, *TEAM_FUNCTIONS])
        self._team = Team(library, self._threads, module.scratch_bytes)
        self._slots = np.zeros(len(flattened(types)), np.int64)
        self._schedule = CallList([NativeCall(library[name], self._slots.ctypes.data, waits=False)])
        self._types = types
