"""Writes a Program's weights and kernels to a directory."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import msgspec
import numpy as np

from tensorlift.backends.cpu import jit
from tensorlift.backends.cpu.compile import compile_plan
from tensorlift.backends.cpu.quantiser import Quantiser
from tensorlift.backends.image import Image
from tensorlift.plan import Plan, make_plan
from tensorlift.plan.statics import Statics
from tensorlift.plan.tables import ReadPositions
from tensorlift.runtime import files
from tensorlift.runtime.settings import Settings
from tensorlift.specs import Program, Symbol
from tensorlift.weights.store import WeightStore


def build_program(
    program: Program,
    read: Callable[[Symbol], np.ndarray],
    directory: Path,
    settings: Settings,
    tables: Mapping[Symbol, ReadPositions] | None = None,
    context_note: str | None = None,
) -> None:
    """`tables` supplies the constants that have a token axis, and `read` all other tensors."""
    statics, write_kernels = Statics(program, read, tables or {}), _write_machine_code
    if settings.device == "cuda":
        from tensorlift.runtime import gpu

        write_kernels = gpu.write_kernels
    image = write_kernels(make_plan(program, statics), statics, directory, settings)
    image = msgspec.structs.replace(image, context_note=context_note)
    (directory / files.IMAGE).write_bytes(msgspec.json.encode(image))
    (directory / files.PROGRAM).write_bytes(program.to_json().encode())


def _write_machine_code(plan: Plan, statics: Statics, directory: Path, settings: Settings) -> Image:
    target, packing = settings.target, partial(settings.progress, settings.packing)
    with (directory / files.WEIGHTS).open("wb") as weights:
        store = WeightStore(weights, statics, target, Quantiser(target, settings.threads))
        image, source = compile_plan(plan, target, store, settings.weights, packing)
        store.finish()
    settings.progress("Generating code", 0, None)
    (directory / files.CODE).write_bytes(jit.object_code(source, target))
    (directory / files.SOURCE).write_bytes(source.encode())
    return image
