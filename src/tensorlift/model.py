"""`load`, and the Model that it returns."""

import operator
import os
import warnings
from collections.abc import Callable, Iterable
from collections.abc import Sequence as Items
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import msgspec

from tensorlift.backends.collector import collector_paused
from tensorlift.backends.cpu import system
from tensorlift.backends.cpu.targets import select_target
from tensorlift.decoding.completion import Completion
from tensorlift.decoding.decoder import Decoder, Request
from tensorlift.decoding.denoising import Block
from tensorlift.decoding.generation import Generation
from tensorlift.decoding.modes import Modes, check_options
from tensorlift.decoding.sampling import Sampling
from tensorlift.decoding.stop_strings import StopStrings
from tensorlift.decoding.tokenizer import Message, Tokenizer, load_settings
from tensorlift.errors import BadValueError
from tensorlift.plan import MAX_INDEX
from tensorlift.runtime import cache
from tensorlift.runtime.engine import Engine
from tensorlift.runtime.files import NOTICE
from tensorlift.runtime.progress import Progress, silent
from tensorlift.runtime.sequence import Sequence
from tensorlift.runtime.settings import Settings
from tensorlift.runtime.source import locate
from tensorlift.specs import Program
from tensorlift.specs.blocks import BLOCKS_FILE, BlockSettings
from tensorlift.weights.precision import WEIGHT_TYPES

MAX_THREADS = 1024
DEVICES = ("cpu", "cuda")

Prompt = str | Items[Message] | Items[int]


class Model:
    """A compiled language model. Threads may share it."""

    def __init__(
        self,
        engine: Engine,
        tokenizer: Tokenizer | None = None,
        stop_ids: Iterable[int] = (),
        blocks: BlockSettings | None = None,
        *,
        stop_strings: Iterable[str] = (),
        suppress_tokens: Iterable[int] = (),
    ) -> None:
        self.engine = engine
        self.tokenizer = tokenizer
        self.stop_ids = frozenset(stop_ids)
        self.stop_strings = tuple(stop_strings)
        self.suppress_tokens = tuple(x for x in suppress_tokens if x < engine.image.vocabulary)
        self._modes = Modes(engine, blocks or BlockSettings())

    @property
    def program(self) -> Program:
        return self.engine.program

    @property
    def context(self) -> int:
        return self.engine.image.context

    def sequence(self) -> Sequence:
        return Sequence(self.engine)

    def encode(self, prompt_or_messages: Prompt, *, limit: int | None = None) -> list[int]:
        """A string is raw text, messages go through the chat template, and token ids stay as they are.

        Text of more than `limit` tokens raises PromptTooLongError, without being tokenised whole.
        """
        prompt: Any = prompt_or_messages
        is_text = isinstance(prompt, str) or (isinstance(prompt, Items) and any(hasattr(x, "keys") for x in prompt[:1]))
        if not is_text:
            return self.engine.checked_ids(prompt)
        if self.tokenizer is None:
            raise BadValueError("this model has no tokenizer, so it takes token ids but not text")
        if isinstance(prompt, str):
            return self.tokenizer.encode(prompt, limit=limit)
        return self.tokenizer.encode_chat(prompt, limit=limit)

    def stream(
        self,
        prompt_or_messages: Prompt,
        max_tokens: int = 256,
        temperature: float = 0.0,
        seed: int | None = None,
        decode: str = "auto",
        *,
        top_k: int = 0,
        top_p: float = 1.0,
        min_p: float = 0.0,
        repetition_penalty: float | None = None,
        presence_penalty: float | None = None,
        frequency_penalty: float | None = None,
        stop: Items[str] = (),
        sequence: Sequence | None = None,
        progress: Callable[[int, int], None] | None = None,
        draft: "Model | None" = None,
        draft_width: int | None = None,
        lossy: bool = False,
        on_block: Callable[[Block], None] | None = None,
    ) -> Generation:
        """Yields the reply's text. Given the `sequence` of an earlier call, only the new tokens are computed."""
        check_options(decode, draft is not None, draft_width, lossy)
        if sequence is not None and not (isinstance(sequence, Sequence) and sequence.engine is self.engine):
            raise BadValueError("sequence must come from this model's own sequence(), and not from another model's")
        decoder: Callable[[Request], Decoder] = Decoder
        if decode == "denoise":
            decoder = self._modes.denoising(on_block)
        elif decode != "causal":
            decoder = self._modes.drafting(decode == "draft", self._drafting_engine(draft), draft_width, lossy)
        defaults = self._modes.blocks if decode == "denoise" else Sampling()
        penalties = (
            defaults.repetition_penalty if repetition_penalty is None else repetition_penalty,
            defaults.presence_penalty if presence_penalty is None else presence_penalty,
            defaults.frequency_penalty if frequency_penalty is None else frequency_penalty,
        )
        return Generation(
            self.sequence() if sequence is None else sequence,
            self.encode(prompt_or_messages, limit=self.context),
            tokenizer=self.tokenizer,
            sampling=Sampling(temperature, top_k, top_p, min_p, *penalties, seed),
            max_tokens=max_tokens,
            stop=(*StopStrings(stop).strings, *self.stop_strings),
            stop_ids=self.stop_ids,
            progress=progress,
            decoder=decoder,
            draw_rows=self.engine.draw_rows,
            suppressed=self.suppress_tokens,
        )

    def generate(
        self,
        prompt_or_messages: Prompt,
        max_tokens: int = 256,
        temperature: float = 0.0,
        seed: int | None = None,
        decode: str = "auto",
        **options: Any,
    ) -> Completion:
        """The whole reply. Takes the options of `stream`."""
        return self.stream(prompt_or_messages, max_tokens, temperature, seed, decode, **options).result()

    def _drafting_engine(self, draft: "Model | None") -> Engine | None:
        if draft is None:
            return None
        if not isinstance(draft, Model):
            raise BadValueError(f"draft must be a model from tensorlift.load, not {type(draft).__name__}")
        if self.tokenizer and draft.tokenizer and not self.tokenizer.spells_like(draft.tokenizer):
            raise BadValueError("the draft model has another vocabulary, so its drafts would mean nothing to this one")
        return draft.engine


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
    settings = Settings(target, threads, weights, context, progress, device)
    _engine_class(device)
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
            return import_module("tensorlift.runtime.build")

    source = locate(hub_id_or_folder, adapter, revision, lambda folder: builder().vet_checkpoint(folder, settings))
    options = {"weights": weights, "target": str(target) if device == "cpu" else device}
    options |= {"context": str(context)} if context else {}
    options |= {"adapter": str(source.adapter)} if source.adapter else {}
    options |= {"revision": revision} if revision not in (None, "main") else {}
    options |= {"machine": target.triple.partition("-")[0]}
    return _open(cache.entry(source, options, lambda to: builder().build_checkpoint(source, to, settings)), settings)


def load_module(module: Any, settings: Settings, tokenizer: Any = None, stop_ids: list[int] | None = None) -> Model:
    """A module has no files to tell whether it changed, so it is never cached."""
    from tensorlift.frontend.text import export_module_text
    from tensorlift.runtime.build import build_module

    with system.temporary_folder() as directory:
        export_module_text(module, tokenizer, stop_ids, directory)
        build_module(module, directory, settings)
        return _open(directory, settings)


def _open(directory: Path, settings: Settings) -> Model:
    text = load_settings(directory)
    engine = _engine_class(settings.device)(directory, settings.threads)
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


def _engine_class(device: str) -> type[Engine]:
    """Fails at once if the device cannot be had."""
    if device == "cpu":
        return Engine
    from tensorlift.backends.gpu.device import open_device

    open_device()
    from tensorlift.runtime.gpu import GpuEngine

    return GpuEngine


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
