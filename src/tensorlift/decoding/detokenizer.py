"""Turn tokens into text one at a time, in whole characters and at a constant cost per token."""

import codecs
import re
from functools import lru_cache

from tensorlift.decoding.tokenizer import Tokenizer

_REPLACEMENT = "\ufffd"
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# A byte-level vocabulary writes a visible Latin-1 byte as itself, and the others as U+0100 onwards.
_INVISIBLE_BYTES = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_BYTE_LEVEL_TO_LATIN1 = dict(enumerate(_INVISIBLE_BYTES, start=0x100))


class Detokenizer:
    """The text that continues a prompt. Bytes of an unfinished character wait for the token that completes it.

    This works on bytes because decoded text cannot tell an unfinished character from a real U+FFFD.
    """

    def __init__(self, tokenizer: Tokenizer, last_prompt_id: int) -> None:
        self._tokenizer = tokenizer
        # A token is decoded alone once for itself, and once more to lead the next.
        self._text_of = lru_cache(64)(lambda token_id: tokenizer.decode([token_id]))
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._previous_id = last_prompt_id if self._is_whole(last_prompt_id) else None

    def push(self, token_id: int) -> str:
        if not self._is_whole(token_id):
            return self._utf8.decode(_fragment_bytes(self._tokenizer.spelling(token_id)))
        text, self._previous_id = self._text_in_context(token_id), token_id
        return self._utf8.decode(text.encode())

    def bytes_of(self, token_id: int) -> bytes:
        """What the token would add if it came next."""
        if self._is_whole(token_id):
            return self._text_in_context(token_id).encode()
        return _fragment_bytes(self._tokenizer.spelling(token_id))

    def _is_whole(self, token_id: int) -> bool:
        """Whether the token is in the vocabulary and made of complete characters."""
        spelling = self._tokenizer.spelling(token_id)
        return bool(spelling) and (_REPLACEMENT in spelling or _REPLACEMENT not in self._text_of(token_id))

    def _text_in_context(self, token_id: int) -> str:
        """Decoders drop the space before the first word, so decode the token behind another."""
        lead = token_id if self._previous_id is None else self._previous_id
        return self._tokenizer.decode([lead, token_id])[len(self._text_of(lead)) :]


def _fragment_bytes(spelling: str) -> bytes:
    if fallback := _FALLBACK_BYTE.fullmatch(spelling):
        return bytes.fromhex(fallback[1])
    return spelling.translate(_BYTE_LEVEL_TO_LATIN1).encode("latin-1", errors="replace")
