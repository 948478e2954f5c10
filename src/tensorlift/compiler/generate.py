"""From a trace to packed weights, machine code, and the image that joins them."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec

from tensorlift.backends import files
from tensorlift.compiler.cache import Stages
from tensorlift.compiler.holdings import write_holdings
from tensorlift.compiler.latents import expanded
from tensorlift.compiler.settings import Settings
from tensorlift.compiler.traced import Traced, map_trace, read_trace
from tensorlift.plan import Plan, make_plan
from tensorlift.plan.statics import Statics, Stored
from tensorlift.plan.steps import Rows
from tensorlift.specs import Symbol
from tensorlift.weights.precision import BITS
from tensorlift.weights.rounding import in_bfloat16, matrix_parameters
from tensorlift.weights.store import Placed, Stack, pack_stacks, read_places, stacks_of, widening_notices

# What every load warns of. They are kept apart from the Program, which a load need not parse.
_NOTICES = "notices.json"


class PlannedWeights(NamedTuple):
    plan: Plan
    statics: Statics
    stacks: list[Stack]  # to be packed
    places: dict[Stack, Placed]  # of the tables, which the trace has stored


class Unpacked(NamedTuple):
    """A model on its way to an image, whose folder has only the tokenizer so far."""

    directory: Path
    traced: Path
    trace: Traced
    planned: PlannedWeights
    read_parameter: Callable[[Symbol], Stored]
    settings: Settings


def plan_weights(
    traced: Traced, read_parameter: Callable[[Symbol], Stored], weights: str, caches_latents: bool = True
) -> PlannedWeights:
    program, constants, tables, _ = traced
    rounded = matrix_parameters(program) if weights == "bfloat16" else set()

    def read(symbol: Symbol) -> Stored:
        if symbol in constants:
            return constants[symbol]
        return in_bfloat16(read_parameter(symbol)) if symbol in rounded else read_parameter(symbol)

    program, positions = (program, range(len(program.specs))) if caches_latents else expanded(program, read)
    statics = Statics(program, read, tables, getattr(read_parameter, "format_of", None))
    plan = make_plan(program, statics)
    for step in plan.steps:
        step.specs = [positions[position] for position in step.specs]
    places = {
        Stack(((Rows(symbol),),), None): Placed("tables", x.offset, x.dtype, 1, plan.context, x.width, in_rows=True)
        for symbol, x in tables.items()
    }
    return PlannedWeights(plan, statics, [stack for stack in stacks_of(plan, weights) if stack not in places], places)


def build_image(
    traced: Path,
    read_parameter: Callable[[Symbol], Stored],
    directory: Path,
    settings: Settings,
    stages: Stages,
    parameters_key: object = None,
    checkpoint_note: str | None = None,
) -> PlannedWeights:
    """`parameters_key` stands for all that `read_parameter` may return. The result has the place of every stack."""
    backend, trace = settings.backend, read_trace(map_trace(traced))
    planned = plan_weights(trace, read_parameter, settings.weights, backend.caches_latents)
    plan, statics, stacks, places = planned
    key = parameters_key, backend.name, settings.weights == "bfloat16", [stack.origin(statics) for stack in stacks]
    if calibrator := settings.calibrator:
        model = Unpacked(directory, traced, trace, planned, read_parameter, settings)
        packed = stages("weights", (key, calibrator.key, calibrator.inputs(model)), partial(calibrator.pack, model))
    else:
        progress = partial(
            settings.progress, "Packing weights" if settings.weights not in BITS else "Quantising weights"
        )
        packed = stages("weights", key, lambda to: pack_stacks(stacks, statics, backend.packer(), to, progress))
    places |= zip(stacks, read_places(packed), strict=True)

    write_holdings(directory, trace.program, plan, statics, stacks, settings.weights)
    settings.progress("Generating code", 0, None)
    with (directory / files.VECTORS).open("wb") as file:
        image, source = backend.generate(replace(plan, kv=settings.kv), settings.weights, places, file)
    code = stages("code", (backend.name, source), partial(backend.compile, source))
    folders = {"program": traced, "weights": packed, "code": code}
    relative = {stage: os.path.relpath(folder, directory) for stage, folder in folders.items()}
    notes = dict(context_note=trace.context_note, checkpoint_note=checkpoint_note)
    image = msgspec.structs.replace(image, stages=relative, **notes)
    (directory / files.IMAGE).write_bytes(msgspec.json.encode(image))
    # Among the refusals of a model that compiles, only those with advice cost its user speed or exactness.
    notices = [str(x) for x in statics.program.refusals if x.advice] + widening_notices(packed)
    (directory / _NOTICES).write_bytes(msgspec.json.encode(notices))
    return planned._replace(places=places)


def read_notices(directory: Path) -> list[str]:
    return msgspec.json.decode((directory / _NOTICES).read_bytes(), type=list[str])
