"""Tokenises no more of a long text than the model will read, since a character takes the tokenizer over 100 bytes."""

from collections.abc import Sequence
from typing import TypeVar

import tokenizers

from tensorlift.errors import PromptTooLongError

# The most of one text that is tokenised at once. Only a text that is nearly all spaces or one word needs more.
MOST_CHARACTERS = 1 << 21
# A window's edge may split a word, which changes fewer tokens than this.
_MARGIN = 128
# A first guess, which is too many for any ordinary text.
_CHARACTERS_PER_TOKEN = 6
_GROWTH = 4
_COUNTED_AT_ONCE = 1 << 17

Items = TypeVar("Items", str, list)


class Windows:
    """A window is the end of a text that the model keeps."""

    def __init__(self, backend: tokenizers.Tokenizer, tokens: int, cuts_start: bool) -> None:
        self._backend, self._enough, self._cuts_start = backend, tokens + _MARGIN, cuts_start
        self.characters = _CHARACTERS_PER_TOKEN * self._enough

    def ids(self, texts: Sequence[str]) -> list[list[int]]:
        """Without special tokens. A text that has more than the model reads may have only some of its surplus."""
        size = self.characters
        found = self._encoded([x if len(x) <= size else self.kept(x, size) for x in texts])
        for place, text in enumerate(texts):
            if len(text) > size and len(found[place]) < self._enough:
                found[place] = self._widened(text, size)[1]
        return found

    def window(self, text: str) -> str:
        return self._widened(text, self.characters // _GROWTH)[0]

    def count(self, text: str) -> int:
        """All of a text's tokens, give or take one for each piece."""
        starts = range(0, len(text), _COUNTED_AT_ONCE)
        return sum(len(self._encoded([text[start : start + _COUNTED_AT_ONCE]])[0]) for start in starts)

    def kept(self, items: Items, count: int) -> Items:
        return items[max(len(items) - count, 0) :] if self._cuts_start else items[:count]

    def _widened(self, text: str, size: int) -> tuple[str, list[int]]:
        while size < MOST_CHARACTERS:
            size = min(size * _GROWTH, MOST_CHARACTERS)
            (ids,) = self._encoded([window := self.kept(text, size)])
            if len(ids) >= self._enough or len(text) <= size:
                return window, ids
        raise PromptTooLongError(
            f"the text that begins {text[:20]!r} has {len(text):,} characters, and {MOST_CHARACTERS:,} of them do not "
            "fill the model's context. Remove its runs of spaces or its longest words, or split it"
        )

    def _encoded(self, texts: list[str]) -> list[list[int]]:
        return [x.ids for x in self._backend.encode_batch_fast(texts, add_special_tokens=False)]
