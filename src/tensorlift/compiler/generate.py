"""Writes a Program's weights and kernels to a directory."""

from collections.abc import Callable, Mapping
from pathlib import Path

import msgspec
import numpy as np

from tensorlift.backends import files
from tensorlift.compiler.settings import Settings
from tensorlift.plan import make_plan
from tensorlift.plan.statics import Statics
from tensorlift.plan.tables import ReadPositions
from tensorlift.specs import Program, Symbol


def build_program(
    program: Program,
    read: Callable[[Symbol], np.ndarray],
    directory: Path,
    settings: Settings,
    tables: Mapping[Symbol, ReadPositions] | None = None,
    context_note: str | None = None,
) -> None:
    """`tables` supplies the constants that have a token axis, and `read` all other tensors."""
    statics = Statics(program, read, tables or {})
    image = settings.backend.compile(
        make_plan(program, statics), statics, settings.weights, directory, settings.progress
    )
    image = msgspec.structs.replace(image, context_note=context_note)
    (directory / files.IMAGE).write_bytes(msgspec.json.encode(image))
    (directory / files.PROGRAM).write_bytes(program.to_json().encode())
