"""From a chat to its prompt's ids, through one of a checkpoint's chat templates."""

import json
import secrets
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import tokenizers
from msgspec import structs

from tensorlift.checkpoint.text import TextSettings
from tensorlift.decoding.lengths import check_text, refuse_early, too_long, within
from tensorlift.decoding.templates.chat_template import plain_messages, render_chat
from tensorlift.decoding.templates.conventions import text_of
from tensorlift.decoding.templates.history import Chat
from tensorlift.decoding.templates.markers import is_sign
from tensorlift.decoding.templates.message_forms import Message, is_text
from tensorlift.decoding.templates.quoting import Quoting
from tensorlift.decoding.templates.template_args import checked_args
from tensorlift.decoding.templates.tools import Tool
from tensorlift.decoding.templates.traits import Traits
from tensorlift.errors import BadOptionError, BadValueError, TensorliftError, reporting

# One for each set of template arguments in use.
_MOST_TRAITS = 16
_ENDING = 256  # characters


class Prompt(NamedTuple):
    ids: list[int]
    traits: Traits
    ending: str  # of its text, which shows where the reply starts
    continued: str | None  # the text of the message that the reply goes on with


class Prompts:
    def __init__(self, backend: tokenizers.Tokenizer, settings: TextSettings) -> None:
        self._backend, self._settings = backend, settings
        added = backend.get_added_tokens_decoder()
        self._signs = [token.content for token in added.values() if is_sign(token.content)]
        self._stops = [added[id_].content for id_ in added.keys() & settings.stop_ids]
        self._quoting = cache(self._new_quoting)
        self._traits = lru_cache(_MOST_TRAITS)(self._new_traits)

    def text(self, messages: object) -> str:
        """What the template itself writes for them."""
        text = render_chat(self._source(has_tools=False), messages, self._settings.special_tokens)
        check_text(text)
        return text

    @reporting("a message is nested too deeply", RecursionError, kind=BadValueError)
    def make(
        self,
        messages: object,
        tools: Sequence[Tool] = (),
        template_args: object = None,
        *,
        allows_generic: bool = False,
        continues: bool = False,  # the last message, rather than asking for a reply to it
        limit: int | None = None,
    ) -> Prompt:
        if limit is not None and isinstance(messages, list | tuple) and len(messages) > limit:
            raise too_long(f"{len(messages)} messages", limit)
        source = self._source(bool(tools))
        arguments = checked_args(template_args, self._settings.special_tokens)
        quoting = self._quoting(source)
        switches = quoting.hide_data(_switches(arguments, source))
        traits = self._traits(source, json.dumps(switches, sort_keys=True), allows_generic)
        chat = traits.chat(plain_messages(messages), list(tools), arguments)

        def write(chat: Chat) -> str:
            return _continued(traits, chat) if continues else traits.render(chat)

        def encode(text: str) -> list[int]:
            return quoting.encode(text).ids

        text = quoted = write(chat)
        check_text(text)
        refuse_early(text, limit, encode, len(text))
        if (hidden := _hidden(chat, quoting)) != chat:
            # A spelling takes several tokens as text, where it was counted as one.
            quoted = write(hidden)
            refuse_early(quoted, limit, encode, len(text))
        continued = text_of(chat.messages[-1]["content"]) if continues else None
        ending = text[-(_ENDING + len(continued or "")) :]
        return Prompt(within(limit, encode(quoted)), traits, ending, continued)

    def _source(self, has_tools: bool) -> str:
        if source := (has_tools and self._settings.tool_template) or self._settings.chat_template:
            return source
        raise TensorliftError("this model has no chat template: give it a string prompt instead of messages")

    def _new_quoting(self, source: str) -> Quoting:
        return Quoting(self._backend, structs.replace(self._settings, chat_template=source))

    def _new_traits(self, source: str, arguments: str, allows_generic: bool) -> Traits:
        settings = structs.replace(self._settings, chat_template=source)
        return Traits(settings, json.loads(arguments), self._signs, self._stops, allows_generic)


def _switches(arguments: dict[str, Any], source: str) -> dict[str, Any]:
    """Those that could change how the template writes a reply."""
    return {name: value for name, value in arguments.items() if name != "documents" and name in source}


def _hidden(chat: Chat, quoting: Quoting) -> Chat:
    def without_marks(message: Message) -> Message:
        data = message.keys() - {"role"} if message["role"] == "tool" else message.keys() & {"tool_calls"}
        return message | {key: quoting.hide_data(message[key]) for key in data}

    messages = quoting.hide(list(map(without_marks, chat.messages)))
    return Chat(messages, quoting.hide_data(chat.tools), quoting.hide_data(chat.arguments))


def _continued(traits: Traits, chat: Chat) -> str:
    """The text up to the end of the last message's words. A tag after them shows where that is."""
    *earlier, last = chat.messages
    content, tag = last.get("content"), f"{secrets.randbits(96):030}"
    if isinstance(content, str) and "tool_calls" not in last:
        content = f"{content}{tag} "
    elif content and is_text(content[-1]) and "tool_calls" not in last:
        content = [*content[:-1], content[-1] | {"text": f"{content[-1]['text']}{tag} "}]
    else:
        raise BadOptionError(
            "continue_final_message", "needs a last message that ends with text, and has no tool calls"
        )
    tagged = chat._replace(messages=[*earlier, last | {"content": content}])
    text, found, rest = traits.render(tagged, asks=False).rpartition(tag)
    if not found:
        raise BadOptionError("continue_final_message", "cannot be used: the chat template leaves out the last message")
    # A template that trims the space after the tag would have trimmed the message's own.
    return text if rest.startswith(" ") else text.rstrip()
