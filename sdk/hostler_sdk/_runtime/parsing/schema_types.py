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


def resolve(reference: Any, root: Mapping[str, Any]) -> Any:
    """The schema that a local $ref names, or None."""
    if not isinstance(reference, str) or reference.split("/")[0] != "#":
        return None
    schema: Any = root
    for step in reference.split("/")[1:]:
        key = unquote(step).replace("~1", "/").replace("~0", "~")
        schema = schema.get(key) if isinstance(schema, Mapping) else None
    return schema


def top_level(root: Mapping[str, Any]) -> Mapping[str, Any]:
    """The object that a tool's parameters describe, which some generators put behind a $ref."""
    target = resolve(root.get("$ref"), root)
    return target if isinstance(target, Mapping) else root


def property_schema(root: Mapping[str, Any], key: str) -> Any:
    schema = top_level(root)
    properties = schema.get("properties")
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
        return frozenset(_TYPES_OF_VALUES[type(value)] for value in values)
    if "$ref" in schema:
        return types_of(resolve(schema["$ref"], root), root, depth + 1)
    branches = schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf")
    if isinstance(branches, list) and len(branches) <= 2 * _DEEPEST:
        # Each level of branches counts double, so that a recursive schema cannot take long.
        each = [types_of(branch, root, depth + 3) for branch in branches]
        return frozenset().union(*each) if all(each) else frozenset()
    return frozenset()
