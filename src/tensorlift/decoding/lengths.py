"""Refuses a prompt that is too long, in time and memory that follow the limit and not the text."""

from collections.abc import Callable

from tensorlift.errors import PromptTooLongError, TensorliftError

# Tokenising takes over 100 bytes a character, so a long text is first counted in pieces of this many characters.
_PIECE = 1 << 16
# A cut between two pieces splits a word or a special token, which adds fewer tokens than this.
_TOKENS_PER_CUT = 64


def refuse_early(text: str, limit: int | None, encode: Callable[[str], list[int]], characters: int) -> None:
    """`characters` is the prompt's size as its user knows it."""
    if limit is None or len(text) <= _PIECE:
        return
    least = 0
    for start in range(0, len(text), _PIECE):
        least += len(encode(text[start : start + _PIECE])) - _TOKENS_PER_CUT
        if least > limit:
            raise too_long(f"{characters} characters, which make at least {least} tokens", limit)


def within(limit: int | None, ids: list[int]) -> list[int]:
    if limit is not None and len(ids) > limit:
        raise too_long(f"{len(ids)} tokens", limit)
    return ids


def too_long(size: str, limit: int) -> PromptTooLongError:
    return PromptTooLongError(f"the prompt has {size}, but the context is {limit} tokens")


def check_text(text: str, name: str = "the prompt") -> None:
    if not isinstance(text, str):
        raise TensorliftError(f"{name} must be a string, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise TensorliftError(
            f"{name} has a lone surrogate (U+{ord(text[error.start]):04X}) at character {error.start}; "
            "it was probably read from bytes that are not UTF-8"
        ) from error
