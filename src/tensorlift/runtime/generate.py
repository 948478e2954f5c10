"""Writes a Program's weights and machine code to a directory."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import msgspec
import numpy as np

from tensorlift.backends.cpu import jit
from tensorlift.backends.cpu.compile import compile_plan
from tensorlift.backends.cpu.quantiser import Quantiser
from tensorlift.plan import make_plan
from tensorlift.plan.statics import Statics
from tensorlift.runtime import files
from tensorlift.runtime.settings import Settings
from tensorlift.specs import Program, Symbol
from tensorlift.weights.store import WeightStore


def build_program(program: Program, read: Callable[[Symbol], np.ndarray], directory: Path, settings: Settings) -> None:
    statics, target = Statics(program, read), settings.target
    plan = make_plan(program, statics)
    packing = partial(settings.progress, "Packing weights" if settings.weights == "auto" else "Quantising weights")
    with (directory / files.WEIGHTS).open("wb") as weights:
        store = WeightStore(weights, statics, target.panel_width_for, Quantiser(target, settings.threads))
        image, source = compile_plan(plan, target, store, settings.weights, packing)
        store.finish()
    settings.progress("Generating code", 0, None)
    (directory / files.CODE).write_bytes(jit.object_code(source, target))
    (directory / files.SOURCE).write_bytes(source.encode())
    (directory / files.IMAGE).write_bytes(msgspec.json.encode(image))
    (directory / files.PROGRAM).write_bytes(program.to_json().encode())
