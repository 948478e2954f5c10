"""The part of compiling that needs the frontend. It runs on a cache miss only, and is what imports torch."""

import gc
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path

import msgspec

from tensorlift.backends import files
from tensorlift.backends.collector import collector_paused
from tensorlift.backends.cpu import system
from tensorlift.checkpoint.files import CONFIG
from tensorlift.checkpoint.source import Source, code_hashes
from tensorlift.compiler import cache
from tensorlift.compiler.generate import build_image
from tensorlift.compiler.head import add_head
from tensorlift.compiler.settings import Settings
from tensorlift.compiler.traced import write_trace
from tensorlift.frontend.blocks import export_blocks
from tensorlift.frontend.checkpoint import Checkpoint
from tensorlift.frontend.checkpoint.vetting import stand_in, vet_config
from tensorlift.frontend.gguf import GgufCheckpoint
from tensorlift.frontend.language_model import LanguageModel, lift_language_model, trace_key
from tensorlift.frontend.parameters import check_module, parameter_reader
from tensorlift.frontend.state_dicts import StateLayout, layout_of
from tensorlift.frontend.text import export_gguf_text, export_module_text, export_text
from tensorlift.frontend.threads import torch_threads
from tensorlift.weights.precision import BITS


def vet_download(folder: Path, settings: Settings) -> None:
    """Raises what a build would, as far as a folder without its weights shows it. The build reuses the trace."""
    settings.progress("Checking the config", 0, None)
    if stand_in(folder, model := vet_config(folder, settings.trusts_code)):
        with limited_threads(settings), cache.building(str(folder)) as builder:
            _program_stage(builder.stage, folder, model, settings)
    settings.progress("Checking the config", 1, 1)


def vet_checkpoint(source: Source, settings: Settings) -> None:
    """The same for a whole checkpoint, before its weights are hashed."""
    settings.progress("Reading the checkpoint", 0, None)
    with (
        limited_threads(settings),
        cache.building(source.name, source.check_unchanged) as builder,
        _opened(source) as (checkpoint, folder),
    ):
        _program_stage(builder.stage, folder, checkpoint.model, settings)


def build_checkpoint(source: Source, directory: Path, settings: Settings, stages: cache.Stages, key: object) -> None:
    """`key` stands for the files that the parameters are read from."""
    settings.progress("Reading the checkpoint", 0, None)
    with limited_threads(settings), _opened(source) as (checkpoint, folder):
        model = checkpoint.model
        if isinstance(checkpoint, GgufCheckpoint):
            export_gguf_text(checkpoint.header, directory)
        else:
            export_text(folder, directory, source.adapter, settings.trusts_code)
        read = parameter_reader(model, checkpoint.parameter, settings.weights in BITS, checkpoint.format_of)
        export_blocks(model, folder, directory)
        traced = _program_stage(stages, folder, model, settings)
        planned = build_image(traced, read, directory, settings, stages, key, checkpoint.note)
        if settings.with_head and isinstance(checkpoint, Checkpoint):
            add_head(checkpoint, planned, directory, settings)
        _write_layout(layout_of(model, checkpoint.dtype), directory)
    # The kernels' IR is cyclic, and a process that only generates may never reach a full collection.
    del checkpoint, model, read, planned
    gc.collect()


def build_module(
    given: object, directory: Path, settings: Settings, tokenizer: object = None, stop_ids: list[int] | None = None
) -> None:
    """A module has no files to tell whether it changed, so it is never cached."""
    module = check_module(given)
    export_module_text(module, tokenizer, stop_ids, directory)
    with limited_threads(settings):
        read = parameter_reader(module, module.get_parameter, finite=settings.weights in BITS)
        export_blocks(module, None, directory)
        _trace(module, settings, directory, has_weights=True)
        build_image(directory, read, directory, settings, cache.uncached(directory))
        _write_layout(layout_of(module, lambda name: module.get_parameter(name).dtype), directory)


@contextmanager
def _opened(source: Source) -> Iterator[tuple[Checkpoint | GgufCheckpoint, Path]]:
    """The checkpoint, and a folder with its config. The files that lie beside a GGUF file are no part of it."""
    if not source.gguf:
        yield Checkpoint(source.folder, source.adapter, source.trusts_code), source.folder
        return
    checkpoint = GgufCheckpoint(source.path)
    with system.temporary_folder() as folder:
        (folder / CONFIG).write_bytes(msgspec.json.encode(checkpoint.fields))
        yield checkpoint, folder


def _write_layout(layout: StateLayout, directory: Path) -> None:
    (directory / files.STATE_LAYOUT).write_bytes(msgspec.json.encode(layout))


def _program_stage(stages: cache.Stages, folder: Path, model: object, settings: Settings) -> Path:
    """Vetting and building must ask under one key, or the build would trace again."""
    code = code_hashes(folder) if settings.trusts_code else {}
    key = trace_key(folder, check_module(model), settings.context), code, settings.long_rope
    return stages("program", key, partial(_trace, model, settings))


def _trace(model: object, settings: Settings, directory: Path, has_weights: bool = False) -> None:
    lift = partial(lift_language_model, check_module(model), settings.context, has_weights, settings.long_rope)
    trace(lift, settings, directory)


def trace(lift: Callable[[], LanguageModel], settings: Settings, directory: Path) -> None:
    settings.progress("Tracing", 0, None)
    with collector_paused():
        lifted = lift()
        # A trace is full of cycles and holds the module's weights. It is still young here, so freeing it is quick.
        gc.collect(0)
    write_trace(directory, **lifted._asdict())


def limited_threads(settings: Settings) -> AbstractContextManager[None]:
    """PyTorch counts the host's cores, of which a container's quota may allow only a few."""
    return torch_threads(min(settings.backend.threads, system.default_threads()))
