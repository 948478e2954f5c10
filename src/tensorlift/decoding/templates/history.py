"""The tool calls and results of a chat's earlier turns."""

import hashlib
import re
import secrets
from collections.abc import Callable
from typing import Any, NamedTuple

from tensorlift.decoding.templates.message_forms import Message
from tensorlift.errors import BadValueError

_SHORT_ID = re.compile("[A-Za-z0-9]{9}")


class Chat(NamedTuple):
    """All that a template gets from a caller, as plain data."""

    messages: list[Message]
    tools: list[Message] | None
    arguments: dict[str, Any]


class Dropped(NamedTuple):
    kind: str  # "tool call", "tool result" or "document"
    place: str


def uses_tools(messages: list[Message]) -> bool:
    return any(x["role"] == "tool" or x.get("tool_calls") for x in messages)


def function_of(call: Message) -> Message:
    """A call has its name and arguments under "function", or beside its id."""
    return call.get("function", call)


def linked(messages: list[Message], needs_short_ids: bool) -> list[Message]:
    """Gives each result the name of its call: the one with its id, or else the next that has no result.

    If the template `needs_short_ids`, any id but nine letters and digits is replaced, the same way in each turn.
    """
    done = []
    unanswered: dict[object, Message] = {}  # by the id that was given, or by place
    for index, message in enumerate(messages):
        if calls := message.get("tool_calls"):
            calls = [_whole_call(call, f"messages[{index}]") for call in calls]
            keys = [str(call.get("id") or (index, number)) for number, call in enumerate(calls)]
            if needs_short_ids:
                calls = [call | {"id": _short(key)} for call, key in zip(calls, keys, strict=True)]
            unanswered = dict(zip(keys, calls, strict=True))
            message = message | {"tool_calls": calls}
        elif message["role"] == "tool":
            key = str(message.get("tool_call_id") or next(iter(unanswered), ""))
            if call := unanswered.pop(key, None):
                message = message | {"name": message.get("name") or function_of(call)["name"]}
            if needs_short_ids:
                message = message | {"tool_call_id": _short(key)}
        done.append(message)
    return done


def first_dropped(chat: Chat, render: Callable[[Chat], str]) -> Dropped | None:
    """Renders the chat with a number in place of each call's arguments, result and document, and looks for them."""
    prefix, items = f"{secrets.randbits(64):020}", list[Dropped]()

    def number(kind: str, place: str) -> str:
        items.append(Dropped(kind, place))
        return f"{prefix}{len(items) - 1:09}"

    def numbered(message: Message, place: str) -> Message:
        if message["role"] == "tool":
            return message | {"content": number("tool result", place)}
        calls = [_with_function(x, arguments={"n": number("tool call", place)}) for x in message.get("tool_calls", ())]
        return message | {"tool_calls": calls} if calls else message

    def numbered_document(document: Message, place: str) -> Message:
        """Its longest string is taken to be its text."""
        texts = [key for key, value in document.items() if isinstance(value, str)]
        return document | {max(texts, key=lambda key: len(document[key]), default="text"): number("document", place)}

    messages = [numbered(x, f"messages[{index}]") for index, x in enumerate(chat.messages)]
    arguments = dict(chat.arguments)
    if documents := arguments.get("documents"):
        arguments["documents"] = [numbered_document(x, f"documents[{index}]") for index, x in enumerate(documents)]
    if not items:
        return None
    written = set(map(int, re.findall(rf"{prefix}(\d{{9}})", render(Chat(messages, chat.tools, arguments)))))
    return next((item for index, item in enumerate(items) if index not in written), None)


def _whole_call(call: Message, name: str) -> Message:
    function = function_of(call)
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadValueError(f'{name} has a tool call with no "name": {call!r:.80}')
    return _with_function(call, arguments={}) if function.get("arguments") is None else call


def _with_function(call: Message, **fields: object) -> Message:
    return call | ({"function": call["function"] | fields} if "function" in call else fields)


def _short(call_id: str) -> str:
    digest = hashlib.blake2b(call_id.encode(errors="replace")).hexdigest()
    return call_id if _SHORT_ID.fullmatch(call_id) else digest[:9]
