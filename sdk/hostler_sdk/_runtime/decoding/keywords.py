"""What a JSON Schema's keywords allow. Schemas are clients' data, and may be malformed."""

import math
from collections.abc import Mapping
from typing import Any

Schema = Mapping[str, Any]
KEYWORDS_OF_TYPE = {  # those that restrict a value, by its type
    "object": {"properties", "required", "additionalProperties"},
    "array": {"items", "minItems", "maxItems"},
    "string": {"minLength", "maxLength", "pattern", "format"},
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
}
COMBINING = {"$ref", "anyOf", "oneOf", "allOf", "enum", "const"}
# Only llguidance enforces these.
INTRICATE = {"patternProperties", "minProperties", "maxProperties", "prefixItems", "not"}
RESTRICTING = COMBINING.union(INTRICATE, *KEYWORDS_OF_TYPE.values(), {"type"})
_LARGEST_COUNT = 10_000


def exponents_within(limits: Schema) -> list[str]:
    """Regexes for those exponents with which every positive mantissa is within the limits."""
    if any(type(limit) not in (int, float) for limit in limits.values()):
        return []
    lowest = max(limits.get("minimum", -math.inf), limits.get("exclusiveMinimum", -math.inf))
    highest = min(limits.get("maximum", math.inf), limits.get("exclusiveMaximum", math.inf))
    exponents = []
    if lowest <= 0 and highest >= 1:
        exponents.append("-0?[1-9][0-9]?")
    if lowest < 1 and highest == math.inf:
        exponents.append(r"\+?[0-9]{1,2}")
    return [] if "multipleOf" in limits else exponents


def nullable_choices(schema: Schema) -> list[str] | None:
    """The strings of an enum that has null too."""
    choices = schema.get("enum")
    if not isinstance(choices, list) or None not in choices:
        return None
    if schema.get("type") not in (None, ["string", "null"], ["null", "string"]):
        return None
    strings = [choice for choice in choices if choice is not None]
    return string_choices({**schema, "type": "string", "enum": strings})


def length_as_repeats(limits: Schema) -> str:
    """A regex's count of characters, if a string's limits are only on its length."""
    fewest, most = limits.get("minLength", 0), limits.get("maxLength")
    if limits.keys() - {"minLength", "maxLength"} or not are_counts(fewest, most):
        return ""
    return f"{{{fewest},{'' if most is None else most}}}"


def are_counts(fewest: Any, most: Any) -> bool:
    counts = [fewest] if most is None else [fewest, most]
    in_range = all(type(count) is int and 0 <= count < _LARGEST_COUNT for count in counts)
    return in_range and counts == sorted(counts)


def string_choices(schema: Any) -> list[str] | None:
    """The strings of an enum or a const, if that is all that the schema says."""
    if not isinstance(schema, Mapping) or schema.get("type", "string") != "string":
        return None
    if RESTRICTING & schema.keys() - {"type"} not in ({"enum"}, {"const"}):
        return None
    choices = [schema["const"]] if "const" in schema else schema["enum"]
    is_strings = isinstance(choices, list) and all(isinstance(each, str) for each in choices)
    return choices if is_strings and choices else None


def is_plain_object(schema: Schema) -> bool:
    return not (COMBINING | INTRICATE) & schema.keys()


def parts_of(schema: Schema) -> tuple[dict[str, Any], list[str], Any]:
    """Its properties, the required keys, and the schema of other keys. Nonsense counts as none."""
    properties, required = schema.get("properties"), schema.get("required")
    properties = dict(properties) if isinstance(properties, Mapping) else {}
    required = required if isinstance(required, list) else []
    listed = {key for key in required if isinstance(key, str)}
    in_order = [key for key in properties if key in listed] + sorted(listed - properties.keys())
    return properties, in_order, schema.get("additionalProperties", True)
