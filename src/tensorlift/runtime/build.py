"""Compiles a model into a directory. This runs on a cache miss only, and is what imports torch."""

from pathlib import Path
from typing import Any

from tensorlift.backends.collector import collector_paused
from tensorlift.frontend.blocks import export_blocks
from tensorlift.frontend.checkpoint import Checkpoint
from tensorlift.frontend.checkpoint.vetting import stand_in
from tensorlift.frontend.language_model import lift_language_model
from tensorlift.frontend.text import export_text
from tensorlift.runtime.generate import build_program
from tensorlift.runtime.settings import Settings
from tensorlift.runtime.source import Source


def vet_checkpoint(folder: Path, settings: Settings) -> None:
    """Raises what a build would, as far as a folder without its weights shows it."""
    settings.progress("Checking the config", 0, None)
    if (model := stand_in(folder)) is not None:
        with collector_paused():
            lift_language_model(model, settings.context, model.get_parameter)
    settings.progress("Checking the config", 1, 1)


def build_checkpoint(source: Source, directory: Path, settings: Settings) -> None:
    settings.progress("Reading the checkpoint", 0, None)
    checkpoint = Checkpoint(source.folder, source.adapter)
    export_text(source.folder, directory, source.adapter)
    build_module(checkpoint.model, directory, settings, checkpoint)


def build_module(module: Any, directory: Path, settings: Settings, checkpoint: Checkpoint | None = None) -> None:
    settings.progress("Tracing", 0, None)
    read_parameter, folder = (checkpoint.read, checkpoint.folder) if checkpoint else (None, None)
    with collector_paused():
        program, read = lift_language_model(module, settings.context, read_parameter, settings.weights != "auto")
    if program.preview:
        export_blocks(module, folder, directory)
    build_program(program, read, directory, settings)
