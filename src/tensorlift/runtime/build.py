"""Compiles a model into a directory. This runs on a cache miss only, and is what imports torch."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from tensorlift.backends.cpu import jit
from tensorlift.backends.cpu.compile import compile_plan
from tensorlift.backends.cpu.targets import Target
from tensorlift.frontend.checkpoint import Checkpoint
from tensorlift.frontend.language_model import lift_language_model
from tensorlift.frontend.tokenizer import export_text
from tensorlift.plan import make_plan
from tensorlift.plan.statics import Statics
from tensorlift.runtime import files
from tensorlift.runtime.collector import collector_paused
from tensorlift.runtime.progress import Progress
from tensorlift.specs import Program, Symbol
from tensorlift.weights.store import WeightStore


def build_checkpoint(folder: Path, directory: Path, target: Target, context: int | None, progress: Progress) -> None:
    progress("Reading the checkpoint", 0, None)
    checkpoint = Checkpoint(folder)
    export_text(folder, directory)
    build_module(checkpoint.model, directory, target, context, progress, checkpoint.read)


def build_module(
    module: Any,
    directory: Path,
    target: Target,
    context: int | None,
    progress: Progress,
    read_parameter: Callable[[str], Any] | None = None,
) -> None:
    progress("Tracing", 0, None)
    with collector_paused():
        program, read = lift_language_model(module, context, read_parameter)
    build_program(program, read, directory, target, progress)


def build_program(
    program: Program, read: Callable[[Symbol], np.ndarray], directory: Path, target: Target, progress: Progress
) -> None:
    statics = Statics(program, read)
    plan = make_plan(program, statics)
    with (directory / files.WEIGHTS).open("wb") as weights:
        store = WeightStore(weights, statics, target.panel_width)
        image, source = compile_plan(plan, target, store, lambda done, total: progress("Packing weights", done, total))
        store.finish()
    progress("Generating code", 0, None)
    (directory / files.CODE).write_bytes(jit.object_code(source, target))
    (directory / files.SOURCE).write_bytes(source.encode())
    (directory / files.IMAGE).write_bytes(msgspec.json.encode(image))
    (directory / files.PROGRAM).write_bytes(program.to_json().encode())
