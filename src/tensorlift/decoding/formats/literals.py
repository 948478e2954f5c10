"""Reads one value and emits it as JSON text."""

import json
import re
from collections.abc import Callable
from contextlib import suppress

from tensorlift.decoding.formats.scanner import Reader, Scanner, pattern

Emit = Callable[[str], object]

SPACE = re.compile(r"\s+")
_BETWEEN_STRINGS = re.compile(r'[^"{}]+')
_UNESCAPED = {quote: re.compile(rf"[^{quote}\\]+") for quote in "'\""}
_BARE = re.compile(r"""[^\s<"',:(){}\[\]]+""")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_CONSTANTS = {"True": "true", "False": "false", "None": "null", "true": "true", "false": "false", "null": "null"}
# Python's escapes that JSON lacks, and the characters that it may leave bare.
_NOT_JSON = re.compile(r'\\x([0-9a-fA-F]{2})|\\U(000[0-9a-fA-F]{5}|0010[0-9a-fA-F]{4})|\\(.)|["\x00-\x1f]', re.DOTALL)


def escaped(text: str) -> str:
    """As it stands inside a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def json_object(scanner: Scanner, emit: Emit) -> Reader[bool]:
    """Passes it on unchanged. False if the text ends first."""
    depth = 0
    while character := (yield from scanner.take()):
        emit(character)
        if character == '"' and (yield from _string_body(scanner, '"', emit)):
            emit('"')
        if not (depth := depth + (character == "{") - (character == "}")):
            return True
        yield from scanner.run(_BETWEEN_STRINGS, emit)
    return False


def literal(scanner: Scanner, emit: Emit, quote: str = "", is_strict: bool = False) -> Reader[bool]:
    """A value in JSON's or Python's notation, or with bare keys and a `quote` of its own. False if it breaks off.

    A bare word is taken for a string, unless it `is_strict`.
    """
    brackets: list[str] = []
    is_key = False
    while True:
        yield from scanner.run(SPACE, lambda space: None)
        character = yield from scanner.peek()
        pieces: list[str] = []
        if quote and character == quote[0] and (yield from scanner.match([pattern(quote)])):
            emit('"')
            if not (yield from scanner.until([pattern(quote, ends_text=True)], lambda text: emit(escaped(text)))):
                return False
            emit('"')
        elif character in _UNESCAPED:
            yield from scanner.take()
            is_closed = yield from _string_body(scanner, character, pieces.append)
            emit('"' + _NOT_JSON.sub(_json_escape, "".join(pieces)) + '"' * is_closed)
            if not is_closed:
                return False
        elif character in ("[", "{"):
            brackets.append(character)
            emit((yield from scanner.take()))
        elif brackets and character in ("]", "}"):
            brackets.pop()
            emit((yield from scanner.take()))
        elif brackets and character in (",", ":"):
            emit((yield from scanner.take()) + " ")
        else:
            yield from scanner.run(_BARE, pieces.append)
            word = "".join(pieces)
            is_text = is_key or not (word in _CONSTANTS or _NUMBER.fullmatch(word))
            if not word or (is_text and is_strict):
                return False
            emit(f'"{escaped(word)}"' if is_text else _CONSTANTS.get(word, word))
        if not brackets:
            return True
        is_key = character in "{," and brackets[-1] == "{"


def whole_literal(text: str) -> str | None:
    """The JSON for a text that is one value in JSON's or Python's notation, and not a string."""
    pieces: list[str] = []
    scanner = Scanner(text, has_ended=True)

    def read() -> Reader[None]:
        if not (yield from literal(scanner, pieces.append, is_strict=True)) or (yield from scanner.peek()):
            pieces.clear()

    next(read(), None)
    with suppress(ValueError, RecursionError):
        if not isinstance(json.loads(converted := "".join(pieces)), str):
            return converted
    return None


def _string_body(scanner: Scanner, quote: str, emit: Emit) -> Reader[bool]:
    """Emits it with its escapes, and reads the closing quote."""
    while True:
        yield from scanner.run(_UNESCAPED[quote], emit)
        if (character := (yield from scanner.take())) != "\\":
            return character == quote
        emit(character + (yield from scanner.take()))


def _json_escape(match: re.Match[str]) -> str:
    if code := match[1] or match[2]:
        return escaped(chr(int(code, 16)))
    if match[3] and match[3] in '"\\/bfnrtu':
        return match[0]
    return "'" if match[3] == "'" else escaped(match[0])
