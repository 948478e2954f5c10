"""Reads a checkpoint's `response_template`, which declares its reply format for transformers' parser."""

import re
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from tensorlift.decoding.formats.reply_format import ReplyFormat
from tensorlift.decoding.formats.spellings import KEY, NAME, squeezed, stands_out, trigger
from tensorlift.decoding.formats.syntax import (
    KINDS,
    Calls,
    Content,
    Head,
    JsonArguments,
    Reasoning,
    Tag,
    TaggedArguments,
    json_calls,
)

Field = dict[str, Any]

_VALUE = "⟨value⟩"
_LONGEST_PATTERN = 1000
_PIECE = re.compile(
    r"\(\?P<(?P<hole>\w+)>[^()]*\)|(?P<space>\\s[*+]|\\n\??)|\\(?P<sign>\W)|(?P<plain>[^\\.^$*+?()\[\]{}|])"
)
# What a field that is malformed, or says more than a format of ours can, leads to.
_INEXPRESSIBLE = (ValueError, LookupError, TypeError, AttributeError)


def merged(learnt: ReplyFormat, response_template: object) -> ReplyFormat:
    """What is declared prevails. Where the two agree the learnt spelling stays, as only it knows the white space."""
    declared = from_response_template(response_template)
    if declared.reasoning and not (learnt.reasoning and _agree(declared.reasoning.close, learnt.reasoning.close)):
        learnt = replace(learnt, reasoning=declared.reasoning)
    if declared.content.open and not learnt.content.open:
        learnt = replace(learnt, content=declared.content)
    if declared.calls and not (learnt.calls and _calls_agree(declared.calls, learnt.calls)):
        learnt = learnt.with_calls(declared.calls)
    return learnt


def _agree(declared: str, learnt: str) -> bool:
    return trigger(declared) in squeezed(learnt)


def _calls_agree(declared: Calls, learnt: Calls) -> bool:
    is_alike = isinstance(declared.arguments, type(learnt.arguments))
    return is_alike and any(_agree(declared.heads[0].at_start, head.at_start) for head in learnt.heads)


def from_response_template(template: Any) -> ReplyFormat:
    """Each field that can be expressed. The others are left out, to be learnt."""
    declared = ReplyFormat()
    if not isinstance(template, dict) or template.get("version", 1) != 1:
        return declared
    with suppress(*_INEXPRESSIBLE):
        fields = template["fields"]
        field = fields.get("reasoning_content") or fields.get("thinking") or fields["reasoning"]
        reasoning = Reasoning(_anchor(field, "open"), _anchor(field, "close"))
        if stands_out(reasoning.open) and stands_out(reasoning.close) and _is_text(field):
            declared = replace(
                declared, reasoning=Reasoning(f"{reasoning.open.rstrip()}\n", f"\n{reasoning.close.strip()}\n\n")
            )
    with suppress(*_INEXPRESSIBLE):
        field = template["fields"]["content"]
        if stands_out(opening := _anchor(field, "open")) and _is_text(field):
            declared = replace(declared, content=Content(opening))
    with suppress(*_INEXPRESSIBLE):
        declared = declared.with_calls(_calls(template["fields"]["tool_calls"]))
    return declared


def _is_text(field: Field) -> bool:
    return field.get("content", "text") == "text" and "transform" not in field


def _anchor(field: Field, which: str) -> str:
    if which not in field:
        return _spelling(field[f"{which}_pattern"])
    (literal,) = [field[which]] if isinstance(field[which], str) else field[which]
    return "" + literal


def _spelling(regex: str) -> str:
    """Of a regex that has only text, white space and named groups."""
    pieces = list(_PIECE.finditer(regex[:_LONGEST_PATTERN]))
    if "".join(piece[0] for piece in pieces) != regex or {x["hole"] for x in pieces} - {None, "name", "key", "value"}:
        raise ValueError(regex)
    return "".join(f"⟨{x['hole']}⟩" if x["hole"] else "\n" if x["space"] else x["sign"] or x["plain"] for x in pieces)


def _calls(field: Field) -> Calls:
    opening, closing = _anchor(field, "open").lstrip(), _anchor(field, "close")
    function, options = field["transform"]["function"], field.get("content_args", {})
    is_listed = bool(field.get("transform_each"))
    if not stands_out(opening):
        raise ValueError(opening)
    if NAME not in opening and field["content"] == "json" and not options:
        calls = json_calls(opening, closing, is_listed, keys=_keys(function, "" if is_listed else "content."))
    elif NAME in opening and function == {"name": "{name}", "arguments": "{content}"} and not is_listed:
        calls = Calls(
            (Head(opening, opening, opening),), _arguments(field["content"], options, closing), closing, opening
        )
    else:
        raise ValueError(function)
    return calls if is_listed or field.get("repeats") else replace(calls, next=None)


def _keys(function: Any, prefix: str) -> tuple[str, str]:
    """Those of the name and of the arguments, in a call that is one JSON object."""
    if function == "{content}" and prefix:
        return "name", "arguments"
    name, arguments = (re.findall(rf"^\{{{re.escape(prefix)}(\w+)\}}$", function[x])[0] for x in ("name", "arguments"))
    return name, arguments


def _arguments(parser: str, options: Field, closing: str) -> JsonArguments | TaggedArguments:
    if parser == "json" and not options:
        return JsonArguments()
    if parser != "xml-inline" or options.keys() - {"tag_pattern", "value_parser"}:
        raise ValueError(parser)
    lead, rest = _spelling(options["tag_pattern"]).split(KEY)
    opening, close = rest.split(_VALUE)
    if not stands_out(close):
        raise ValueError(close)
    return TaggedArguments(first=lead, next=lead, tags=(Tag(KINDS, opening, close),), empty=closing)
