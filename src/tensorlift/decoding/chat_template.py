"""Render a checkpoint's chat template. It is untrusted, so it runs in jinja2's sandbox and sees only plain data."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
import msgspec
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tensorlift.errors import TensorliftError


def render_chat(
    source: str,
    messages: Sequence[Mapping[str, Any]],
    special_tokens: Mapping[str, Any],
    asks: bool = True,
    tools: Any = None,
) -> str:
    """If it `asks`, the text ends with the start of the assistant's next reply."""
    plain = plain_messages(messages)
    try:
        return _compile(source).render(
            special_tokens, messages=plain, tools=tools, documents=None, add_generation_prompt=asks
        )
    except jinja2.TemplateSyntaxError as error:
        raise TensorliftError(f"the chat template is truncated or invalid at line {error.lineno}: {error}") from error
    except Exception as error:  # a template's expressions can raise anything
        raise TensorliftError(f"the chat template rejected the messages: {error}") from error


def plain_messages(messages: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    if not isinstance(messages, list | tuple) or not messages:
        raise TensorliftError('messages must be a non-empty list, such as [{"role": "user", "content": "Hello"}]')
    return [_plain_message(message, f"messages[{index}]") for index, message in enumerate(messages)]


def _plain_message(message: Mapping[str, Any], name: str) -> dict[str, Any]:
    if not isinstance(message, Mapping):
        raise TensorliftError(f'{name} must be a dict with "role" and "content", not {type(message).__name__}')
    # Templates test for absent keys, and would print a None.
    fields = {key: value for key, value in message.items() if value is not None}
    if not isinstance(fields.get("role"), str):
        raise TensorliftError(f'{name} needs a "role" that is a string')
    if not isinstance(fields.get("content", fields.get("tool_calls")), str | list | tuple):
        raise TensorliftError(f'{name} needs a "content" that is a string or a list of parts')
    # Clients and templates disagree on what a model's reasoning is called.
    if reasonings := [fields[key] for key in ("reasoning_content", "thinking", "reasoning") if key in fields]:
        fields["reasoning_content"] = reasonings[0]
        fields.setdefault("thinking", reasonings[0])
    try:
        return msgspec.to_builtins(fields)
    except TypeError as error:
        raise TensorliftError(f"{name} must hold only JSON data: {error}") from error


class _GenerationTag(Extension):
    """{% generation %} marks the assistant's text for training. In a prompt it is only its body."""

    tags = {"generation"}  # noqa: RUF012 (jinja2 declares it an instance attribute)

    def parse(self, parser: Parser) -> nodes.Node:
        parser.stream.skip()
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **layout: Any) -> str:
    """jinja2's own filter sorts keys and escapes for HTML, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **layout)


@lru_cache(maxsize=8)
def _compile(source: str) -> jinja2.Template:
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    sandbox.filters["tojson"] = _to_json
    helpers = {"raise_exception": _raise_exception, "strftime_now": lambda format: datetime.now().strftime(format)}
    return sandbox.from_string(source, globals=helpers)
