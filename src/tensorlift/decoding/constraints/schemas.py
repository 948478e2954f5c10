"""A caller's JSON schema, checked against our limits and prepared for llguidance."""

import math
import re
from collections.abc import Iterator
from copy import deepcopy
from typing import Any

import msgspec

from tensorlift.decoding.constraints.dates import DATE_FORMATS
from tensorlift.errors import BadOptionError

Schema = dict[str, Any]

MAX_DEPTH = 64
MAX_VALUES = 50_000
MAX_CHARACTERS = 1 << 20
_PLAIN_PARTS, _PLAIN_BYTES, _PLAIN_PATTERN = 200, 16 << 10, 100
_DEFINITION = re.compile(r"#(/(\$defs|definitions)/[^/]+)?")

# The keywords whose value is a schema or a list of them, and those whose value has one under each name.
_HOLD_SCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf")
_NAME_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_COMBINE = {"allOf", "anyOf", "oneOf", "$ref"}
_SPEAK_OF_OTHER_KEYS = {"additionalProperties", "patternProperties", "minProperties"}
# llguidance knows none of these keywords, and at these values they ask for nothing.
_VACUOUS = {"uniqueItems": False, "propertyNames": {"type": "string"}}


def plain_json(value: object, option: str) -> Any:
    """A copy of JSON data from a caller. It takes time in proportion to the limits, however large the value is."""
    level, values, characters = [value], 0, 0
    for _ in range(MAX_DEPTH + 1):
        below: list[object] = []
        for item in level:
            if isinstance(item, str):
                characters += len(item)
            elif isinstance(item, float) and not math.isfinite(item):
                raise BadOptionError(option, f"must hold only JSON data, and has {item}")
            elif isinstance(item, dict | list | tuple):
                if (values := values + len(item)) > MAX_VALUES:
                    raise BadOptionError(option, f"has more than {MAX_VALUES:,} values")
                below += [*item, *item.values()] if isinstance(item, dict) else item
        if characters > MAX_CHARACTERS:
            raise BadOptionError(option, f"has more than {MAX_CHARACTERS:,} characters")
        if not (level := below):
            try:
                return msgspec.json.decode(msgspec.json.encode(value))
            except (TypeError, ValueError, msgspec.MsgspecError) as error:
                raise BadOptionError(option, f"must hold only JSON data: {error}") from error
    raise BadOptionError(option, f"is nested more than {MAX_DEPTH} levels deep")


def checked_schema(given: object, option: str) -> Schema:
    """From a dict or a pydantic class."""
    if isinstance(given, type) and hasattr(given, "model_json_schema"):
        given = given.model_json_schema()
    if not isinstance(given, dict):
        raise BadOptionError(option, f"must be a JSON schema as a dict, or a pydantic class, not {given!r:.60}")
    schema = plain_json(given, option)
    for part in _subschemas(schema):
        for keyword in [x for x, value in _VACUOUS.items() if part.get(x) == value]:
            del part[keyword]
    return schema


def narrowed(given: Schema) -> Schema:
    """A copy whose dates exist, and whose objects have only the keys that they list."""
    schema = deepcopy(given)
    parts = list(_subschemas(schema))
    for part in parts:
        if str(part.get("format")) in DATE_FORMATS and not part.keys() & {"pattern", "enum", "const"}:
            part["pattern"] = f"^{DATE_FORMATS[part.pop('format')]}$"
    # Where two schemas describe one object, each would shut out the other's keys.
    if not any("allOf" in part or ("properties" in part and part.keys() & _COMBINE) for part in parts):
        for part in filter(_lists_its_keys, parts):
            part["additionalProperties"] = False
    return schema


def has_one_of(schema: Schema) -> bool:
    return any("oneOf" in part for part in _subschemas(schema))


def is_plain(schema: Schema) -> bool:
    """Whether it is small, and intersects no patterns. llguidance is sure to compile such a one quickly."""
    parts = list(_subschemas(schema))
    patterns = sum(len(str(part["pattern"])) for part in parts if "pattern" in part)
    combines = any(part.keys() & {"allOf", "oneOf", "patternProperties"} for part in parts)
    # A reference may lead anywhere, even into a constant.
    strays = any(not _DEFINITION.fullmatch(str(part["$ref"])) for part in parts if "$ref" in part)
    is_small = len(parts) <= _PLAIN_PARTS and len(msgspec.json.encode(schema)) <= _PLAIN_BYTES
    return is_small and patterns <= _PLAIN_PATTERN and not (combines or strays)


def _subschemas(schema: object) -> Iterator[Schema]:
    if isinstance(schema, list):
        for item in schema:
            yield from _subschemas(item)
    elif isinstance(schema, dict):
        yield schema
        named = [list(schema[x].values()) for x in _NAME_SCHEMAS if isinstance(schema.get(x), dict)]
        yield from _subschemas([*named, *map(schema.get, _HOLD_SCHEMAS)])


def _lists_its_keys(schema: Schema) -> bool:
    """JSON Schema lets such an object have other keys too. Nobody wants them, and a model would invent some."""
    properties, required = schema.get("properties"), schema.get("required", [])
    if not (isinstance(properties, dict) and isinstance(required, list)) or schema.keys() & _SPEAK_OF_OTHER_KEYS:
        return False
    return all(isinstance(name, str) and name in properties for name in required)
