"""Which kinds of value a parameter's schema allows. Tagged arguments need it, as `7` may be a number or a string."""

from typing import Any
from urllib.parse import unquote

from tensorlift.decoding.formats.syntax import KINDS

Schema = dict[str, Any]

MAX_BRANCHES = 256  # schemas visited for one parameter, which also ends a cycle of references
_KIND_OF = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
NOTES = frozenset(
    [
        "title",
        "description",
        "default",
        "examples",
        "deprecated",
        "readOnly",
        "writeOnly",
        "$comment",
        "$schema",
        "$id",
        "$defs",
        "definitions",
    ]
)


def kind_of(value: object) -> str:
    return _KIND_OF.get(type(value), "null")


def branches(schema: object, root: Schema) -> list[Schema]:
    """The alternatives of a schema, with references followed. Each has one `type`, or is an `enum` of one kind.

    A keyword that cannot be taken apart stays in its branches.
    """
    found: list[Schema] = []
    pending = [schema]
    for _ in range(MAX_BRANCHES):
        if not pending:
            break
        if (given := pending.pop()) is False:
            continue
        one = {key: value for key, value in given.items() if key not in NOTES} if isinstance(given, dict) else {}
        if (inner := _opened(one, root)) is not None:
            pending += reversed(inner)
        else:
            found += _by_kind(one)
    return found + [{"type": kind, "anyOf": pending} for kind in sorted(KINDS) if pending]


def _opened(schema: Schema, root: Schema) -> list[object] | None:
    """The alternatives under a reference or a union, each with the keywords that stood beside it."""
    for keyword in "$ref", "anyOf", "allOf", "oneOf":
        inner = [_referred(schema[keyword], root)] if keyword == "$ref" and keyword in schema else schema.get(keyword)
        if not isinstance(inner, list) or not all(isinstance(x, dict) for x in inner):
            continue
        rest = {key: value for key, value in schema.items() if key != keyword}
        types = [str(x.get("type")).replace("integer", "number") for x in inner]
        are_exclusive = len(set(types)) == len(types) and set(types) <= KINDS
        is_union = keyword == "anyOf" or len(inner) == 1 or (keyword == "oneOf" and are_exclusive)
        if is_union and all(x[key] == rest[key] for x in inner for key in x.keys() & rest.keys()):
            return [x | rest for x in inner]
    return None


def _referred(reference: object, root: Schema) -> object:
    if not isinstance(reference, str) or reference.split("/")[0] != "#":
        return None
    target: object = root
    for step in reference.split("/")[1:]:
        target = target.get(unquote(step).replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
    return target


def _by_kind(schema: Schema) -> list[Schema]:
    declared = schema.get("type", _implied_types(schema))
    kinds = [x for x in (declared if isinstance(declared, list) else [declared]) if isinstance(x, str) and x in KINDS]
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    if not isinstance(values, list):
        return [schema | {"type": kind} for kind in kinds or sorted(KINDS)]
    rest = {key: value for key, value in schema.items() if key != "const"}
    allowed = {*(kinds or KINDS), *(["integer"] if "number" in kinds else [])}
    present = sorted(allowed & set(map(kind_of, values)))
    return [rest | {"type": kind, "enum": [x for x in values if kind_of(x) == kind]} for kind in present]


def _implied_types(schema: Schema) -> list[str]:
    """A union that tells its objects apart by a key, as pydantic's discriminated ones do, holds only objects."""
    return ["object"] if "properties" in schema or "discriminator" in schema else []


def properties_of(parameters: Schema) -> Schema:
    """The schema of each named parameter."""
    found: Schema = {}
    for branch in branches(parameters, parameters):
        if branch["type"] == "object" and isinstance(properties := branch.get("properties"), dict):
            found = properties | found
    return found
