"""The parts of a reply format, as plain data. Each string is a spelling, white space included."""

from typing import Any, Literal, NamedTuple

from msgspec import Struct

from tensorlift.decoding.formats.spellings import NAME

KINDS = frozenset({"string", "integer", "number", "boolean", "null", "array", "object"})
Choice = Literal["auto", "required", "none"]
# Where the prompt leaves a reply: before everything, inside its reasoning, just after it, or inside its content.
Place = Literal["start", "reasoning", "reasoned", "content"]


class Tool(NamedTuple):
    name: str
    parameters: dict[str, Any]  # a JSON schema
    lenient: bool = False  # whether the keywords that cannot be enforced are passed over


class Reasoning(Struct, frozen=True):
    open: str
    close: str
    reopens: bool = False  # `close` ends in the header of a new message, which may be reasoning again


class Content(Struct, frozen=True):
    open: str = ""
    close: str = ""
    preamble: str | None = None  # replaces `open` when calls follow


class JsonArguments(Struct, frozen=True):
    """One JSON object."""

    separators: tuple[str, str] | None = (", ", ": ")  # None if it is indented
    is_ascii: bool = False  # whether other characters are escaped


class Tag(Struct, frozen=True):
    """What stands between a key and a value of these kinds, and what follows the value."""

    kinds: frozenset[str]
    open: str
    close: str


class TaggedArguments(Struct, frozen=True):
    """Arguments one by one, with strings unescaped:

    first key tag.open value tag.close  next key tag.open value tag.close  Calls.close
    """

    first: str
    next: str
    tags: tuple[Tag, ...]
    empty: str  # replaces `Calls.close` when there are no arguments
    constants: tuple[str, str, str] = ("true", "false", "null")
    separators: tuple[str, str] = (", ", ": ")  # inside arrays and objects
    quote: str = ""  # if there is one, nested strings stand unescaped between two, and nested keys are bare
    sorts_keys: bool = False


class Head(Struct, frozen=True):
    """All that comes before the first call's arguments, by what it follows."""

    at_start: str
    after_reasoning: str
    after_content: str | None  # None if a call cannot be told from content, once that has begun


class Calls(Struct, frozen=True):
    """head arguments close  next arguments close  end"""

    heads: tuple[Head, ...]  # the template's own comes first
    arguments: JsonArguments | TaggedArguments
    close: str
    next: str | None  # None if a reply has one call at most
    end: str = ""
    content_follows: bool = False


class Syntax(Struct, frozen=True):
    reasoning: Reasoning | None = None
    content: Content = Content()
    calls: Calls | None = None


def json_calls(
    opening: str,
    closing: str = "",
    listed: bool = False,
    separator: str = "\n",
    keys: tuple[str, str] = ("name", "arguments"),
) -> Calls:
    """Calls as JSON objects, each between the markers, or all in one list between them."""
    call = f'{{"{keys[0]}": "{NAME}", "{keys[1]}": '
    head = f"{opening}[{call}" if listed else opening + call
    heads = (Head(head, head, head if opening.strip() else None),)
    if listed:
        return Calls(heads, JsonArguments(), close="}", next=f", {call}", end=f"]{closing}")
    return Calls(heads, JsonArguments(), close="}" + closing, next=separator + head)
