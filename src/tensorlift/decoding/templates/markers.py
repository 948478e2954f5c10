"""Finds the tokens from which a chat template makes turns, by what it writes for a few small conversations."""

import re
from collections.abc import Collection
from contextlib import suppress

from tensorlift.checkpoint.text import TextSettings
from tensorlift.decoding.templates.chat_template import render_chat
from tensorlift.decoding.templates.message_forms import USER, Message, calling, result
from tensorlift.errors import TensorliftError

_WORDS = USER["content"]
_SYSTEM = {"role": "system", "content": "Answer"}
_REPLY = {"role": "assistant", "content": "Hi"}
_CALLING = calling({}) | {"content": ""}
_RESULT = result("Found")

# Some templates open every reply with empty reasoning, but the marks around reasoning are the model's to write.
_REASONING = re.compile("think|thought|reason", re.IGNORECASE)
_CALLS = re.compile("tool|call|function", re.IGNORECASE)
# Vocabularies also add words, runs of spaces and single signs, which any text may hold.
_ORDINARY = re.compile(r"[\w\s▁]*|.")


def turn_markers(settings: TextSettings, spellings: Collection[str]) -> set[str]:
    """Those of `spellings` that open or close a turn of any role. The marks of a tool call are part of its reply."""

    def found(text: str) -> set[str]:
        return {x for x in spellings if x in text}

    chat = [_SYSTEM, USER, _REPLY, USER]
    # A template may have no place for some role.
    text = _written(settings, chat) or _written(settings, chat[1:]) or _written(settings, [USER])
    preamble, _, turns = text.partition(_WORDS)
    in_call = found(_written(settings, [USER, _CALLING]).partition(_WORDS)[2])
    in_result = found(_written(settings, [USER, _CALLING, _RESULT]).partition(_WORDS)[2])
    markers = found(turns) | ((found(preamble) | in_result) - in_call)
    return {x for x in markers if not _REASONING.search(x) and is_sign(x)}


def reply_marks(template: str, spellings: Collection[str]) -> set[str]:
    """Those of `spellings` that may set off reasoning or a tool call. Some templates put them together from pieces."""
    return {x for x in spellings if is_sign(x) and (x in template or _REASONING.search(x) or _CALLS.search(x))}


def is_sign(spelling: str) -> bool:
    """Whether an added token looks like markup, and not like ordinary text."""
    return not _ORDINARY.fullmatch(spelling)


def _written(settings: TextSettings, messages: list[Message]) -> str:
    for tools in None, list[Message]():
        with suppress(TensorliftError):
            return render_chat(settings.chat_template or "", messages, settings.special_tokens, False, tools)
    return ""
