"""Render a checkpoint's chat template. It is untrusted, so it runs in a sandbox and sees only plain data."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

import jinja2
import msgspec

from tensorlift.decoding.templates import sandbox
from tensorlift.decoding.templates.message_forms import Message, MessageForms, with_arguments
from tensorlift.decoding.templates.metering import TemplateLimitError
from tensorlift.errors import TensorliftError, reporting

_MEDIA = re.compile(r"(input_)?(image|audio|video|file)(_url)?")


def render_chat(
    source: str,
    messages: object,
    variables: Mapping[str, object],
    asks: bool = True,
    tools: object = None,
    arguments: Mapping[str, object] | None = None,
) -> str:
    """If it `asks`, the text ends with the start of the assistant's next reply.

    `variables` are the checkpoint's, and `arguments` are one caller's.
    """
    plain = plain_messages(messages)
    forms = _forms(source, tuple((name, x) for name, x in variables.items() if isinstance(x, str)))
    fitted = [forms.fit(message, f"messages[{index}]") for index, message in enumerate(plain)]
    return _render(source, fitted, {**(arguments or {}), **variables}, asks, _plain(tools, "tools"))


@lru_cache(maxsize=8)
def _forms(source: str, special_tokens: tuple[tuple[str, str], ...]) -> MessageForms:
    return MessageForms(lambda messages, tools: _render(source, messages, dict(special_tokens), False, tools))


def _render(source: str, messages: list[Message], variables: Mapping[str, object], asks: bool, tools: object) -> str:
    given = {"messages": messages, "tools": tools, "add_generation_prompt": asks}
    try:
        return sandbox.render(source, {"documents": None, **variables, **given})
    except TemplateLimitError:
        raise
    except jinja2.TemplateSyntaxError as error:
        raise TensorliftError(f"the chat template is truncated or invalid at line {error.lineno}: {error}") from error
    except Exception as error:  # a template's expressions can raise anything
        raise TensorliftError(f"the chat template rejected the messages: {error}") from error


def plain_messages(messages: object) -> list[Message]:
    if not isinstance(messages, list | tuple) or not messages:
        raise TensorliftError('messages must be a non-empty list, such as [{"role": "user", "content": "Hello"}]')
    return [_plain_message(message, f"messages[{index}]") for index, message in enumerate(messages)]


def _plain_message(message: object, name: str) -> Message:
    if not isinstance(message, Mapping):
        raise TensorliftError(f'{name} must be a dict with "role" and "content", not {type(message).__name__}')
    # Templates test for absent keys, and would print a None.
    fields = {key: value for key, value in message.items() if value is not None}
    if not isinstance(fields.get("role"), str):
        raise TensorliftError(f'{name} needs a "role" that is a string')
    if not isinstance(fields.get("content", fields.get("tool_calls")), str | list | tuple):
        raise TensorliftError(f'{name} needs a "content" that is a string or a list of parts')
    _refuse_media(fields.get("content"), name)
    # Clients and templates disagree on what a model's reasoning is called.
    if reasonings := [fields[key] for key in ("reasoning_content", "thinking", "reasoning") if key in fields]:
        fields["reasoning_content"] = reasonings[0]
        fields.setdefault("thinking", reasonings[0])
    plain = _plain(fields, name)
    if "tool_calls" in plain:
        calls = plain["tool_calls"] or []
        if not isinstance(calls, list | tuple) or not all(isinstance(call, dict) for call in calls):
            raise TensorliftError(f'{name} needs "tool_calls" that is a list of objects, and has {calls!r:.60}')
        plain["tool_calls"] = [with_arguments(call, _decoded) for call in calls]
    if not isinstance(plain.get("content", ""), str) and plain["role"] != "tool":
        plain["content"] = [_plain_part(part) for part in plain["content"]]
    return plain


def _plain(value: object, name: str) -> Any:
    with reporting(f"{name} must hold only JSON data", TypeError, RecursionError):
        return msgspec.to_builtins(value)


def _plain_part(part: object) -> object:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if not isinstance(part, dict):
        return part
    # A table of rows gives every part the keys of all the others, as nulls.
    part = {key: value for key, value in part.items() if value is not None}
    is_text = "text" in part and part.get("type") in (None, "input_text", "output_text")
    return part | {"type": "text"} if is_text else part


def _refuse_media(content: object, name: str) -> None:
    """A template would write a placeholder, which the model reads as if the picture or the sound were there."""
    for part in content if isinstance(content, list | tuple) else ():
        if isinstance(part, Mapping) and _MEDIA.fullmatch(kind := str(part.get("type"))):
            raise TensorliftError(f"{name} has a part of type {kind!r}, and only text parts are supported")


def _decoded(arguments: object) -> object:
    """OpenAI's form has a call's arguments as JSON text. Text that holds no object stays as it is."""
    value = arguments
    with suppress(ValueError, RecursionError):
        while isinstance(value, str):
            value = json.loads(value) if value.strip() else {}
    return value if isinstance(value, dict) else arguments
