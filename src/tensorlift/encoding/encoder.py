"""The Encoder that `load_encoder` returns."""

import os
import warnings
from collections.abc import Iterable, Iterator, Sized
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec
import numpy as np

from tensorlift.backends.protocol import Progress
from tensorlift.checkpoint.encoder import ACTIVATIONS, ENCODER_FILE, EncoderSettings
from tensorlift.compiler.held import Held
from tensorlift.compiler.settings import silent
from tensorlift.decoding.lengths import check_text
from tensorlift.encoding.inputs import Input, check_list
from tensorlift.encoding.tokenizer import EncoderTokenizer, Tokens
from tensorlift.errors import BadTypeError, BadValueError, TruncationWarning
from tensorlift.pickling import Origin, reduced
from tensorlift.runtime.encoding import EncoderEngine
from tensorlift.specs import Program

Method = Literal["embed", "rerank", "classify"]


class Encoded(NamedTuple):
    values: np.ndarray  # a row for each input, or for each of a tagger's tokens
    lengths: np.ndarray  # the tokens that were read of each input
    cut: int  # how many inputs were cut to fit


class Encoder:
    """A compiled embedder, reranker or classifier. Threads may share it, and it pickles as the way to load it again."""

    def __init__(self, directory: Path, engine: EncoderEngine, held: Held, origin: Origin) -> None:
        self._settings = settings = msgspec.json.decode((directory / ENCODER_FILE).read_bytes(), type=EncoderSettings)
        self.engine, self.origin, self._held = engine, origin, held
        self.tokenizer = EncoderTokenizer(directory, settings, engine.image)
        self.context, self.size, self.labels = engine.image.context, engine.width, list(settings.labels)
        self.prompts, self.default_prompt_name = dict(settings.prompts), settings.default_prompt_name
        self.is_tagger = settings.task == "tag"
        is_reranker = settings.task == "classify" and self.size == 1
        self.methods: tuple[Method, ...] = (
            ("embed",) if settings.task == "embed" else ("rerank", "classify") if is_reranker else ("classify",)
        )

    def __reduce__(self) -> tuple[Any, ...]:
        state = {name: getattr(self, name) for name in ("labels", "prompts", "default_prompt_name")}
        return *reduced(self.origin, weights_version=0), state

    @property
    def program(self) -> Program:
        return self.engine.program

    def embed(
        self, texts: str | Iterable[Input], *, prompt_name: str | None = None, prompt: str | None = None
    ) -> np.ndarray:
        """float32 [texts, size], or [size] for one string. A text may also be a list of token ids."""
        encoded = self.run(
            "embed", [texts] if isinstance(texts, str) else texts, prompt_name=prompt_name, prompt=prompt
        )
        self._warn_of_cuts(encoded)
        return encoded.values[0] if isinstance(texts, str) else encoded.values

    def rerank(
        self, query: str, documents: Iterable[str], *, prompt_name: str | None = None, prompt: str | None = None
    ) -> np.ndarray:
        """float32 [documents], in their own order. A higher score is a better match."""
        encoded = self.run("rerank", _pairs(query, documents), prompt_name=prompt_name, prompt=prompt)
        self._warn_of_cuts(encoded)
        return encoded.values

    def classify(
        self, texts: str | Iterable[Input], *, prompt_name: str | None = None, prompt: str | None = None
    ) -> Any:
        """Logits [texts, labels] for texts or pairs. A tagger gives a list, with [tokens, labels] for each.

        One string gives its own result, and no list.
        """
        inputs = [texts] if isinstance(texts, str) else texts
        values, lengths, _ = encoded = self.run("classify", inputs, prompt_name=prompt_name, prompt=prompt)
        self._warn_of_cuts(encoded)
        results = np.split(values, lengths.cumsum())[:-1] if self.is_tagger else values
        return results[0] if isinstance(texts, str) else results

    def offsets(self, text: str) -> np.ndarray:
        """[tokens, 2]: where each of a tagger's rows starts and ends in the text. Special tokens have (0, 0)."""
        check_text(text, "the text")
        return self.tokenizer.offsets(text)

    def run(
        self, method: Method, inputs: Iterable[Input], *, prompt_name: str | None = None, prompt: str | None = None
    ) -> Encoded:
        """A method's result with its counts, and no warning. For "rerank", the inputs are (query, document)."""
        parts = self.stream(method, inputs, prompt_name=prompt_name, prompt=prompt)
        first = next(parts, None)
        if first is None:
            shape = (0,) if method == "rerank" else (0, self.size)
            return Encoded(np.empty(shape, np.float32), np.empty(0, np.int32), 0)
        if isinstance(inputs, Sized) and len(first.lengths) == len(inputs):
            return first
        # Joining the parts at the end would take twice the memory, and a bytearray grows in place.
        values, lengths, cut = bytearray(first.values), [first.lengths], first.cut
        for part in parts:
            values += part.values.data
            lengths.append(part.lengths)
            cut += part.cut
        joined = np.frombuffer(values, np.float32).reshape(-1, *first.values.shape[1:])
        return Encoded(joined, np.concatenate(lengths), cut)

    def stream(
        self, method: Method, inputs: Iterable[Input], *, prompt_name: str | None = None, prompt: str | None = None
    ) -> Iterator[Encoded]:
        """As `run`, for some thousands of inputs at a time. It reads them as it goes."""
        slices = self.tokenize(method, inputs, prompt_name=prompt_name, prompt=prompt)
        return (self.encode(method, tokens) for tokens in slices)

    def tokenize(
        self, method: Method, inputs: Iterable[Input], *, prompt_name: str | None = None, prompt: str | None = None
    ) -> Iterator[Tokens]:
        """The first half of `stream`, which makes every check and runs nothing."""
        self.require(method)
        inputs, name = (_no_lone_texts(inputs), "documents") if method == "rerank" else (inputs, "texts")
        return self.tokenizer.tokenize(inputs, self._prompt(prompt_name, prompt), name)

    def encode(self, method: Method, tokens: Tokens) -> Encoded:
        """The second half."""
        values = self.engine.encode(tokens.lengths, tokens.ids, **tokens.marks)
        return Encoded(self.scores(values) if method == "rerank" else values, tokens.lengths, tokens.cut)

    def scores(self, logits: np.ndarray) -> np.ndarray:
        """From a reranker's [pairs, 1]."""
        return np.ascontiguousarray(ACTIVATIONS[self._settings.activation](logits[:, 0]))

    def require(self, method: Method) -> None:
        if method in self.methods:
            return
        does = {
            "embed": "gives embeddings",
            "rerank": "scores pairs of texts",
            "classify": f"gives {self.size} logits for each {'token' if self.is_tagger else 'text'}",
        }
        raise BadValueError(
            f"{self.origin.source.name} cannot {method}: it {does[self.methods[0]]}. Use {' or '.join(self.methods)}"
        )

    def save(self, folder: str | os.PathLike[str], *, progress: Progress = silent) -> None:
        """Writes an export to a new or empty folder, with the prompts and labels that the encoder has now.

        `load_encoder` runs it on any supported CPU, without torch or the checkpoint.
        """
        from tensorlift.compiler.saving import save

        settings = msgspec.structs.replace(
            self._settings,
            labels=tuple(self.labels),
            prompts=self.prompts,
            default_prompt_name=self.default_prompt_name,
        )
        save(self._held, folder, self.tokenizer.text, self.tokenizer.backend.to_str(), None, progress, settings)

    def _prompt(self, name: str | None, prompt: str | None) -> str:
        if prompt is not None:
            if name is not None:
                raise BadValueError("give prompt or prompt_name, and not both")
            check_text(prompt)
            return prompt
        if (name := self.default_prompt_name if name is None else name) is None:
            return ""
        if not isinstance(name, str) or name not in self.prompts:
            known = ", ".join(map(repr, self.prompts)) or "none"
            raise BadValueError(f"the model has no prompt named {name!r:.60}. It has {known}")
        return self.prompts[name]

    def _warn_of_cuts(self, encoded: Encoded) -> None:
        if encoded.cut:
            warnings.warn(TruncationWarning(encoded.cut, len(encoded.lengths), self.context), stacklevel=3)


def _pairs(query: str, documents: Iterable[str]) -> Iterator[tuple[str, str]]:
    check_text(query, "the query")
    check_list(documents, "documents")
    for place, document in enumerate(documents):
        if not isinstance(document, str):
            raise BadTypeError(f"documents[{place}] must be a string, not {type(document).__name__}")
        yield query, document


def _no_lone_texts(inputs: Iterable[Input]) -> Iterator[Input]:
    """A document without its query would get a score that means nothing."""
    check_list(inputs, "documents")
    for place, item in enumerate(inputs):
        if isinstance(item, str):
            raise BadTypeError(f"documents[{place}] must be a pair (query, document), not one string")
        yield item
