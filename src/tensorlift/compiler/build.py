"""Compiles a model into a directory. This runs on a cache miss only, and is what imports torch."""

import gc
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from tensorlift.backends.collector import collector_paused
from tensorlift.backends.cpu import system
from tensorlift.backends.files import NOTICE
from tensorlift.checkpoint.source import Source
from tensorlift.compiler.generate import build_program
from tensorlift.compiler.settings import Settings
from tensorlift.frontend.blocks import export_blocks
from tensorlift.frontend.checkpoint import Checkpoint
from tensorlift.frontend.checkpoint.vetting import stand_in
from tensorlift.frontend.language_model import lift_language_model
from tensorlift.frontend.text import export_text
from tensorlift.frontend.threads import torch_threads


def vet_checkpoint(folder: Path, settings: Settings) -> None:
    """Raises what a build would, as far as a folder without its weights shows it."""
    settings.progress("Checking the config", 0, None)
    if (model := stand_in(folder)) is not None:
        with _torch_threads(settings), _tracing():
            lift_language_model(model, settings.context, model.get_parameter)
    settings.progress("Checking the config", 1, 1)


def build_checkpoint(source: Source, directory: Path, settings: Settings) -> None:
    settings.progress("Reading the checkpoint", 0, None)
    with _torch_threads(settings):
        checkpoint = Checkpoint(source.folder, source.adapter)
    if checkpoint.notice:
        (directory / NOTICE).write_text(checkpoint.notice, encoding="utf-8")
    export_text(source.folder, directory, source.adapter)
    build_module(checkpoint.model, directory, settings, checkpoint)
    # The kernels' IR is cyclic, and a process that only generates may never reach a full collection.
    del checkpoint
    gc.collect()


def build_module(module: Any, directory: Path, settings: Settings, checkpoint: Checkpoint | None = None) -> None:
    settings.progress("Tracing", 0, None)
    read_parameter, folder = (checkpoint.read, checkpoint.folder) if checkpoint else (None, None)
    with _torch_threads(settings):
        with _tracing():
            lifted = lift_language_model(module, settings.context, read_parameter, settings.weights != "auto")
        if lifted.program.preview:
            export_blocks(module, folder, directory)
        build_program(lifted.program, lifted.read, directory, settings, lifted.tables, lifted.context_note)


@contextmanager
def _tracing() -> Iterator[None]:
    """A trace is full of cycles and holds the module's weights. It is still young here, so freeing it is quick."""
    with collector_paused():
        yield
        gc.collect(0)


def _torch_threads(settings: Settings) -> AbstractContextManager[None]:
    """PyTorch counts the host's cores, of which a container's quota may allow only a few."""
    return torch_threads(min(settings.backend.threads, system.default_threads()))
