"""The requests' schemas for `/openapi.json`. FastAPI does not see them, since msgspec reads the bodies."""

import msgspec

from tensorlift.server.dialects.body import Body


def described(body: type[Body]) -> dict[str, object]:
    (schema,), components = msgspec.json.schema_components([body], ref_template="{name}")
    content = {"application/json": {"schema": _inlined(schema, components)}}
    return {"requestBody": {"required": True, "content": content}}


def _inlined(schema: object, components: dict[str, object]) -> object:
    if isinstance(schema, list):
        return [_inlined(item, components) for item in schema]
    if not isinstance(schema, dict):
        return schema
    if "$ref" in schema:
        return _inlined(components[schema["$ref"]], components)
    # A discriminator refers to components, and there are none.
    return {key: _inlined(value, components) for key, value in schema.items() if key != "discriminator"}
