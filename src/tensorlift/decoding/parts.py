"""A reply's text, told apart into reasoning, content and tool calls."""

import hashlib
import json
import string
from array import array
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any, Literal, NamedTuple

import msgspec

# Some templates insist on an id of nine letters and digits.
_ID_LENGTH, _ID_LETTERS = 9, string.ascii_letters + string.digits


class Part(NamedTuple):
    """More of a reply. A call begins with its tool's whole name, and its arguments follow as pieces of JSON text."""

    kind: Literal["reasoning", "content", "call", "arguments"]
    text: str
    call_id: str = ""  # of a "call"


class Parser:
    """Takes one reply's text as it comes. This one is for a reply with no format, which is all content."""

    def push(self, text: str) -> list[Part]:
        """The parts that are now certain."""
        return [Part("content", text)] if text else []

    def finish(self, is_cut: bool) -> list[Part]:
        """What was held back. A reply `is_cut` by its length or a stop string, unless a stop token ended it."""
        return []


class ToolCall(msgspec.Struct, frozen=True):
    id: str
    name: str
    arguments: dict[str, Any]


class Parsed(NamedTuple):
    content: str
    reasoning: str | None
    calls: list[tuple[Part, str]]  # each with the text of its arguments, which a cut reply may leave unfinished

    @classmethod
    def of(cls, parts: Iterable[Part]) -> "Parsed":
        texts = {"content": "", "reasoning": ""}
        calls: list[tuple[Part, str]] = []
        for kind, run in groupby(parts, key=lambda part: part.kind):
            if kind == "call":
                calls += [(part, "") for part in run]
            elif kind == "arguments":
                calls[-1] = calls[-1][0], calls[-1][1] + "".join(part.text for part in run)
            else:
                texts[kind] += "".join(part.text for part in run)
        return cls(texts["content"], texts["reasoning"] or None, calls)

    def whole_calls(self) -> list[ToolCall]:
        found = []
        for call, arguments in self.calls:
            try:
                found.append(ToolCall(call.call_id, call.text, json.loads(arguments)))
            except (ValueError, RecursionError):
                break
        return found


def call_id(prompt: Sequence[int], reply: Sequence[int], number: int) -> str:
    """It differs from the earlier ones of a chat, and is the same for the same reply, as the rest of it is."""
    digest = hashlib.blake2b(array("q", [*prompt, *reply, number]), digest_size=_ID_LENGTH).digest()
    return "".join(_ID_LETTERS[byte % len(_ID_LETTERS)] for byte in digest)
