"""What a JSON Schema says of a value's type. Schemas are clients' data, and may be malformed."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

JSON_TYPES = frozenset({"string", "integer", "number", "boolean", "null", "array", "object"})
_TYPES_OF_VALUES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_DEEPEST = 8
_MOST_BRANCHES = 48


def type_of(value: Any) -> str:
    is_whole = isinstance(value, float) and value.is_integer()
    return "integer" if is_whole else _TYPES_OF_VALUES[type(value)]


def resolve(reference: Any, root: Mapping[str, Any]) -> Any:
    """The schema that a local $ref names, or None."""
    if not isinstance(reference, str) or reference.split("/")[0] != "#":
        return None
    schema: Any = root
    for step in reference.split("/")[1:]:
        key = unquote(step).replace("~1", "/").replace("~0", "~")
        if isinstance(schema, list):
            schema = {str(place): item for place, item in enumerate(schema)}
        schema = schema.get(key) if isinstance(schema, Mapping) else None
    return schema


def top_level(root: Mapping[str, Any], part: Mapping[str, Any] | None = None) -> Mapping[str, Any]:
    """The object that a tool's parameters describe, which some generators put behind a $ref."""
    part = root if part is None else part
    target = resolve(part.get("$ref"), root)
    return target if isinstance(target, Mapping) else part


def property_schema(root: Mapping[str, Any], key: str) -> Any:
    schema = top_level(root)
    for part in (schema, *_branches(schema)):
        if isinstance(part, Mapping):
            properties = top_level(root, part).get("properties")
            if isinstance(properties, Mapping) and key in properties:
                return properties[key]
    return schema.get("additionalProperties")


def types_of(schema: Any, root: Mapping[str, Any], depth: int = 0) -> frozenset[str]:
    """Empty if the schema does not say."""
    if not isinstance(schema, Mapping) or depth > _DEEPEST:
        return frozenset()
    declared = schema.get("type")
    names = declared if isinstance(declared, list) else [declared]
    if all(isinstance(name, str) and name in JSON_TYPES for name in names):
        return frozenset(map(str, names))
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    if isinstance(values, list):
        return frozenset(map(type_of, values))
    if "$ref" in schema:
        return types_of(resolve(schema["$ref"], root), root, depth + 1)
    # Each level of branches counts thrice, so that a recursive schema cannot take long.
    each = [types_of(branch, root, depth + 3) for branch in _branches(schema)]
    if "allOf" in schema:  # all must hold, so any that says will do
        return next(filter(None, each), frozenset())
    return frozenset().union(*each) if all(each) else frozenset()


def _branches(schema: Mapping[str, Any]) -> list[Any]:
    branches = schema.get("allOf") or schema.get("anyOf") or schema.get("oneOf")
    return branches if isinstance(branches, list) and len(branches) <= _MOST_BRANCHES else []
