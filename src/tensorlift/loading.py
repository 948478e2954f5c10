"""`load`: from a checkpoint or a module to a Model."""

import operator
import os
import warnings
from collections.abc import Iterable
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import msgspec

from tensorlift.backends.collector import collector_paused
from tensorlift.backends.cpu import system
from tensorlift.backends.cpu.targets import select_target
from tensorlift.backends.files import NOTICE
from tensorlift.backends.protocol import Progress
from tensorlift.checkpoint.blocks import BLOCKS_FILE, BlockSettings
from tensorlift.checkpoint.source import locate
from tensorlift.compiler import cache
from tensorlift.compiler.settings import DEVICES, Settings, backend_for, silent
from tensorlift.decoding.tokenizer import Tokenizer, load_settings
from tensorlift.errors import BadValueError
from tensorlift.model import Model
from tensorlift.plan import MAX_INDEX
from tensorlift.runtime.engine import Engine
from tensorlift.weights.precision import WEIGHT_TYPES

MAX_THREADS = 1024


def load(
    hub_id_or_folder: Any,
    weights: str = "auto",
    device: str = "cpu",
    threads: int | None = None,
    *,
    context: int | None = None,
    progress: Progress = silent,
    adapter: str | os.PathLike[str] | None = None,
    revision: str | None = None,
    tokenizer: Any = None,
    stop_ids: Iterable[int] | None = None,
) -> Model:
    """Compiles a checkpoint, or a PyTorch module that maps token ids [1, T] to logits. Checkpoints are cached.

    `adapter` is the folder of a LoRA adapter, which is merged into the checkpoint's weights.
    `revision` is a branch, tag or commit on the hub. `tokenizer` and `stop_ids` go with a module.
    """
    _check_choice("weights", weights, *WEIGHT_TYPES)
    _check_choice("device", device, *DEVICES)
    _check_count("threads", threads, MAX_THREADS)
    _check_count("context", context, MAX_INDEX)
    threads, target = threads or system.default_threads(), select_target()
    settings = Settings(backend_for(device, target, threads), weights, context, progress)
    if not isinstance(hub_id_or_folder, str | os.PathLike):
        if adapter is not None:
            raise BadValueError("an adapter goes with a checkpoint. Merge it into a module with PEFT")
        if revision is not None:
            raise BadValueError("a revision goes with a hub id, and not with a module")
        return load_module(hub_id_or_folder, settings, tokenizer, _checked_stop_ids(stop_ids))
    if tokenizer is not None or stop_ids is not None:
        raise BadValueError("tokenizer and stop_ids go with a module. A checkpoint has its own")

    def builder() -> ModuleType:
        progress("Importing PyTorch", 0, None)
        with collector_paused():
            return import_module("tensorlift.compiler.build")

    source = locate(hub_id_or_folder, adapter, revision, lambda folder: builder().vet_checkpoint(folder, settings))
    options = {"weights": weights, "target": settings.backend.name}
    options |= {"context": str(context)} if context else {}
    options |= {"adapter": str(source.adapter)} if source.adapter else {}
    options |= {"revision": revision} if revision not in (None, "main") else {}
    options |= {"machine": target.triple.partition("-")[0]}
    return _open(cache.entry(source, options, lambda to: builder().build_checkpoint(source, to, settings)), settings)


def load_module(module: Any, settings: Settings, tokenizer: Any = None, stop_ids: list[int] | None = None) -> Model:
    """A module has no files to tell whether it changed, so it is never cached."""
    from tensorlift.compiler.build import build_module
    from tensorlift.frontend.text import export_module_text

    with system.temporary_folder() as directory:
        export_module_text(module, tokenizer, stop_ids, directory)
        build_module(module, directory, settings)
        return _open(directory, settings)


def _open(directory: Path, settings: Settings) -> Model:
    text = load_settings(directory)
    engine = Engine(directory, settings.backend)
    if (directory / NOTICE).is_file():
        warnings.warn((directory / NOTICE).read_text(encoding="utf-8"), stacklevel=3)
    if engine.image.context_note:
        warnings.warn(engine.image.context_note, stacklevel=3)
    return Model(
        engine,
        Tokenizer.load(directory) if text.has_tokenizer else None,
        text.stop_ids,
        _block_settings(directory),
        stop_strings=text.stop_strings,
        suppress_tokens=text.suppress_tokens,
    )


def _block_settings(directory: Path) -> BlockSettings | None:
    path = directory / BLOCKS_FILE
    return msgspec.json.decode(path.read_bytes(), type=BlockSettings) if path.is_file() else None


def _checked_stop_ids(stop_ids: Iterable[int] | None) -> list[int] | None:
    try:
        return None if stop_ids is None else list(map(operator.index, stop_ids))
    except TypeError as error:
        raise BadValueError(f"stop_ids must be a list of token ids: {error}") from error


def _check_choice(name: str, value: object, *choices: str) -> None:
    if value not in choices:
        raise BadValueError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}")


def _check_count(name: str, value: object, limit: int) -> None:
    if value is not None and not (type(value) is int and 1 <= value <= limit):
        raise BadValueError(f"{name} must be an integer from 1 to {limit}, not {value!r}")
