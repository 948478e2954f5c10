"""The Model that `load` returns."""

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from collections.abc import Sequence as Items
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, Self, TypeGuard

import msgspec
import numpy as np

from tensorlift.backends import protocol
from tensorlift.checkpoint.blocks import BlockSettings
from tensorlift.checkpoint.text import TextSettings
from tensorlift.compiler.held import Held
from tensorlift.compiler.holdings import LOOSE
from tensorlift.compiler.repacking import Repacker
from tensorlift.compiler.settings import silent
from tensorlift.decoding.batch import as_finished, batch_scheduler
from tensorlift.decoding.chat import Turn, next_turn
from tensorlift.decoding.completion import Completion
from tensorlift.decoding.drafting.source import id_count
from tensorlift.decoding.generation import Generation
from tensorlift.decoding.modes import Modes
from tensorlift.decoding.options import Options
from tensorlift.decoding.request import Request
from tensorlift.decoding.scheduler import Scheduler
from tensorlift.decoding.scoring import Scorer
from tensorlift.decoding.steering import Steering, checked_bias
from tensorlift.decoding.stop_strings import StopStrings
from tensorlift.decoding.tokenizer import Message, Tokenizer
from tensorlift.errors import BadOptionError, BadTypeError, BadValueError, PromptTooLongError, TensorliftError
from tensorlift.own_copy import Copier
from tensorlift.pickling import Origin, reduced
from tensorlift.runtime.engine import Engine
from tensorlift.runtime.sequence import Progress, Sequence
from tensorlift.specs import Program

if TYPE_CHECKING:
    from tensorlift.decoding.constraints.matching import Vocabulary

Prompt = str | Items[Message] | Items[int]

# Each has a fork of the prompt's state.
_SCORED_AT_ONCE = 16
# The attributes that a pickle leaves out.
_RELOADED = ("engine", "tokenizer", "modes", "origin")


class Model:
    """A compiled language model. Threads may share it, and it pickles as the way to load it again."""

    def __init__(
        self,
        engine: Engine,
        tokenizer: Tokenizer | None = None,
        stop_ids: Iterable[int] = (),
        blocks: BlockSettings | None = None,
        *,
        stop_strings: Iterable[str] = (),
        suppress_tokens: Iterable[int] = (),
        checkpoint_sampling: Mapping[str, float] | None = None,
        repacker: Repacker | None = None,
        origin: Origin | None = None,
        held: Held | None = None,
        text: TextSettings | None = None,
        copier: Copier | None = None,
    ) -> None:
        self.engine = engine
        self.context = engine.image.context
        self.tokenizer = tokenizer
        self.stop_ids = frozenset(stop_ids)
        self.stop_strings = tuple(stop_strings)
        self.suppress_tokens = tuple(x for x in suppress_tokens if x < engine.image.vocabulary)
        self.checkpoint_sampling = dict(checkpoint_sampling or {})
        self.modes = Modes(blocks or BlockSettings())
        self.origin = origin
        self._repacker, self._held, self._text, self._copier = repacker, held, text, copier
        self._as_loaded = engine, tokenizer
        self._vocabularies: dict[object, Vocabulary] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        if (self.engine, self.tokenizer) != self._as_loaded:
            raise BadValueError("this model cannot be pickled or deep-copied: its engine or tokenizer was replaced")
        state = {name: x for name, x in vars(self).items() if not name.startswith("_") and name not in _RELOADED}
        return *reduced(self.origin, self.engine.weights_version), state | {"blocks": self.modes.blocks}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.modes = Modes(state.pop("blocks"))
        vars(self).update(state)

    def __copy__(self) -> Self:
        """It shares the engine, and so any later weights. A deep copy is loaded again, and has its own."""
        copy = object.__new__(type(self))
        vars(copy).update(vars(self))
        return copy

    @property
    def program(self) -> Program:
        return self.engine.program

    def sequence(self) -> Sequence:
        return Sequence(self.engine)

    def update_weights(self, state_dict: Mapping[str, Any]) -> None:
        """Replaces every weight, with no trace and no new machine code. Earlier sequences are refused afterwards.

        Each tensor is converted to the type that it was loaded in. A state dict that does not fit changes nothing.
        """
        if self.origin and self.origin.source.is_export:
            raise BadValueError("update_weights cannot change an export, which has no state dict. Load its checkpoint")
        if self._repacker is None:
            raise BadValueError("update_weights needs a model that tensorlift.load returned")
        stored = self._repacker.packed(state_dict)
        loose, in_engine = stored.pop(LOOSE), partial(self.engine.replace_weights, stored)
        if self._held:
            self._held.replace(stored["matrices"], loose, in_engine)
        else:
            in_engine()

    def save(self, folder: str | os.PathLike[str], *, progress: protocol.Progress = silent) -> None:
        """Writes an export to a new or empty folder, with the weights and stop ids that the model has now.

        `load` runs it on any supported CPU, without torch or the checkpoint.
        """
        from tensorlift.compiler.saving import save

        if self._held is None or self._text is None:
            raise BadValueError("save needs a model that tensorlift.load returned, with device='cpu'")
        if (self.engine, self.tokenizer) != self._as_loaded:
            raise BadValueError("this model cannot be saved: its engine or tokenizer was replaced")
        if self.engine.head:
            warnings.warn("An export leaves out the prediction head, so it may decode more slowly.", stacklevel=2)
        text = msgspec.structs.replace(
            self._text,
            stop_ids=self.stop_ids,
            stop_strings=self.stop_strings,
            suppress_tokens=self.suppress_tokens,
            sampling=self.checkpoint_sampling,
        )
        blocks = self.modes.blocks if self.engine.image.previews else None
        save(self._held, folder, text, self.tokenizer.to_json() if self.tokenizer else None, blocks, progress)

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
        sequence: Sequence | None = None,
        progress: Progress | None = None,
        **options: Any,
    ) -> Generation:
        """Yields the reply's text. Given the `sequence` of an earlier call, only the new tokens are computed.

        The other options are the fields of `tensorlift.decoding.options.Options`.
        """
        asked = Options.of(max_tokens=max_tokens, temperature=temperature, seed=seed, decode=decode, **options)
        if sequence is not None and not (isinstance(sequence, Sequence) and sequence.engine is self.engine):
            raise BadValueError("sequence must come from this model's own sequence(), and not from another model's")
        if sequence is not None:
            self.engine.check_current(sequence.state)
        decoder = self.request(prompt_or_messages, asked).decoder(sequence)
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

    def generate_many(self, prompts: Iterable[Prompt], **options: Any) -> list[Completion]:
        """The replies that `generate` gives, in order, from shared passes. All prompts are checked before any runs."""
        asked, requests = Options.of(**options), []
        if _is_chat(prompts := _listed(prompts, "prompts")):
            raise BadTypeError("prompts is one chat, and must be a list of prompts. Put it in a list")
        for index, prompt in enumerate(prompts):
            with _naming(f"prompts[{index}]"):
                requests.append(self.request(prompt, asked))
        replies = {}
        decoders = enumerate(request.decoder() for request in requests)
        scheduler = batch_scheduler(self.engine, self.modes.pacers, draft=self.drafting_engine(asked))
        for index, reply in as_finished(scheduler, decoders):
            with _naming(f"prompts[{index}]"):
                if isinstance(reply, Exception):
                    raise reply
            replies[index] = reply
        return [replies[index] for index in range(len(requests))]

    def score(self, prompt: Prompt, continuations: Iterable[str | Items[int]]) -> list[np.ndarray]:
        """For each continuation, the log probability of each of its tokens. The prompt is read once."""
        ids, wholes = self.prompt_ids(prompt), []
        for index, continuation in enumerate(_listed(continuations, "continuations")):
            with _naming(f"continuations[{index}]"):
                wholes.append(
                    self.request(ids + self._continuing(ids, continuation), Options(max_tokens=0, decode="causal"))
                )
        shared, scorers = self.sequence(), [Scorer(None, first=len(ids)) for _ in wholes]
        if wholes and ids[:-1]:
            shared.advance(ids[:-1], rewindable=0)
        decoders = (x.decoder(shared.fork(), scorer=scorer) for x, scorer in zip(wholes, scorers, strict=True))
        scheduler = Scheduler(self.engine, self.modes.pacers, _SCORED_AT_ONCE, has_streams=False)
        for _, result in as_finished(scheduler, enumerate(decoders)):
            if isinstance(result, Exception):
                raise result
        return [np.array([x.logprob for x in scorer.scores]) for scorer in scorers]

    def prompt_ids(self, prompt: Prompt) -> list[int]:
        """`encode`, for a prompt that is to be run."""
        return self._runnable(self.encode(prompt, limit=self.context))

    def request(self, prompt: Prompt, options: Options) -> Request:
        """Makes every check that needs the model, and runs nothing. The commands and the server come this way too."""
        sampling, draft = options.sampling(self.modes.blocks), self.drafting_engine(options)
        turn = self._turn(prompt, options)
        self.engine.check_start(self.engine.checked_ids(self._runnable(turn.ids)))
        constraint = self._vocabulary.constraint(turn.grammars) if turn.grammars else None
        bias = checked_bias(options.logit_bias, self.engine.image.vocabulary)
        # The checkpoint's stop strings would cut a reply short of its grammar.
        own_stops = () if options.ignore_eos or constraint else self.stop_strings
        return Request(
            engine=self.engine,
            tokenizer=self.tokenizer,
            modes=self.modes,
            options=options,
            turn=turn,
            sampling=sampling,
            steering=Steering(bias, options.logits_processor, constraint),
            suppressed=self.suppress_tokens,
            stop=(*StopStrings(options.stop).strings, *own_stops),
            stop_ids=frozenset() if options.ignore_eos else self.stop_ids,
            draft=draft,
        )

    def _turn(self, prompt: Prompt, options: Options) -> Turn:
        answer = None
        if options.has_shape:
            from tensorlift.decoding.constraints.grammars import answer_grammar

            answer = answer_grammar(options, self._vocabulary.tokens)
        if _is_chat(prompt) and self.tokenizer:
            return next_turn(self.tokenizer, prompt, options, answer, lambda: self._vocabulary, self.context)
        ids = self.encode(prompt, limit=self.context)
        for name in "tools", "template_args", "continue_final_message":
            if getattr(options, name):
                raise BadOptionError(name, "goes with chat messages, and the prompt is raw text or token ids")
        return Turn(ids, grammars={"answer": answer} if answer else None)

    @property
    def _vocabulary(self) -> "Vocabulary":
        # Imported here, so that a reply without a grammar does not wait for llguidance.
        from tensorlift.decoding.constraints.matching import Vocabulary

        if self.tokenizer is None:
            raise BadValueError("a schema, a regex or a grammar needs a tokenizer, and this model has none")
        key = self.tokenizer, frozenset(self.stop_ids)  # A caller may change either.
        if (found := self._vocabularies.get(key)) is None:
            found = Vocabulary(self.tokenizer, id_count(self.engine), self.stop_ids)
            self._vocabularies = {key: found}
        return found

    def _runnable(self, ids: list[int]) -> list[int]:
        if not ids:
            raise BadValueError(f"the prompt is empty: it has 0 tokens, and the model takes 1 to {self.context}")
        if len(ids) > self.context:
            raise PromptTooLongError(f"the prompt has {len(ids)} tokens, but the model's context is {self.context}")
        return ids

    def _continuing(self, ids: list[int], continuation: str | Items[int]) -> list[int]:
        if not isinstance(continuation, str):
            return self.engine.checked_ids(continuation)
        if self.tokenizer is None:
            raise BadValueError("this model has no tokenizer, so it takes token ids but not text")
        if not (more := self.tokenizer.encode_after(ids, continuation, limit=self.context)):
            raise BadValueError("it has no tokens")
        return more

    def drafting_engine(self, options: Options) -> Engine | None:
        """That of the draft model or the 4-bit copy, checked against this model."""
        draft, copier = options.draft, self._copier if self.engine is self._as_loaded[0] else None
        if draft is None and copier and copier.is_default and options.decode in ("auto", "draft"):
            draft = "self"
        if draft is None:
            return None
        if isinstance(draft, str) and draft == "self":
            if copier is None:
                raise BadValueError("draft='self' needs a model that tensorlift.load returned")
            return copier.copy_of(self.engine)
        if not isinstance(draft, Model):
            raise BadValueError(f"draft must be 'self' or a model from tensorlift.load, not {draft!r:.60}")
        if self.tokenizer and draft.tokenizer and not self.tokenizer.spells_like(draft.tokenizer):
            raise BadValueError("the draft model has another vocabulary, so its drafts would mean nothing to this one")
        return draft.engine


def _is_chat(prompt: object) -> TypeGuard[Items[Message]]:
    return isinstance(prompt, Items) and any(hasattr(x, "keys") for x in prompt[:1])


def _listed(items: Iterable[Any], name: str) -> list[Any]:
    """A string would be taken for its characters."""
    if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
        raise BadTypeError(f"{name} must be a list, not {type(items).__name__}")
    return list(items)


@contextmanager
def _naming(item: str) -> Iterator[None]:
    """Says which of many an error is about, unless its cause is an option that they share."""
    try:
        yield
    except BadOptionError:
        raise
    except TensorliftError as error:
        kind = type(error) if isinstance(error, BadValueError | BadTypeError) else TensorliftError
        raise kind(f"{item}: {error}") from error
