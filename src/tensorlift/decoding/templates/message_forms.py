"""Gives a chat template its messages in the form that it reads.

Content is a string or a list of parts, and a call's arguments are an object or JSON text. A template that is given
the other form may print nothing, or Python's spelling of it, and raise no error. So each form is tried once, in a
small conversation, to see whether its words come out.
"""

import json
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from tensorlift.decoding.templates.metering import TemplateLimitError
from tensorlift.errors import TensorliftError

Message = dict[str, Any]

_FIRST, _SECOND = "70913", "82467"  # digits survive every filter
_ARGUMENTS = {"city": _FIRST}
_CALL_ID = "call00001"  # some templates insist on nine characters
_SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}, "required": ["city"]}
_TOOLS = [{"type": "function", "function": {"name": "look", "description": "Looks", "parameters": _SCHEMA}}]
USER = {"role": "user", "content": "Hello"}
# How a message that only calls tools may say that it has no content.
_BLANKS = ("absent", "empty", "none")


def is_text(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)


def with_arguments(call: object, convert: Callable[[object], object]) -> object:
    """A copy of a tool call whose arguments are converted, whether or not they lie under "function"."""
    if isinstance(call, dict) and "function" in call:
        return call | {"function": with_arguments(call["function"], convert)}
    if isinstance(call, dict) and "arguments" in call:
        return call | {"arguments": convert(call["arguments"])}
    return call


class MessageForms:
    def __init__(self, render: Callable[[list[Message], object], str]) -> None:
        """`render` takes messages and tools."""
        self._render = render
        self._reads = cache(self._probe_content)
        self._writes_call = cache(self._probe_call)
        self._fails_on = cache(self._probe_blank)

    def fit(self, message: Message, name: str = "a message") -> Message:
        """A plain message as the template reads it. It stays as it is where the template reads no form."""
        if "content" in message:
            message = message | {"content": self._fit_content(message["content"], message["role"], name)}
        if message.get("tool_calls"):
            message = self._fit_calls(message, name)
        return message

    def _fit_content(self, content: str | list[Message], role: str, name: str) -> str | list[Message]:
        # Any other role is read as a user's is, which also bounds the number of probes.
        role = role if role in ("system", "assistant", "tool") else "user"
        if not isinstance(content, str):
            if others := [part for part in content if not is_text(part)]:
                self._check_parts(others, role, name)
                if role != "tool" or self._reads(role, "data"):
                    return content
                return self._fit_content(json.dumps(content, ensure_ascii=False), role, name)
            if content and (self._reads(role, "parts") or not self._reads_text(role)):
                return content
            content = "\n".join(part["text"] for part in content)
        return [_part(content)] if not self._reads(role, "string") and self._reads(role, "part") else content

    def _check_parts(self, parts: Sequence[object], role: str, name: str) -> None:
        """A tool's result may be any list, and a template that reads no text has a format of its own."""
        if role == "tool" or not self._reads_text(role):
            return
        for part in parts:
            kind = part.get("type") if isinstance(part, dict) else None
            if kind != "thinking" or not self._reads(role, "thinking"):
                what = f"of type {kind!r:.40}" if kind not in (None, "text") else f"with no text, {part!r:.60}"
                raise TensorliftError(f"{name} has a part {what}, and only text parts are supported")

    def _reads_text(self, role: str) -> bool:
        return self._reads(role, "string") or self._reads(role, "part")

    def _fit_calls(self, message: Message, name: str) -> Message:
        given = "empty" if "content" in message else "absent"
        is_blank = message.get("content", "") in ("", [_part("")])
        blanks = sorted((given, *_BLANKS), key=self._fails_on)
        forms = [(blank, as_text) for blank in blanks for as_text in (False, True)]
        blank, as_text = next((form for form in forms if self._writes_call(*form)), forms[0])

        def convert(arguments: object) -> object:
            if not isinstance(arguments, str):
                return json.dumps(arguments, ensure_ascii=False) if as_text else arguments
            if self._writes_call(blank, False) and not self._writes_call(blank, True):
                raise TensorliftError(
                    f"{name} has a tool call whose arguments are not a JSON object: {arguments!r:.60}"
                )
            return arguments

        if is_blank and blank != given:
            message = {key: value for key, value in message.items() if key != "content"} | self._blank(blank)
        return message | {"tool_calls": [with_arguments(call, convert) for call in message["tool_calls"]]}

    def _blank(self, blank: str) -> Message:
        if blank == "empty":
            return {"content": self._fit_content("", "assistant", "a message")}
        return {"content": None} if blank == "none" else {}

    def _probe_blank(self, blank: str) -> bool:
        user = self.fit(USER)
        return not any(self._written([user, calling(x) | self._blank(blank), user]) for x in (_ARGUMENTS, "{}"))

    def _probe_content(self, role: str, form: str) -> bool:
        contents = {
            "string": f"{_FIRST} {_SECOND}",
            "part": [_part(f"{_FIRST} {_SECOND}")],
            "parts": [_part(_FIRST), _part(_SECOND)],
            "data": [{"first": _FIRST}, {"second": _SECOND}],
            "thinking": [{"type": "thinking", "thinking": _FIRST}, _part(_SECOND)],
        }
        message = {"role": role, "content": contents[form]}
        if role == "user":
            chat = [message]
        elif role == "system":
            chat = [message, self.fit(USER)]
        elif role == "assistant":
            chat = [self.fit(USER), message]
        else:
            chat = [self.fit(USER), self.fit(calling({})), result(contents[form])]
        text = self._written(chat)
        # A template that prints the list itself also prints each part's keys.
        is_dumped = form != "string" and any(f"{quote}text{quote}:" in text for quote in "'\"")
        return _FIRST in text and _SECOND in text and not is_dumped

    def _probe_call(self, blank: str, as_text: bool) -> bool:
        arguments = json.dumps(_ARGUMENTS) if as_text else _ARGUMENTS
        text = self._written([self.fit(USER), calling(arguments) | self._blank(blank)])
        return json.dumps(_ARGUMENTS) in text if as_text else _FIRST in text and str(_ARGUMENTS) not in text

    def _written(self, chat: list[Message]) -> str:
        for tools in None, _TOOLS:
            try:
                return self._render(chat, tools)
            except TemplateLimitError:
                raise  # or each probe would take as long again
            except TensorliftError:
                continue
        return ""


def _part(text: str) -> Message:
    return {"type": "text", "text": text}


def result(content: object) -> Message:
    """The answer to the call that `calling` makes."""
    return {"role": "tool", "content": content, "tool_call_id": _CALL_ID, "name": "look"}


def calling(arguments: object) -> Message:
    call = {"id": _CALL_ID, "type": "function", "function": {"name": "look", "arguments": arguments}}
    return {"role": "assistant", "tool_calls": [call]}
