"""One kernel outside any model, with a team of its own."""

from collections.abc import Callable, Sequence

import numpy as np

from tensorlift.backends.cpu import jit
from tensorlift.backends.cpu.builder import Module
from tensorlift.backends.cpu.dispatch import add_team_functions
from tensorlift.backends.cpu.targets import Target
from tensorlift.backends.cpu.team import TEAM_FUNCTIONS, NativeCall, Team, call_table


class Standalone:
    def __init__(self, target: Target, threads: int, emit: Callable[..., None], is_pointer: Sequence[bool]) -> None:
        module = Module(target)
        name = module.kernel("standalone", emit, is_pointer)
        add_team_functions(module)
        library = jit.Library(jit.object_code(str(module.ir), target), [name, *TEAM_FUNCTIONS])
        self._team, self._arguments = Team(library, threads, module.scratch_bytes), np.zeros(len(is_pointer), np.int64)
        self._calls = call_table([NativeCall(library[name], self._arguments.ctypes.data, False)])

    def __call__(self, *arguments: np.ndarray | int) -> None:
        self._arguments[:] = [x.ctypes.data if isinstance(x, np.ndarray) else x for x in arguments]
        self._team.run(self._calls)
