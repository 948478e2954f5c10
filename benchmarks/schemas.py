"""Random JSON schemas of the kinds that applications use, from a seed."""

from random import Random
from typing import Any

_NAMES = ("name", "age", "city", "tags", "price", "größe", "is active", 'say "hi"', "id", "名前")
_LEAVES: tuple[dict[str, Any], ...] = (
    {"type": "string", "maxLength": 20},
    {"type": "string", "minLength": 2, "maxLength": 5},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    {"type": "string", "format": "date"},
    {"type": "string", "format": "uuid"},
    {"type": "string"},
    {"type": "integer"},
    {"type": "integer", "minimum": -3, "exclusiveMaximum": 120},
    {"type": "integer", "multipleOf": 5, "minimum": 0, "maximum": 100},
    {"type": "number", "minimum": 0.5, "maximum": 9.25},
    {"type": "boolean"},
    {"type": ["string", "null"], "maxLength": 8},
    {"enum": ["red", "green\n", "blå", 3, None]},
    {"const": {"fixed": [1, "two"]}},
)
_TREE = {
    "type": "object",
    "properties": {"leaf": {"type": "boolean"}, "below": {"anyOf": [{"type": "null"}, {"$ref": "#/$defs/Tree"}]}},
    "required": ["leaf", "below"],
}


def random_schema(seed: int) -> dict[str, Any]:
    return _object(Random(seed), depth=2) | {"$defs": {"Tree": _TREE}}


def _object(random: Random, depth: int) -> dict[str, Any]:
    names = random.sample(_NAMES, random.randint(1, 3))
    required = [name for name in names if random.random() < 0.8]
    return {"type": "object", "properties": {name: _value(random, depth - 1) for name in names}, "required": required}


def _value(random: Random, depth: int) -> dict[str, Any]:
    match random.randrange(12) if depth >= 0 else None:
        case 0:
            return _object(random, depth)
        case 1 | 2:
            return {"type": "array", "items": _value(random, depth - 1), "minItems": random.randrange(2), "maxItems": 3}
        case 3:
            return {"anyOf": [_value(random, depth - 1), _value(random, depth - 1)]}
        case 4:
            return {"type": "array", "prefixItems": [_value(random, -1), _value(random, -1)], "items": False}
        case 5:
            return {"$ref": "#/$defs/Tree"}
    return random.choice(_LEAVES)
