"""What `build` is to a language model's checkpoint, for an encoder's."""

import gc
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from tensorlift.checkpoint.source import Source, code_hashes
from tensorlift.compiler import cache
from tensorlift.compiler.build import limited_threads, trace
from tensorlift.compiler.generate import build_image
from tensorlift.compiler.settings import Settings
from tensorlift.frontend.checkpoint.encoder import EncoderCheckpoint, vet_encoder
from tensorlift.frontend.encoder import lift_encoder
from tensorlift.frontend.language_model import trace_key
from tensorlift.frontend.parameters import parameter_reader
from tensorlift.plan import LOGITS
from tensorlift.weights.precision import BITS


def vet_download(folder: Path, settings: Settings) -> None:
    settings.progress("Checking the config", 0, None)
    vet_encoder(folder, settings.trusts_code)
    settings.progress("Checking the config", 1, 1)


def vet_checkpoint(source: Source, settings: Settings) -> None:
    settings.progress("Reading the checkpoint", 0, None)
    with limited_threads(settings), cache.building(source.name, source.check_unchanged) as builder:
        _program_stage(builder.stage, EncoderCheckpoint(source.folder, source.trusts_code), settings)


def build_checkpoint(source: Source, directory: Path, settings: Settings, stages: cache.Stages, key: object) -> None:
    settings.progress("Reading the checkpoint", 0, None)
    with limited_threads(settings):
        checkpoint = EncoderCheckpoint(source.folder, source.trusts_code)
        read = parameter_reader(checkpoint.model, checkpoint.parameter, settings.weights in BITS, checkpoint.format_of)
        traced = _program_stage(stages, checkpoint, settings)
        planned = build_image(traced, read, directory, settings, stages, (key, "encoder"), checkpoint.note)
        checkpoint.export_text(directory, planned.plan.entries[LOGITS].output.width)
    del checkpoint, read, planned
    gc.collect()


def _program_stage(stages: cache.Stages, checkpoint: EncoderCheckpoint, settings: Settings) -> Path:
    model, pipeline, context = checkpoint.model, checkpoint.pipeline, checkpoint.context(settings.context)
    code = code_hashes(pipeline.trunk) if settings.trusts_code else {}
    # A copy of the folder, or one with other prompts, has the same trace.
    traced = replace(pipeline, trunk=None, settings=pipeline.settings.task), model.marks, model.has_types
    key = trace_key(pipeline.trunk, model, context), code, traced
    return stages("program", key, partial(trace, partial(lift_encoder, model, context, model.marks), settings))
