"""A caller's tools in OpenAI's form, and which of them the next reply may call."""

import re
from collections.abc import Iterable, Mapping
from enum import IntEnum
from typing import Any, Literal, NamedTuple

from tensorlift.decoding import formats
from tensorlift.decoding.constraints.schemas import Schema, plain_json
from tensorlift.errors import BadOptionError

MAX_TOOLS = 512

# What OpenAI's and MCP's names are made of. Formats write a name bare, between their own signs.
_NAME = re.compile(r"[\w.:/-]{1,128}")
_EXAMPLE = '{"type": "function", "function": {"name": ..., "description": ..., "parameters": ...}}'
_CHOICES = '"auto", "none", "required" or {"type": "function", "function": {"name": ...}}'


class Detail(IntEnum):
    """Some templates fail on a definition without the keys that OpenAI's form may omit. They get empty ones."""

    AS_GIVEN = 0
    EVERY_KEY = 1
    PARAMETERS_DESCRIBED = 2


class Tool(NamedTuple):
    function: dict[str, Any]  # what the model is told, with its keys in the order given
    is_strict: bool = True  # if not, a keyword that cannot be enforced is passed over

    @property
    def name(self) -> str:
        return self.function["name"]

    @property
    def parameters(self) -> Schema:
        """Of an object. A tool that describes none takes no arguments."""
        return (self.function.get("parameters") or {"type": "object", "properties": {}}) | {"type": "object"}

    @property
    def signature(self) -> formats.Tool:
        return formats.Tool(self.name, self.parameters, lenient=not self.is_strict)

    def definition(self, detail: Detail = Detail.AS_GIVEN) -> dict[str, Any]:
        """As templates take it."""
        function, properties = self.function, self.parameters.get("properties", {})
        if detail >= Detail.PARAMETERS_DESCRIBED:
            properties = {name: _described(x) if isinstance(x, dict) else x for name, x in properties.items()}
        if detail >= Detail.EVERY_KEY:
            function = _described(function) | {"parameters": self.parameters | {"properties": properties}}
        return {"type": "function", "function": function}


class Choice(NamedTuple):
    mode: Literal["auto", "required", "none"]
    allowed: list[Tool]
    is_parallel: bool


def checked_tools(given: object) -> list[Tool]:
    if given is None:
        return []
    if not isinstance(given, list | tuple):
        raise BadOptionError("tools", f"must be a list of {_EXAMPLE}, not {type(given).__name__}")
    if len(given) > MAX_TOOLS:
        raise BadOptionError("tools", f"has {len(given):,} tools, and the limit is {MAX_TOOLS}")
    tools: dict[str, Tool] = {}
    for index, fields in enumerate(plain_json(list(map(_with_schema, given)), "tools")):
        tool = _tool(fields, f"has an item at {index}")
        if tools.setdefault(tool.name, tool) is not tool:
            raise BadOptionError("tools", f"has two tools named {tool.name!r}")
    return list(tools.values())


def checked_choice(given: object, tools: list[Tool], is_parallel: bool) -> Choice:
    choice = plain_json(given, "tool_choice")
    if choice in (None, "auto", "none"):
        return Choice(choice or "auto", tools, is_parallel)
    match choice:
        case "required":
            return Choice("required", tools, is_parallel)
        case {"type": "allowed_tools"}:
            match choice.get("allowed_tools", choice):
                case {"mode": "auto" | "required" as mode, "tools": [_, *_] as named}:
                    return Choice(mode, _named(named, tools), is_parallel)
            raise BadOptionError("tool_choice", 'needs a "mode" of "auto" or "required", and a list of "tools"')
    return Choice("required", _named([choice], tools), is_parallel=False)


def _described(fields: dict[str, Any]) -> dict[str, Any]:
    return fields | {"description": fields.get("description", "")}


def _with_schema(tool: object) -> object:
    """A pydantic class may stand for the parameters, as it may for a reply's schema."""
    if not isinstance(tool, Mapping):
        return tool
    if isinstance(function := tool.get("function"), Mapping) and "function" not in function:
        return {**tool, "function": _with_schema(function)}
    if isinstance(model := tool.get("parameters"), type) and hasattr(model, "model_json_schema"):
        return {**tool, "parameters": model.model_json_schema()}
    return tool


def _tool(fields: object, item: str) -> Tool:
    if not isinstance(fields, dict) or not isinstance(function := fields.get("function", fields), dict):
        raise BadOptionError("tools", f"{item} that is not {_EXAMPLE}")
    if (kind := fields.get("type")) not in ("function", None):
        raise BadOptionError("tools", f"{item} of type {kind!r:.40}, and only functions are supported")
    if not isinstance(name := function.get("name"), str) or not _NAME.fullmatch(name):
        raise BadOptionError("tools", f"{item} named {name!r:.60}: a name is 1 to 128 letters, digits and _ - . : /")
    # Templates test for absent keys, and would print a None.
    function = {key: value for key, value in function.items() if value is not None and key != "type"}
    is_strict = function.pop("strict", fields.get("strict"))
    if problem := _problem_with(function, is_strict):
        raise BadOptionError("tools", f"has {name!r}, {problem}")
    return Tool(function, is_strict is not False)


def _problem_with(function: dict[str, Any], is_strict: object) -> str:
    if not isinstance(is_strict, bool | None):
        return 'whose "strict" must be true or false'
    if not isinstance(function.get("description", ""), str):
        return 'whose "description" must be a string'
    for key in "input_schema", "inputSchema":
        if key in function and "parameters" not in function:
            return f'whose "{key}" must be called "parameters"'
    parameters = function.get("parameters", {})
    if not isinstance(parameters, dict) or parameters.get("type", "object") != "object":
        return 'whose "parameters" must be a JSON schema of type "object"'
    if not isinstance(parameters.get("properties", {}), dict):
        return "whose `properties` must be an object with a schema under each name"
    return ""


def _named(references: Iterable[object], tools: list[Tool]) -> list[Tool]:
    by_name, named = {tool.name: tool for tool in tools}, {}
    for reference in references:
        match reference:
            case {"function": {"name": str(name)}} | {"name": str(name)}:
                if name not in by_name:
                    raise BadOptionError("tool_choice", f"names {name!r:.60}, which is not one of the tools")
                named[name] = by_name[name]
            case _:
                raise BadOptionError("tool_choice", f"must be {_CHOICES}, not {reference!r:.60}")
    return list(named.values())
