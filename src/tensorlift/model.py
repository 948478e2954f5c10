"""The Model that `load` returns."""

from collections.abc import Callable, Iterable
from collections.abc import Sequence as Items
from typing import Any

import numpy as np

from tensorlift.checkpoint.blocks import BlockSettings
from tensorlift.decoding.completion import Completion
from tensorlift.decoding.decoder import Decoder, Request
from tensorlift.decoding.denoising import Block
from tensorlift.decoding.generation import Generation
from tensorlift.decoding.modes import Modes, check_options
from tensorlift.decoding.sampling import Sampling
from tensorlift.decoding.stop_strings import StopStrings
from tensorlift.decoding.tokenizer import Message, Tokenizer
from tensorlift.errors import BadValueError
from tensorlift.runtime.engine import Engine
from tensorlift.runtime.sequence import Sequence
from tensorlift.specs import Program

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

    def hidden_states(self, prompt: Prompt) -> np.ndarray:
        """float32 [tokens, hidden], as the head reads them: after the final norm."""
        return self.engine.hidden_states(self.engine.checked_ids(self.encode(prompt, limit=self.context)))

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
