"""Finds the assistant's replies in what a chat template writes."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from os.path import commonprefix
from typing import Any, NamedTuple

from tensorlift.errors import BadValueError, TensorliftError

# Each reply renders the conversation up to it.
MOST_MESSAGES = 1000
_ROLES = ("system", "developer", "user", "assistant", "tool")

# Takes messages, and whether to open a reply after them.
Render = Callable[[list[Any], bool], str]


class Text(NamedTuple):
    text: str
    replies: list[tuple[int, int]]  # spans of characters
    is_chat: bool = False
    is_whole: bool = True  # or the template left out a part of some reply


def checked_messages(name: str, value: Any) -> list[Any]:
    if not isinstance(value, list) or not 1 <= len(value) <= MOST_MESSAGES:
        raise BadValueError(f"{name} must be a list of 1 to {MOST_MESSAGES} messages")
    for place, message in enumerate(value):
        if not isinstance(message, dict) or message.get("role") not in _ROLES:
            raise BadValueError(f'{name}[{place}] needs a "role" among {", ".join(_ROLES)}')
        if message["role"] == "assistant" and not (message.get("content") or message.get("tool_calls")):
            raise BadValueError(f'{name}[{place}] is a reply with no "content"')
    return value


def texts_of(messages: list[Any], first: int, render: Render) -> Iterator[Text]:
    """A reply stands alone if the template rewrites it once more follows, as when it drops reasoning."""
    replies = [n for n, x in enumerate(messages) if n >= first and x["role"] == "assistant" and x.get("weight") != 0]
    if not replies or not replies[0]:
        raise BadValueError("a conversation needs a reply from the assistant, after some other message")
    whole, spans, is_whole = render(messages[: replies[-1] + 1], False), [], True
    _check_parts(messages, whole)
    for reply in replies:
        text = render(messages[: reply + 1], False)
        span = len(commonprefix([render(messages[:reply], True), text])), len(text.rstrip("\n"))  # noqa: RUF071
        is_whole &= _is_written_whole(messages[:reply], messages[reply], text, span[0], render)
        if whole.startswith(text[: span[1]]):
            spans.append(span)
        else:
            yield Text(text, [span], True)
    yield Text(whole, spans, True, is_whole)


def _check_parts(messages: list[Any], text: str) -> None:
    """A template that expects text prints a list as Python would. Some mean to, for a tool's result."""
    for place, message in enumerate(messages):
        content = message.get("content")
        if isinstance(content, list) and content and message["role"] != "tool" and str(content) in text:
            raise BadValueError(f"message {place} has a list of parts, and the model's chat template takes only text")


def _is_written_whole(before: list[Any], reply: dict[str, Any], text: str, start: int, render: Render) -> bool:
    """The template leaves a part out if changing that part changes nothing."""

    def writes_the_same(other: dict[str, Any]) -> bool:
        with suppress(TensorliftError):
            return render([*before, other], False) == text
        return False

    if writes_the_same({"role": "assistant", "content": ""}):
        raise BadValueError(f"the model's chat template writes nothing of the reply in message {len(before)}")
    changes: dict[str, Any] = {"tool_calls": None} if reply.get("tool_calls") else {}
    for field in ("content", "reasoning_content", "thinking"):
        if isinstance(part := reply.get(field), str) and part.strip() not in text[start:]:
            changes[field] = part.replace(">", ">?", 1) if part.lstrip().startswith("<") else f"?{part}"
    return not any(writes_the_same(reply | {field: other}) for field, other in changes.items())
