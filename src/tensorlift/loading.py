"""`load` and `load_encoder`: from a checkpoint or a module to a Model or an Encoder."""

import operator
import os
import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import msgspec

from tensorlift.backends.cpu import system
from tensorlift.backends.cpu.backend import CpuBackend
from tensorlift.backends.cpu.targets import select_target
from tensorlift.backends.protocol import Progress
from tensorlift.calibration import calibrator_for
from tensorlift.checkpoint.blocks import BLOCKS_FILE, BlockSettings
from tensorlift.checkpoint.encoder import ENCODER_ADVICE
from tensorlift.checkpoint.files import GGUF_SUFFIX
from tensorlift.checkpoint.pipeline import holds_encoder
from tensorlift.checkpoint.source import Source, locate
from tensorlift.compiler import cache, driver
from tensorlift.compiler.generate import read_notices
from tensorlift.compiler.held import Held
from tensorlift.compiler.repacking import Repacker
from tensorlift.compiler.settings import DEVICES, KV_TYPES, Settings, backend_for, check_kv, silent
from tensorlift.decoding.tokenizer import Tokenizer, load_settings
from tensorlift.encoding.encoder import Encoder
from tensorlift.errors import BadTypeError, BadValueError, TensorliftError, reporting
from tensorlift.model import Model
from tensorlift.own_copy import Copier, check_can_copy
from tensorlift.pickling import Origin
from tensorlift.plan import MAX_INDEX
from tensorlift.runtime.encoding import EncoderEngine
from tensorlift.runtime.engine import Engine
from tensorlift.runtime.loaded import LoadedImage
from tensorlift.weights.precision import BITS, ENCODER_WEIGHT_TYPES, WEIGHT_TYPES

MAX_THREADS = 1024
# A recurrence of fewer operations for each token would gain nothing from more threads.
_SMALL_SCAN = 1 << 15


def load(
    hub_id_or_folder: object,
    weights: str = "auto",
    device: str = "cpu",
    threads: int | None = None,
    *,
    context: int | None = None,
    progress: Progress = silent,
    adapter: str | os.PathLike[str] | None = None,
    revision: str | None = None,
    tokenizer: object = None,
    stop_ids: Iterable[int] | None = None,
    trust_remote_code: bool = False,
    long_rope: bool = False,
    calibrate: bool = False,
    bits: float | None = None,
    draft: str | None = None,
    kv: str = "auto",
) -> Model:
    """Compiles a checkpoint, a GGUF file, an export, or a PyTorch module that maps token ids [1, T] to logits.

    All but modules are cached. A GGUF file on the hub is named as "org/name:file.gguf".
    `weights` is "bfloat16" to round float32 matrices, or "int8" or "int4" to quantise them.
    `adapter` is the folder of a LoRA adapter, which is merged into the checkpoint's weights.
    `revision` is a branch, tag or commit on the hub. `tokenizer` and `stop_ids` go with a module.
    `trust_remote_code` runs the checkpoint's own Python files, with all of this process's rights.
    `long_rope` gives a LongRoPE model its whole context, by using its long factors from the first token on.
    `calibrate` quantises with text that the model writes itself. `bits` is then the mean bits per weight to spend.
    `draft="self"` also compiles a 4-bit copy, which then drafts for every reply. `calibrate` applies to it too.
    `kv="int8"` caches keys and values in 8 bits.
    """
    _check_choice("weights", weights, *WEIGHT_TYPES)
    _check_choice("device", device, *DEVICES)
    _check_choice("kv", kv, *KV_TYPES)
    check_kv(kv, device)
    _check_count("threads", threads, MAX_THREADS)
    _check_count("context", context, MAX_INDEX)
    _check_switch("trust_remote_code", trust_remote_code)
    _check_switch("long_rope", long_rope)
    _check_switch("calibrate", calibrate)
    if draft is not None:
        _check_choice("draft", draft, "self")
        check_can_copy(weights, device)
    is_for_copy = draft is not None and weights not in BITS
    calibrator = calibrator_for("int4" if is_for_copy else weights, device, calibrate, bits)
    backend = backend_for(device, select_target(), threads or system.default_threads())
    settings = Settings(backend, weights, context, progress, trust_remote_code, long_rope, calibrator, kv)
    copying = settings._replace(weights="int4") if draft else None
    if is_for_copy:
        settings = settings._replace(calibrator=None)
    elif copying:  # The bits are then the model's own.
        copying = copying._replace(calibrator=calibrator_for("int4", device, calibrate, None))
    if not isinstance(hub_id_or_folder, str | os.PathLike):
        if adapter is not None:
            raise BadValueError("an adapter goes with a checkpoint. Merge it into a module with PEFT")
        if revision is not None:
            raise BadValueError("a revision goes with a hub id, and not with a module")
        return load_module(hub_id_or_folder, settings, tokenizer, _checked_stop_ids(stop_ids), copying)
    if tokenizer is not None or stop_ids is not None:
        raise BadValueError("tokenizer and stop_ids go with a module. A checkpoint has its own")
    vet = partial(driver.vet_download, settings=settings)
    with _naming_absent_packages():
        source = locate(hub_id_or_folder, adapter, revision, vet, trust_remote_code)
    choices = dict(weights=weights, context=context, long_rope=long_rope, calibrate=calibrate, bits=bits, draft=draft)
    origin = Origin(source, partial(load, device=device, threads=threads, kv=kv, **choices))  # type: ignore[arg-type]
    with ExitStack() as on_exit:
        with _advising_on_encoders(source):
            directory, is_cached = _compiled(source, settings, on_exit)
        return _open(directory, settings, origin, copying, stacklevel=3, is_cached=is_cached)


def load_encoder(
    hub_id_or_folder: str | os.PathLike[str],
    weights: str = "auto",
    threads: int | None = None,
    *,
    context: int | None = None,
    progress: Progress = silent,
    revision: str | None = None,
    trust_remote_code: bool = False,
) -> Encoder:
    """Compiles an embedder, a reranker or a classifier, from a checkpoint or an export. It is cached as by `load`.

    `context` is the most tokens that are read of a text, in place of the checkpoint's maximum length.
    """
    _check_choice("weights", weights, *ENCODER_WEIGHT_TYPES)
    _check_count("threads", threads, MAX_THREADS)
    _check_count("context", context, MAX_INDEX)
    _check_switch("trust_remote_code", trust_remote_code)
    if not isinstance(hub_id_or_folder, str | os.PathLike):
        raise BadTypeError(
            f"an encoder is a hub id or a folder, not {type(hub_id_or_folder).__name__}. Save it with save_pretrained"
        )
    backend = CpuBackend(select_target(), threads or system.default_threads())
    settings = Settings(backend, weights, context, progress, trust_remote_code, is_encoder=True)
    with _naming_absent_packages():
        source = locate(
            hub_id_or_folder, None, revision, partial(driver.vet_download, settings=settings), trust_remote_code
        )
    if source.gguf:
        raise BadValueError(
            f"{source.name} is a GGUF file, which only tensorlift.load reads. Use its original checkpoint"
        )
    origin = Origin(
        source, partial(load_encoder, weights=weights, threads=threads, context=context), takes_adapter=False
    )
    with ExitStack() as on_exit:
        directory, _ = _compiled(source, settings, on_exit)
        engine = EncoderEngine(directory, backend)
        for notice in _notices(directory, engine, source.name):
            warnings.warn(notice, stacklevel=2)
        return Encoder(directory, engine, Held(directory, engine.image, settings), origin)


def is_encoder(hub_id_or_folder: str | os.PathLike[str], *, revision: str | None = None) -> bool:
    """Whether it is meant for `load_encoder` rather than `load`. It imports no torch, and downloads no weights."""

    def stop(folder: Path) -> None:
        raise _WithoutWeightsError(folder)

    if os.fspath(hub_id_or_folder).endswith(GGUF_SUFFIX):
        return False
    try:
        source = locate(hub_id_or_folder, revision=revision, vet=stop)
    except _WithoutWeightsError as stopped:
        return _holds_encoder(stopped.args[0])
    return not source.gguf and _holds_encoder(source.folder)


class _WithoutWeightsError(TensorliftError):
    """Ends a download once the folder that it names has all but the weights."""


def _holds_encoder(folder: Path) -> bool:
    try:
        return holds_encoder(folder)
    except TensorliftError:  # Loading names what is wrong with a file.
        return False


@contextmanager
def _advising_on_encoders(source: Source) -> Iterator[None]:
    """A causal embedder may load as a language model too, so only a failure shows that `load` was the wrong call."""
    try:
        yield
    except TensorliftError as error:
        is_advised = ENCODER_ADVICE in str(error) or isinstance(error, cache.CannotStoreError | BadValueError)
        if is_advised or source.gguf or not _holds_encoder(source.folder):
            raise
        raise TensorliftError(f"{source.name} is no language model. {ENCODER_ADVICE} ({error})") from error


def load_module(
    module: object,
    settings: Settings,
    tokenizer: object = None,
    stop_ids: list[int] | None = None,
    copying: Settings | None = None,
) -> Model:
    from tensorlift.compiler.build import build_module

    with system.temporary_folder() as directory:
        build_module(module, directory, settings, tokenizer, stop_ids)
        return _open(directory, settings, None, copying, stacklevel=4)


def _compiled(source: Source, settings: Settings, on_exit: ExitStack) -> tuple[Path, bool]:
    """The image's folder, and whether that is in the cache. A temporary one stays until `on_exit` closes."""
    try:
        with _naming_absent_packages():
            return driver.compiled(source, settings), True
    except cache.CannotStoreError as error:
        if not source.is_export:
            raise
        warnings.warn(f"{error} Until then, it is compiled at every start.", stacklevel=3)
    # An export is quick to compile, and may be meant for a container whose files are read-only.
    from tensorlift.compiler.from_export import build_checkpoint

    failure = f"Cannot compile {source.name} in a temporary folder either. Set TMPDIR to a writable one"
    with reporting(failure, OSError), _naming_absent_packages():
        directory = on_exit.enter_context(system.temporary_folder())
        build_checkpoint(source, directory, settings, cache.uncached(directory), key=None)
    return directory, False


def _open(
    directory: Path,
    settings: Settings,
    origin: Origin | None,
    copying: Settings | None,
    stacklevel: int,
    is_cached: bool = False,
) -> Model:
    """`copying` is for a 4-bit copy that is wanted now. `stacklevel` leads from here to the caller of `load`."""
    text, blocks = load_settings(directory), directory / BLOCKS_FILE
    engine = Engine(directory, settings.backend)
    for notice in _notices(directory, engine, origin.source.name if origin else ""):
        warnings.warn(notice, stacklevel=stacklevel)
    held = Held(directory, engine.image, settings) if isinstance(settings.backend, CpuBackend) else None
    plain = settings._replace(weights="int4", calibrator=None, progress=silent)
    copier = Copier(copying or plain, origin.source if origin and is_cached else None, held, is_default=bool(copying))
    if copying:
        with _naming_absent_packages():
            copier.copy_of(engine)
    return Model(
        engine,
        Tokenizer.load(directory) if text.has_tokenizer else None,
        text.stop_ids,
        msgspec.json.decode(blocks.read_bytes(), type=BlockSettings) if blocks.is_file() else None,
        stop_strings=text.stop_strings,
        suppress_tokens=text.suppress_tokens,
        checkpoint_sampling=text.sampling,
        repacker=None if origin and origin.source.is_export else Repacker(directory, engine.image, settings),
        origin=origin,
        held=held,
        text=text,
        copier=copier,
    )


def _notices(directory: Path, engine: LoadedImage, name: str) -> Iterator[str]:
    for note in filter(None, (engine.image.checkpoint_note, engine.image.head_note)):
        yield f"{name} {note}"
    if engine.image.context_note:
        yield engine.image.context_note
    yield from read_notices(directory)
    serial = (x for x in engine.image.calls if x.kernel.startswith("serial_scan") and x.cost.operations > _SMALL_SCAN)
    for line in dict.fromkeys(engine.program.locations[call.specs[-1]] for call in serial):
        yield f"{line}  each part of this state reads all the others, so it runs on one thread."


@contextmanager
def _naming_absent_packages() -> Iterator[None]:
    """An installation for exports lacks some of this package's requirements."""
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name not in ("torch", "transformers", "gguf"):
            raise
        raise TensorliftError(
            f"{error.name} is not installed. An export runs without it, but a checkpoint and calibration need it: "
            "install tensorlift with its dependencies"
        ) from error


def _checked_stop_ids(stop_ids: Iterable[int] | None) -> list[int] | None:
    with reporting("stop_ids must be a list of token ids", TypeError, kind=BadValueError):
        return None if stop_ids is None else list(map(operator.index, stop_ids))


def _check_choice(name: str, value: object, *choices: str) -> None:
    if value not in choices:
        raise BadValueError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}")


def _check_switch(name: str, value: object) -> None:
    """Any string would count as true, even "no"."""
    if not isinstance(value, bool):
        raise BadValueError(f"{name} must be True or False, not {value!r}")


def _check_count(name: str, value: object, limit: int) -> None:
    if value is not None and not (type(value) is int and 1 <= value <= limit):
        raise BadValueError(f"{name} must be an integer from 1 to {limit}, not {value!r}")
