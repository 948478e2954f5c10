"""Text to token ids and back, from a cache entry alone."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import msgspec
import tokenizers

from tensorlift.checkpoint.text import SETTINGS_FILE, TOKENIZER_FILE, TextSettings
from tensorlift.decoding.lengths import check_text, refuse_early, within
from tensorlift.errors import TensorliftError, reporting

if TYPE_CHECKING:
    from tensorlift.decoding.templates.prompts import Prompts

Message = Mapping[str, Any]

_LEAD_TOKENS = 8


class Tokenizer:
    """Gives the ids and chat prompts of the AutoTokenizer it was exported from, except as `encode_chat` says."""

    def __init__(self, backend: tokenizers.Tokenizer, settings: TextSettings) -> None:
        backend.encode_special_tokens = settings.split_special_tokens
        self._backend = backend
        self._settings = settings

    @classmethod
    def load(cls, entry: Path) -> Self:
        settings = load_settings(entry)
        return cls(load_backend(entry, settings), settings)

    @property
    def has_chat_template(self) -> bool:
        return bool(self._settings.chat_template)

    def encode(self, text: str, *, limit: int | None = None) -> list[int]:
        """The ids of raw text, with any special tokens that the tokenizer puts around it.

        More than `limit` tokens raise PromptTooLongError, in time and memory that follow the limit and not the text.
        """
        check_text(text)
        refuse_early(text, limit, self._encode, len(text))
        return within(limit, self._encode(text))

    def encode_after(self, ids: Sequence[int], text: str, *, limit: int | None = None) -> list[int]:
        """The ids of text that continues `ids`. Alone, it might get the space that a tokenizer puts before a text."""
        check_text(text)
        refuse_early(text, limit, self._encode, len(text))
        lead = self.decode(ids[-_LEAD_TOKENS:])
        encodings = self._backend.encode_batch_fast([lead, lead + text, text], add_special_tokens=False)
        before, together, alone = (x.ids for x in encodings)
        return together[len(before) :] if together[: len(before)] == before else alone

    def render(self, messages: Sequence[Message]) -> str:
        """The conversation in the model's chat format, ending where the assistant's reply begins."""
        return self.prompts.text(messages)

    def encode_chat(self, messages: Sequence[Message], *, limit: int | None = None) -> list[int]:
        """Control tokens come from the template alone: one that a message spells stays text."""
        return self.prompts.make(messages, limit=limit).ids

    @cached_property
    def prompts(self) -> "Prompts":
        # Imported here so that raw prompts do not pay for jinja2.
        from tensorlift.decoding.templates.prompts import Prompts

        return Prompts(self._backend, self._settings)

    def decode(self, ids: Sequence[int]) -> str:
        """The text of `ids`, special tokens included. Ids in the padding beyond the vocabulary have none."""
        with reporting("token ids must be a list of non-negative 32-bit integers", OverflowError, TypeError):
            return self._backend.decode(ids, skip_special_tokens=False)

    def spelling(self, token_id: int) -> str:
        """The token as the vocabulary writes it, such as "Ġthe" or "<0xE2>"; empty beyond the vocabulary."""
        return self._backend.id_to_token(token_id) or ""

    @property
    def size(self) -> int:
        return self._backend.get_vocab_size()

    @property
    def added_tokens(self) -> dict[int, str]:
        return {token_id: token.content for token_id, token in self._backend.get_added_tokens_decoder().items()}

    def to_json(self) -> str:
        """As in tokenizer.json."""
        return self._backend.to_str()

    def spells_like(self, other: "Tokenizer") -> bool:
        """Whether the same ids mostly mean the same tokens. Models of one family differ in a few special ones."""
        sample = range(0, self.size, self.size // 100 + 1)
        return sum(self.spelling(x) == other.spelling(x) for x in sample) >= 0.9 * len(sample)

    def _encode(self, text: str) -> list[int]:
        # Unlike `encode`, this lets other threads run meanwhile.
        return self._backend.encode_batch_fast([text])[0].ids


def load_backend(entry: Path, settings: TextSettings) -> tokenizers.Tokenizer:
    if not settings.has_tokenizer:
        raise TensorliftError(
            "this model has no tokenizer files (such as tokenizer.json), so it takes token ids but not text"
        )
    path = entry / TOKENIZER_FILE
    with reporting(f"{path} is truncated or unreadable", Exception):  # the tokenizers library raises no subclass
        backend = tokenizers.Tokenizer.from_file(str(path))
    backend.encode_special_tokens = settings.split_special_tokens
    return backend


def load_settings(entry: Path) -> TextSettings:
    path = entry / SETTINGS_FILE
    with reporting(f"{path} is truncated or unreadable", OSError, msgspec.DecodeError):
        return msgspec.json.decode(path.read_bytes(), type=TextSettings)
