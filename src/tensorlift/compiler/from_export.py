"""What `build` is to a checkpoint, for an export. It needs neither torch nor transformers."""

from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path

import msgspec
import numpy as np

from tensorlift.backends.cpu.backend import CpuBackend
from tensorlift.backends.digest import digest, source_digest
from tensorlift.backends.files import IMAGE
from tensorlift.backends.image import Image
from tensorlift.checkpoint.blocks import BLOCKS_FILE
from tensorlift.checkpoint.coded import Coded, CodedReader
from tensorlift.checkpoint.encoder import ENCODER_ADVICE, ENCODER_FILE
from tensorlift.checkpoint.source import Source
from tensorlift.checkpoint.text import SETTINGS_FILE, TOKENIZER_FILE
from tensorlift.compiler.cache import Stages
from tensorlift.compiler.generate import build_image
from tensorlift.compiler.held import EXPORTED_AS
from tensorlift.compiler.settings import Settings
from tensorlift.compiler.traced import write_trace
from tensorlift.errors import BadValueError, TensorliftError
from tensorlift.exports.limits import check_memory
from tensorlift.exports.reading import Export, read_manifest
from tensorlift.plan.statics import widened
from tensorlift.specs import Symbol, token_axes
from tensorlift.weights.precision import BITS, quantised_as

# What the plan raises for a Program that is valid, but that no trace gives and no kernel takes.
_UNPLANNED = (AssertionError, LookupError, ArithmeticError, RecursionError, StopIteration, TypeError, ValueError)


def vet_download(folder: Path, settings: Settings) -> None:
    read_manifest(folder, str(folder))


def vet_checkpoint(source: Source, settings: Settings) -> None:
    _opened(source, settings)


def build_checkpoint(source: Source, directory: Path, settings: Settings, stages: Stages, key: object) -> None:
    """`key` stands for the shards."""
    export = _opened(source, settings)
    manifest = export.manifest
    key = key, digest(export.program, manifest.formats, manifest.coded, manifest.same_tables)
    key = key, source_digest(("exports", "compiler.from_export"))
    if export.text.has_tokenizer:
        (directory / TOKENIZER_FILE).write_text(export.tokenizer(), encoding="utf-8")
    (directory / SETTINGS_FILE).write_bytes(msgspec.json.encode(export.text))
    if export.encoder:
        (directory / ENCODER_FILE).write_bytes(msgspec.json.encode(export.encoder))
    if export.blocks:
        (directory / BLOCKS_FILE).write_bytes(msgspec.json.encode(export.blocks))
    # What was left as floats when the export was quantised stays so.
    weights = settings.weights if manifest.weights == "auto" else "auto"
    traced = stages("program", (key, settings.context), partial(_write_trace, export, settings.context))
    read = CodedReader(partial(_read, export, weights in BITS), export.format_of)
    try:
        build_image(traced, read, directory, settings._replace(weights=weights), stages, key, manifest.checkpoint_note)
    except TensorliftError:
        raise
    except _UNPLANNED as error:
        raise TensorliftError(f"The export {source.name} cannot be compiled: {error!r:.200}") from error
    if isinstance(settings.backend, CpuBackend):
        image = msgspec.json.decode((directory / IMAGE).read_bytes(), type=Image)
        check_memory(image, settings.backend.threads, source.name)
    exported_as = quantised_as(settings.weights) if manifest.weights == "auto" else manifest.weights
    (directory / EXPORTED_AS).write_bytes(msgspec.json.encode((exported_as, manifest.long_rope)))


def _opened(source: Source, settings: Settings) -> Export:
    settings.progress("Checking the export", 0, None)
    export, name = Export(source.folder, source.name), source.name
    manifest, context = export.manifest, export.program.context or 0
    if export.encoder and not settings.is_encoder:
        raise BadValueError(f"The export {name} is no language model. {ENCODER_ADVICE}")
    if settings.is_encoder and not export.encoder:
        raise BadValueError(f"The export {name} is a language model, and no encoder. Use tensorlift.load")
    if source.adapter:
        raise BadValueError(f"an adapter cannot be merged into the export {name}. Export its checkpoint with it")
    if (settings.context or 0) > context:
        raise BadValueError(f"the context cannot be {settings.context} tokens: {name} was exported with {context}")
    if settings.long_rope and not manifest.long_rope:
        raise BadValueError(f"long_rope is chosen when exporting, and {name} was exported without it")
    if manifest.weights != "auto" and settings.weights not in ("auto", manifest.weights):
        raise BadValueError(f"weights cannot be {settings.weights!r}: {name} was exported as {manifest.weights}")
    if manifest.weights != "auto" and settings.calibrator:
        raise BadValueError(f"calibrate needs weights that are not quantised, and {name} has {manifest.weights}")
    return export


def _write_trace(export: Export, context: int | None, directory: Path) -> None:
    """No table depends on the total length, so a shorter context only cuts them."""
    program = msgspec.structs.replace(export.program, context=context or export.program.context)
    blocks = cache(lambda name: _rows(export, Symbol(name), program.context))
    tables = {x.symbol: blocks(export.stored_name(x.symbol)) for x in export.statics if token_axes(x.shape)}
    write_trace(directory, program, {}, tables, None if context else export.manifest.context_note)


def _rows(export: Export, table: Symbol, context: int | None) -> Iterator[np.ndarray]:
    yield export.floats(table)[:context]


def _read(export: Export, must_be_finite: bool, symbol: Symbol) -> np.ndarray | Coded:
    values = export.read(symbol)
    is_weight = export.program[symbol].role == "parameter" and not isinstance(values, Coded)
    if must_be_finite and is_weight and not np.isfinite(widened(values)).all():
        raise BadValueError(f"the tensor {symbol} holds a NaN or infinite value, so it cannot be quantised")
    return values
