"""Finds the assistant's replies in what a chat template writes.

A reply is what the template writes after the prompt that asks for it. Many templates rewrite that prompt once the
reply follows, so the conversation is also rendered with a mark after each earlier message's words. The reply lies
after the last mark, and a mark that is missing shows a message that the template leaves out.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from os.path import commonprefix
from typing import NamedTuple

from tensorlift.decoding.templates.message_forms import Message, is_text, with_arguments
from tensorlift.decoding.templates.quoting import ROLES
from tensorlift.errors import BadValueError, TensorliftError

# Each reply renders the conversation up to it.
MOST_MESSAGES = 1000
_MARK = "730491865027"  # digits survive every filter of a template
_MARKS = re.compile(rf"{_MARK}(\d+)\.")

# Takes messages, and whether to open a reply after them.
Render = Callable[[list[Message], bool], str]


class Text(NamedTuple):
    text: str
    replies: list[tuple[int, int]]  # spans of characters
    is_chat: bool = False


def checked_messages(name: str, value: object) -> list[Message]:
    if not isinstance(value, list) or not 1 <= len(value) <= MOST_MESSAGES:
        raise BadValueError(f"{name} must be a list of 1 to {MOST_MESSAGES} messages")
    for place, message in enumerate(value):
        if (role := message.get("role") if isinstance(message, dict) else None) not in ROLES:
            raise BadValueError(f'{name}[{place}] needs a "role" among {", ".join(ROLES)}, and has {role!r:.40}')
        if role == "assistant" and not (message.get("content") or message.get("tool_calls")):
            raise BadValueError(f'{name}[{place}] is a reply with no "content"')
    return value


@dataclass
class Replies:
    render: Render
    stops: re.Pattern[str]  # the spellings of stop tokens
    note: Callable[[str], None]  # takes what is true of this conversation

    def texts(self, messages: list[Message], first: int) -> Iterator[Text]:
        """A reply stands alone if the template rewrites it or its prompt once more follows."""
        replies = [
            n for n, x in enumerate(messages) if n >= first and x["role"] == "assistant" and x.get("weight") != 0
        ]
        if not any(replies):
            raise BadValueError("a conversation needs a reply from the assistant, after some other message")
        if replies[0] == 0:
            self.note("the first message is the assistant's, and is not learnt")
        *earlier, last = filter(None, replies)
        whole, last_start, last_end = self._located(messages[:last], messages[last])
        spans = []
        for reply in earlier:
            text, start, end = self._located(messages[:reply], messages[reply])
            if whole.startswith(text[:end]):
                spans.append((start, self._through_stop(whole, start, end)))
            else:
                yield Text(text, [(start, end)], True)
        yield Text(whole, [*spans, (last_start, last_end)], True)

    def _located(self, before: list[Message], reply: Message) -> tuple[str, int, int]:
        """A text that ends with the reply, and the reply's start and end."""
        prompt, text = self.render(before, True), self.render([*before, reply], False)
        blank = self._attempt([*before, {"role": "assistant", "content": ""}])
        if blank == text:
            raise BadValueError(f"the model's chat template writes nothing of the reply in message {len(before)}")
        if not self._is_written_whole(before, reply, text, len(_shared(prompt, text))):
            self.note("the chat template leaves out a part of a reply")
        # Templates write more after a conversation's last message, such as a second end token or a new turn.
        closing = len(_shared(text[::-1], blank[::-1]))
        parting = len(_shared(blank, text))
        trailer = next((blank[x.end() :] for x in self.stops.finditer(blank) if x.end() > parting), "")
        text, start = self._after_prompt(before, reply, prompt, text)
        self._check_after_calls(before, reply, len(text) - start)
        last = len(text.removesuffix(trailer))
        for stop in self.stops.finditer(text, start, last):
            if blank and stop.end() >= len(text) - closing:
                return text, start, stop.end()
        text = text[:last] if trailer.strip() else text
        return text, start, len(text.rstrip("\n"))

    def _through_stop(self, whole: str, start: int, end: int) -> int:
        """Some templates close a reply only once another turn follows."""
        stop = self.stops.search(whole, start)
        return stop.end() if stop and stop.start() >= end and not whole[end : stop.start()].strip() else end

    def _after_prompt(self, before: list[Message], reply: Message, prompt: str, text: str) -> tuple[str, int]:
        """The prompt as the model will be given it, as far as the template's reply allows, and then the reply."""
        marked = [_marked(message, f"{_MARK}{place}.") for place, message in enumerate(before)]
        marked_text = self.render([*marked, reply], False)
        written = _after_marks(marked_text)
        if text.startswith(prompt) and len(text) - len(prompt) <= len(written):
            self._note_missing(before, marked, marked_text)
            return text, len(prompt)

        marked_prompt = self.render(marked, True)
        asked = _after_marks(marked_prompt)
        if text.startswith(prompt) or not (text.endswith(written) and prompt.endswith(asked)):
            raise _mixed(len(before))
        self._note_missing(before, marked, marked_prompt)
        if written.startswith(asked):
            return prompt + written[len(asked) :], len(prompt)
        other = _after_marks(self.render([*marked, {"role": "assistant", "content": _MARK}], False))
        header = _shared(written, other)
        if _MARK not in other:
            raise _mixed(len(before))
        opening = prompt[len(_shared(prompt, self._attempt(before))) :]
        if opening.strip() and opening in header:
            return prompt + written.partition(opening)[2], len(prompt)
        # The prompt opens the reply in another way, as with reasoning that this reply lacks.
        context, shared = prompt.removesuffix(asked), _shared(asked, written)
        is_in_opening = len(asked) - len(shared) <= len(opening)
        return context + written, len(context) + len(shared if is_in_opening else header)

    def _check_after_calls(self, before: list[Message], reply: Message, length: int) -> None:
        """A message's calls follow its words, and so its mark."""
        if any(message.get("tool_calls") for message in before):
            text = self._attempt([*map(_with_marked_calls, before), reply])
            if text and length > len(_after_marks(text)):
                raise _mixed(len(before))

    def _note_missing(self, before: list[Message], marked: list[Message], text: str) -> None:
        shown = set(map(int, _MARKS.findall(text)))
        for place, message in enumerate(before):
            if place not in shown and marked[place] != message and message["content"]:
                self.note(f"the chat template leaves out a message with the role {message['role']}")

    def _is_written_whole(self, before: list[Message], reply: Message, text: str, start: int) -> bool:
        """The template leaves a part out if changing that part changes nothing."""
        others = [reply | {"tool_calls": None}] if reply.get("tool_calls") else []
        for field in ("content", "reasoning_content", "thinking"):
            value = reply.get(field)
            part = "".join(x["text"] for x in value if is_text(x)) if isinstance(value, list | tuple) else value
            if isinstance(part, str) and part.strip() not in text[start:]:
                others.append(reply | {field: _with_other_start(reply[field])})
        return all(self._attempt([*before, other]) != text for other in others)

    def _attempt(self, messages: list[Message]) -> str:
        with suppress(TensorliftError):
            return self.render(messages, False)
        return ""


def _marked(message: Message, mark: str) -> Message:
    """The message with the mark after its words. A reply with none stays so, or its calls might not be written."""
    content = message.get("content", "")
    if isinstance(content, str):
        is_kept = message["role"] == "assistant" and not content.strip()
        return message if is_kept else message | {"content": _after_words(content, mark)}
    parts = [x | {"text": _after_words(x["text"], mark)} if is_text(x) else x for x in content]
    if message["role"] == "tool" and not (parts and all(map(is_text, parts))):
        parts = [_marked_data(x, mark) for x in content]
        parts += [] if mark in str(parts) else [mark]
    return message | {"content": parts}


def _marked_data(value: object, mark: str) -> object:
    if isinstance(value, dict):
        return {key: x if key == "type" else _marked_data(x, mark) for key, x in value.items()}
    if isinstance(value, list | tuple):
        return [_marked_data(x, mark) for x in value]
    return _after_words(value, mark) if isinstance(value, str) else value


def _after_words(text: str, mark: str) -> str:
    words = text.rstrip()
    return words + mark + text[len(words) :]


def _with_marked_calls(message: Message) -> Message:
    def mark(arguments: object) -> object:
        return arguments | {"zz": f"{_MARK}0."} if isinstance(arguments, dict) else arguments

    calls = message.get("tool_calls")
    return message | {"tool_calls": [with_arguments(call, mark) for call in calls]} if calls else message


def _with_other_start(content: str | Sequence[Message]) -> str | list[Message]:
    if not isinstance(content, str):
        return [x | {"text": _with_other_start(x["text"])} if is_text(x) else x for x in content]
    return content.replace(">", ">?", 1) if content.lstrip().startswith("<") else f"?{content}"


def _shared(one: str, other: str) -> str:
    return commonprefix([one, other])  # noqa: RUF071


def _after_marks(text: str) -> str:
    return _MARKS.split(text)[-1]


def _mixed(place: int) -> BadValueError:
    return BadValueError(f"the model's chat template mixes the reply in message {place} with the messages before it")
