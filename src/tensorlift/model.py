"""`load`, and the Model that it returns."""

import os
import tempfile
from collections.abc import Callable, Iterable
from collections.abc import Sequence as Items
from pathlib import Path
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
from tensorlift.decoding.tokenizer import Message, Tokenizer, load_settings
from tensorlift.errors import BadValueError
from tensorlift.plan import MAX_INDEX
from tensorlift.runtime import cache
from tensorlift.runtime.engine import Engine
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
    ) -> None:
        self.engine = engine
        self.tokenizer = tokenizer
        self.stop_ids = frozenset(stop_ids)
        self._modes = Modes(engine, blocks or BlockSettings())

    @property
    def program(self) -> Program:
        return self.engine.program

    @property
    def context(self) -> int:
        return self.engine.image.context

    def sequence(self) -> Sequence:
        return Sequence(self.engine)

    def encode(self, prompt_or_messages: Prompt) -> list[int]:
        """A string is raw text, messages go through the chat template, and token ids stay as they are."""
        prompt: Any = prompt_or_messages
        is_text = isinstance(prompt, str) or (isinstance(prompt, Items) and any(hasattr(x, "keys") for x in prompt[:1]))
        if not is_text:
            return self.engine.checked_ids(prompt)
        if self.tokenizer is None:
            raise BadValueError("this model has no tokenizer, so it takes token ids but not text")
        return self.tokenizer.encode(prompt) if isinstance(prompt, str) else self.tokenizer.encode_chat(prompt)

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
            self.encode(prompt_or_messages),
            tokenizer=self.tokenizer,
            sampling=Sampling(temperature, top_k, top_p, min_p, *penalties, seed),
            max_tokens=max_tokens,
            stop=stop,
            stop_ids=self.stop_ids,
            progress=progress,
            decoder=decoder,
            draw_rows=self.engine.draw_rows,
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
) -> Model:
    """Compiles a checkpoint, or a PyTorch module that maps token ids [1, T] to logits. Checkpoints are cached.

    `adapter` is the folder of a LoRA adapter, which is merged into the checkpoint's weights.
    """
    _check_choice("weights", weights, *WEIGHT_TYPES)
    _check_choice("device", device, *DEVICES)
    _check_count("threads", threads, MAX_THREADS)
    _check_count("context", context, MAX_INDEX)
    threads, target = threads or system.default_threads(), select_target()
    settings = Settings(target, threads, weights, context, progress, device)
    engine_class = _engine_class(device)
    if not isinstance(hub_id_or_folder, str | os.PathLike):
        if adapter is not None:
            raise BadValueError("an adapter goes with a checkpoint. Merge it into a module with PEFT")
        return load_module(hub_id_or_folder, settings)

    source = locate(hub_id_or_folder, adapter)

    def build(directory: Path) -> None:
        progress("Importing PyTorch", 0, None)
        with collector_paused():
            from tensorlift.runtime.build import build_checkpoint

        build_checkpoint(source, directory, settings)

    options = {"weights": weights, "target": str(target) if device == "cpu" else device}
    options |= {"context": str(context)} if context else {}
    options |= {"adapter": str(source.adapter)} if source.adapter else {}
    entry = cache.entry(source, options | {"machine": target.triple.partition("-")[0]}, build)
    text = load_settings(entry)
    tokenizer = Tokenizer.load(entry) if text.has_tokenizer else None
    return Model(engine_class(entry, threads), tokenizer, text.stop_ids, _block_settings(entry))


def load_module(module: Any, settings: Settings) -> Model:
    """A module has no files to tell whether it changed, so it is never cached."""
    from tensorlift.runtime.build import build_module

    with tempfile.TemporaryDirectory(prefix="tensorlift-", ignore_cleanup_errors=True) as directory:
        build_module(module, Path(directory), settings)
        engine = _engine_class(settings.device)(Path(directory), settings.threads)
        return Model(engine, blocks=_block_settings(Path(directory)))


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


def _check_choice(name: str, value: object, *choices: str) -> None:
    if value not in choices:
        raise BadValueError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}")


def _check_count(name: str, value: object, limit: int) -> None:
    if value is not None and not (type(value) is int and 1 <= value <= limit):
        raise BadValueError(f"{name} must be an integer from 1 to {limit}, not {value!r}")
