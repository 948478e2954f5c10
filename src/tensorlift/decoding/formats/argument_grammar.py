"""The grammar of one tool's arguments."""

import json
import re
from collections.abc import Callable, Iterable
from typing import Any

from tensorlift.decoding.constraints.grammars import schema_grammar
from tensorlift.decoding.formats.kinds import Schema, branches
from tensorlift.decoding.formats.lark import Lark, either
from tensorlift.decoding.formats.scanner import BARE_KEY
from tensorlift.decoding.formats.spellings import NAME, trigger
from tensorlift.decoding.formats.string_schemas import string_regexes
from tensorlift.decoding.formats.syntax import Calls, Tag, TaggedArguments, Tool
from tensorlift.errors import BadOptionError

MAX_MEMBERS = 256  # the grammar of an object's optional members grows as their square
MAX_NESTING = 4  # deeper values, as in a recursive schema, are written as JSON

_COMBINING = {"$ref", "allOf", "anyOf", "oneOf", "not", "if", "then", "else"}
# The keywords that restrict a value of each kind. Those of other kinds mean nothing to it.
_RESTRICTING = {
    "string": {"minLength", "maxLength", "pattern", "format"},
    "integer": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
    "array": {"items", "prefixItems", "minItems", "maxItems", "uniqueItems", "contains", "unevaluatedItems"},
    "object": {"properties", "required", "additionalProperties", "patternProperties", "propertyNames"}
    | {"minProperties", "maxProperties", "dependentRequired", "dependentSchemas", "dependencies"},
}
_RESTRICTING["number"] = _RESTRICTING["integer"]
_OF_MEMBERS = {"properties", "required", "additionalProperties"}


def arguments_rule(lark: Lark, calls: Calls, tool: Tool) -> str:
    """The arguments, and the call's close."""
    syntax, close = calls.arguments, calls.close.replace(NAME, tool.name)
    parameters = tool.parameters | {"type": "object"}
    if not _restrictions(parameters):  # a tool that names no parameters takes none
        parameters["additionalProperties"] = False
    try:
        whole: Any = schema_grammar(
            parameters, "tools", separators=syntax.separators or (",", ":"), lenient=tool.lenient
        )
        if isinstance(syntax, TaggedArguments):
            return _TaggedGrammar(lark, syntax, whole["json_schema"], tool).arguments(close)
    except BadOptionError as error:
        raise BadOptionError("tools", f"{error.problem} (in the tool {tool.name!r})") from error
    style = whole["json_schema"]["x-guidance"]
    if syntax.is_ascii:
        style["json_allow_general_unicode_escapes"] = True
    if syntax.separators is None:
        style |= {"whitespace_flexible": True, "whitespace_pattern": r"[ \n]{1,40}"}
    return lark.rule(f"{lark.embedded(whole)} {lark.spelt(close)}")


def _restrictions(branch: Schema) -> set[str]:
    return branch.keys() & {"enum", "const", *_COMBINING, *_RESTRICTING.get(branch["type"], ())}


class _TaggedGrammar:
    """Strings are unescaped text, and other values are JSON that llguidance keeps within their schemas."""

    def __init__(self, lark: Lark, syntax: TaggedArguments, root: Schema, tool: Tool) -> None:
        """The `root` has been checked and prepared for llguidance."""
        self._lark, self._syntax, self._root, self._tool = lark, syntax, root, tool
        self._style = root.pop("x-guidance")
        self._values: dict[tuple[str, int], str] = {}

    def arguments(self, close: str) -> str:
        syntax, lark = self._syntax, self._lark
        empty = syntax.empty.replace(NAME, self._tool.name)
        choices = []
        for branch in branches(self._root, self._root):
            self._refuse(_restrictions(branch) - _OF_MEMBERS, "on the arguments as a whole")
            choices.append(self._members(branch, self._argument, (syntax.first, syntax.next), (empty, close)))
        if not choices:
            raise BadOptionError("tools", "cannot be enforced: no arguments fit the schema")
        return lark.rule(either(choices))

    def _refuse(self, keywords: Iterable[str], where: str) -> None:
        if not self._tool.lenient and (keyword := min(keywords, default=None)):
            raise BadOptionError("tools", f"cannot be enforced: `{keyword}` {where}, as this model writes them in tags")

    def _members(
        self,
        schema: Schema,
        member: Callable[[object], list[tuple[str, str]]],
        leads: tuple[str, str],
        ends: tuple[str, str],
    ) -> str:
        """An object's members, in order. `leads` and `ends` give the spelling before any member, and after one.

        `member` gives the ways to write a value, each as the spelling that follows the key and a rule for the rest.
        """
        lark, others = self._lark, schema.get("additionalProperties")
        properties, required = schema.get("properties", {}), schema.get("required", [])
        properties = properties | {key: others for key in required if key not in properties}
        if len(properties) > MAX_MEMBERS:
            raise BadOptionError("tools", f"has more than {MAX_MEMBERS} `properties` in an object written in tags")
        keys = sorted(properties, key=str.lower) if self._syntax.sorts_keys else list(properties)
        empty, close = map(lark.spelt, ends)
        if not keys and others not in (None, False):
            any_key = lark.terminal(r"/[A-Za-z_][A-Za-z0-9_\-]{0,63}/")
            any_member = lark.rule(either(f"{any_key} {lark.spelt(x)} {rule}" for x, rule in member(others)))
            first, following = (f"{lark.spelt(lead)} {any_member}" for lead in leads)
            return either([empty, f"{first} ({following})* {close}"])
        # Any member up to the first required one may come first. Chained rules would be shorter, but llguidance
        # compiles them by recursion.
        starts: list[str] = []
        laters: list[str] = []
        may_start = True
        for key in keys:
            if ways := member(properties[key]):
                first, later = (either(f"{lark.around(lead, key, x)} {rule}" for x, rule in ways) for lead in leads)
                starts += [first] * may_start
                laters.append(lark.rule(later if key in required else f"{later}?"))
                may_start &= key not in required
            elif key in required:
                raise BadOptionError("tools", f"cannot be enforced: no value fits the `required` parameter {key!r}")
        choices = [" ".join([start, *laters[place + 1 :], close]) for place, start in enumerate(starts)]
        return lark.rule(either(choices + [empty] * may_start))

    def _argument(self, schema: object) -> list[tuple[str, str]]:
        allowed = branches(schema, self._root)
        ways = [(tag, self._tagged([x for x in allowed if x["type"] in tag.kinds], tag)) for tag in self._syntax.tags]
        return [(tag.open, self._lark.rule(either(choices))) for tag, choices in ways if choices]

    def _tagged(self, allowed: list[Schema], tag: Tag) -> list[str]:
        """The ways to write a value and the tag's close."""
        strings = [branch for branch in allowed if branch["type"] == "string"]
        others = [branch for branch in allowed if branch["type"] != "string"]
        choices = [self._string(branch, tag.close) for branch in strings]
        if any("enum" not in branch for branch in strings):
            # The text may spell a value of another kind, and is then read as one, whatever its schema says.
            self._refuse(["anyOf" for branch in others if _restrictions(branch)], "of a string and a restricted value")
            if not all(map(_restrictions, strings)):
                return choices
        return choices + [f"{self._value(branch, 0)} {self._lark.spelt(tag.close)}" for branch in others]

    def _string(self, schema: Schema, close: str) -> str:
        """An unescaped string, which cannot hold its `close`."""
        lark = self._lark
        by_keyword = string_regexes(schema) | dict.fromkeys(schema.keys() & _COMBINING)
        self._refuse([keyword for keyword, regex in by_keyword.items() if regex is None], "on a string")
        regexes = list(filter(None, by_keyword.values()))
        text = lark.free_text([trigger(close)], matching=regexes)
        if "enum" in schema:
            if not (listed := [x for x in schema["enum"] if trigger(close) not in x]):
                raise BadOptionError("tools", f"cannot be enforced: every string of an `enum` holds {trigger(close)!r}")
            text = lark.terminal(f"{lark.one_of(listed)} & {text}") if regexes else lark.one_of(listed)
        return lark.then(text, close)

    def _value(self, schema: Schema, depth: int) -> str:
        """Any value but a string that has a tag to itself."""
        if (key := (json.dumps(schema), depth)) not in self._values:
            self._values[key] = self._lark.rule(self._new_value(schema, depth))
        return self._values[key]

    def _new_value(self, schema: Schema, depth: int) -> str:
        lark, syntax, kind = self._lark, self._syntax, schema["type"]
        restrictions = _restrictions(schema)
        if kind in ("boolean", "null") and restrictions <= {"enum"}:
            true, false, null = syntax.constants
            values = schema.get("enum", [True, False] if kind == "boolean" else [None])
            return lark.one_of(null if x is None else true if x else false for x in values)
        if syntax.quote and depth < MAX_NESTING:
            comma, colon = syntax.separators

            def nested(inner: object) -> list[tuple[str, str]]:
                choices = [self._value(branch, depth + 1) for branch in branches(inner, self._root)]
                return [(colon, lark.rule(either(choices)))] if choices else []

            properties = schema.get("properties")
            has_bare_keys = isinstance(properties, dict) and all(re.fullmatch(f"{BARE_KEY}+", x) for x in properties)
            if kind == "string":
                return f"{lark.spelt(syntax.quote)} {self._string(schema, syntax.quote)}"
            if kind == "object" and has_bare_keys and restrictions <= _OF_MEMBERS:
                return f'"{{" {self._members(schema, nested, ("", comma), ("}", "}"))}'
            if kind == "array" and restrictions == {"items"} and isinstance(schema["items"], dict):
                for _, item in nested(schema["items"]):
                    return f'"[" ({item} ({lark.spelt(comma)} {item})*)? "]"'
        return lark.embedded(self._schema_grammar(schema))

    def _schema_grammar(self, schema: Schema) -> dict[str, object]:
        """A part of the parameters' schema, whose references still lead into the whole."""
        moved = _moved(schema)
        if moved != schema:
            moved["$defs"] = {"root": _moved(self._root)}
        return {"json_schema": moved | {"x-guidance": self._style}}


def _moved(value: Any) -> Any:
    """With its references leading under `$defs/root`."""
    if isinstance(value, list):
        return [_moved(item) for item in value]
    if not isinstance(value, dict):
        return value
    moved = {
        key: item if key in ("enum", "const") and not isinstance(item, dict) else _moved(item)
        for key, item in value.items()
    }
    if isinstance(reference := moved.get("$ref"), str) and reference.startswith("#"):
        moved["$ref"] = f"#/$defs/root{reference[1:]}"
    return moved
