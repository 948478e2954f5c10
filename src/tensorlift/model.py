"""The Model that `load` returns."""

from collections.abc import Callable, Iterable, Mapping
from collections.abc import Sequence as Items
from typing import Any, SupportsIndex, TypeGuard

import numpy as np

from tensorlift.checkpoint.blocks import BlockSettings
from tensorlift.compiler.repacking import Repacker
from tensorlift.decoding.completion import Completion
from tensorlift.decoding.decoder import Reply
from tensorlift.decoding.diffusion import Block
from tensorlift.decoding.generation import Generation
from tensorlift.decoding.modes import Modes, check_options
from tensorlift.decoding.sampling import Sampler, Sampling
from tensorlift.decoding.scheduler import Scheduler
from tensorlift.decoding.stop_strings import StopStrings
from tensorlift.decoding.tokenizer import Message, Tokenizer
from tensorlift.decoding.transcript import Transcript
from tensorlift.errors import BadValueError, PromptTooLongError
from tensorlift.runtime.engine import Engine
from tensorlift.runtime.sequence import Progress, Sequence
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
        repacker: Repacker | None = None,
    ) -> None:
        self.engine = engine
        self.context = engine.image.context
        self.tokenizer = tokenizer
        self.stop_ids = frozenset(stop_ids)
        self.stop_strings = tuple(stop_strings)
        self.suppress_tokens = tuple(x for x in suppress_tokens if x < engine.image.vocabulary)
        self.modes = Modes(blocks or BlockSettings())
        self._repacker = repacker

    @property
    def program(self) -> Program:
        return self.engine.program

    def sequence(self) -> Sequence:
        return Sequence(self.engine)

    def update_weights(self, state_dict: Mapping[str, Any]) -> None:
        """Replaces every weight, with no trace and no new machine code. Earlier sequences are refused afterwards.

        Each tensor is converted to the type that it was loaded in. A state dict that does not fit changes nothing.
        """
        if self._repacker is None:
            raise BadValueError("update_weights needs a model that tensorlift.load returned")
        self.engine.replace_weights(self._repacker.packed(state_dict))

    def encode(self, prompt_or_messages: Prompt, *, limit: int | None = None) -> list[int]:
        """A string is raw text, messages go through the chat template, and token ids stay as they are.

        Text of more than `limit` tokens raises PromptTooLongError, without being tokenised whole.
        """
        prompt = prompt_or_messages
        if not (isinstance(prompt, str) or _is_chat(prompt)):
            return self.engine.checked_ids(prompt)
        if self.tokenizer is None:
            raise BadValueError("this model has no tokenizer, so it takes token ids but not text")
        if isinstance(prompt, str):
            return self.tokenizer.encode(prompt, limit=limit)
        return self.tokenizer.encode_chat(prompt, limit=limit)

    def hidden_states(self, prompt: Prompt) -> np.ndarray:
        """float32 [tokens, hidden], as the head reads them: after the final norm."""
        return self.engine.hidden_states(self.prompt_ids(prompt))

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
        progress: Progress | None = None,
        draft: "Model | None" = None,
        draft_width: int | None = None,
        lossy: bool = False,
        on_block: Callable[[Block], None] | None = None,
    ) -> Generation:
        """Yields the reply's text. Given the `sequence` of an earlier call, only the new tokens are computed."""
        check_options(decode, draft is not None, draft_width, lossy)
        if sequence is not None and not (isinstance(sequence, Sequence) and sequence.engine is self.engine):
            raise BadValueError("sequence must come from this model's own sequence(), and not from another model's")
        if sequence is not None:
            self.engine.check_current(sequence.state)
        if isinstance(max_tokens, bool) or not isinstance(max_tokens, SupportsIndex) or max_tokens < 0:
            raise BadValueError(f"max_tokens must be an integer, 0 or more, not {max_tokens!r}")
        prompt = self.prompt_ids(prompt_or_messages)
        defaults = self.modes.blocks if decode == "denoise" else Sampling()
        penalties = (
            defaults.repetition_penalty if repetition_penalty is None else repetition_penalty,
            defaults.presence_penalty if presence_penalty is None else presence_penalty,
            defaults.frequency_penalty if frequency_penalty is None else frequency_penalty,
        )
        sampling = Sampling(temperature, top_k, top_p, min_p, *penalties, seed)
        sampler = Sampler(sampling, self.engine.draw_rows, self.suppress_tokens)
        budget, stop = min(max_tokens, self.context - len(prompt)), (*StopStrings(stop).strings, *self.stop_strings)
        transcript = Transcript(self.tokenizer, prompt[-1], budget, stop, self.stop_ids)
        reply = Reply(self.sequence() if sequence is None else sequence, prompt, sampler, transcript)
        decoder = self.modes.decoder(reply, decode, self._drafting_engine(draft), draft_width, lossy, on_block)
        return Generation(Scheduler(self.engine, self.modes.pacers), decoder, progress)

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

    def prompt_ids(self, prompt: Prompt) -> list[int]:
        """`encode`, for a prompt that is to be run."""
        if not (ids := self.encode(prompt, limit=self.context)):
            raise BadValueError(f"the prompt is empty: it has 0 tokens, and the model takes 1 to {self.context}")
        if len(ids) > self.context:
            raise PromptTooLongError(f"the prompt has {len(ids)} tokens, but the model's context is {self.context}")
        return ids

    def _drafting_engine(self, draft: "Model | None") -> Engine | None:
        if draft is None:
            return None
        if not isinstance(draft, Model):
            raise BadValueError(f"draft must be a model from tensorlift.load, not {type(draft).__name__}")
        if self.tokenizer and draft.tokenizer and not self.tokenizer.spells_like(draft.tokenizer):
            raise BadValueError("the draft model has another vocabulary, so its drafts would mean nothing to this one")
        return draft.engine


def _is_chat(prompt: object) -> TypeGuard[Items[Message]]:
    return isinstance(prompt, Items) and any(hasattr(x, "keys") for x in prompt[:1])
