"""A string's schema as regexes, for strings that are written with no quotes or escapes."""

import re

from llguidance import regex_to_lark

from tensorlift.decoding.constraints.dates import DATE_FORMATS
from tensorlift.decoding.formats.kinds import Schema
from tensorlift.decoding.formats.lark import ANY

_BYTE = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_ATOM = "[a-zA-Z0-9_+'-]+"
_URI_TEXT = r"([a-zA-Z0-9._~!$&'()*+,;=:@?\x2f-]|%[0-9a-fA-F]{2})*"
# Each matches only valid strings, though not the rarest of them.
_FORMATS = {
    **DATE_FORMATS,
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "email": rf"{_ATOM}(\.{_ATOM})*@{_LABEL}(\.{_LABEL})+",
    "uri": f"[a-zA-Z][a-zA-Z0-9+.-]*:{_URI_TEXT}(#{_URI_TEXT})?",
}
_ESCAPE_OR_CLASS = re.compile(r"\\.|\[(?:\\.|[^\]\\])*+\]")


def string_regexes(schema: Schema) -> dict[str, str | None]:
    """For each keyword of a valid schema, a regex for the whole string. None if there is none."""
    regexes: dict[str, str | None] = {}
    if schema.keys() & {"minLength", "maxLength"}:
        most = int(schema["maxLength"]) if "maxLength" in schema else ""
        regexes["maxLength"] = f"(?s:.{{{int(schema.get('minLength', 0))},{most}}})"
    if "format" in schema:
        regexes["format"] = _FORMATS.get(str(schema["format"]))
    if "pattern" in schema:
        regexes["pattern"] = _searched_for(schema["pattern"])
    return regexes


def _searched_for(pattern: str) -> str | None:
    """None if an anchor binds only a part of it."""
    outline = _ESCAPE_OR_CLASS.sub("x", pattern)
    starts, ends = outline.startswith("^"), outline.endswith("$")
    depth = 0
    for sign in outline[starts : len(outline) - ends]:
        depth += (sign == "(") - (sign == ")")
        if sign in "^$" or (sign == "|" and not depth and (starts or ends)):
            return None
    core = regex_to_lark(pattern[starts : len(pattern) - ends], "dw")
    return f"{'' if starts else ANY}({core}){'' if ends else ANY}"
