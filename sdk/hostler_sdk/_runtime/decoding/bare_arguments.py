"""The grammar of arguments that are written one by one: between tags, or as Python's keywords."""

from collections.abc import Mapping
from typing import Any

from hostler_sdk._runtime.decoding.keywords import RESTRICTING, Schema, string_choices
from hostler_sdk._runtime.decoding.lark import ANY_TEXT, Rules, either, literal, regex
from hostler_sdk._runtime.decoding.schemas import SchemaRules, TooIntricateError
from hostler_sdk._runtime.parsing.formats import Tags
from hostler_sdk._runtime.parsing.markers import KEY
from hostler_sdk._runtime.parsing.schema_types import top_level, types_of

# A keyword argument's string, whose own quotes need no escape unless a comma or bracket follows.
_LAX_STRING = r"Q([^Q\\]|\\.|(Q\s*)+([^,)Q\\\s]|\\.))*(Q\s*)+"
_LAX_STRINGS = "|".join(_LAX_STRING.replace("Q", quote) for quote in "\"'")
# Counting characters while looking out for the closing tag soon takes all of llguidance's fuel.
_LONGEST_BARE_COUNT = 64
_DAY = "((0[1-9]|1[0-2])-(0[1-9]|[12][0-9])|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]+)?(Z|[+-]{_CLOCK})"
_FORMATS = {
    "date": f"[0-9]{{4}}-{_DAY}",
    "time": _TIME,
    "date-time": f"[0-9]{{4}}-{_DAY}T{_TIME}",
    "uuid": "-".join(f"[0-9a-fA-F]{{{digits}}}" for digits in (8, 4, 4, 4, 12)),
}


def keyword_arguments(
    rules: Rules, values: SchemaRules, schema: Schema, root: Schema, *, strict: bool
) -> str:
    def member(key: str, value: Any) -> str:
        is_free_text = types_of(value, root) == {"string"} and string_choices(value) is None
        if is_free_text and not (strict and _string_limits(value)):
            return f'{key} "=" {rules.terminal(regex(_LAX_STRINGS))}'
        return f'{key} "=" {values.value(value)}'

    members = values.members(schema, member, values.punctuation(","), bare=True)
    return f"{values.punctuation('(')} {members} {values.punctuation(')')}"


def tagged_arguments(
    rules: Rules, values: SchemaRules, tags: Tags, schema: Schema, root: Schema, *, strict: bool
) -> str:
    end = tags.value_end.strip()

    def member(key: str, value: Any) -> str:
        types, alternatives = types_of(value, root), []
        as_string = rules.marker(tags.before_string, {KEY: key})
        if (choices := string_choices(value)) is not None:
            chosen = rules.one_of(choices)
            # Only the template's own white space: any other would be part of the value.
            spaces = tags.spaces_around_value
            before, after = (f"{literal(space)}?" if space else "" for space in spaces)
            return " ".join([as_string, before, chosen, after, *rules.symbols(end)])
        if strict and not tags.before_other and _is_ambiguous(value, types):
            raise TooIntricateError
        if not types or "string" in types:
            within = _bare_string(tags, value, root) if strict else ""
            alternatives.append(f"{as_string} {rules.text_until(end, within)}")
        # Unless its marker tells a string from the rest, free text covers the rest too.
        if types != {"string"} and (tags.before_other or not alternatives or strict):
            markers = tags.before_other or [tags.before_string]
            as_other = either(rules.marker(marker, {KEY: key}) for marker in markers)
            alternatives.append(
                f"{as_other} {rules.space} {values.value(value)} {rules.marker(end)}"
            )
        return either(alternatives)

    return values.members(schema, member, "", bare=True)


def _is_ambiguous(schema: Any, types: frozenset[str]) -> bool:
    """Whether a bare string could be read back as another type, and then break the schema."""
    keywords = RESTRICTING & schema.keys() if isinstance(schema, Mapping) else set()
    if keywords <= {"type"}:
        return False
    return not types or ("string" in types and bool(types - {"string", "null"}))


def _string_limits(schema: Any) -> set[str]:
    keywords = schema.keys() if isinstance(schema, Mapping) else set()
    limiting = {"minLength", "maxLength", "pattern", "format", "enum", "const"}
    return set(keywords & (limiting | {"$ref", "anyOf", "oneOf", "allOf"}))


def _bare_string(tags: Tags, schema: Any, root: Schema) -> str:
    """A terminal for a strict string with the template's white space around it; or nothing."""
    options = _string_options(schema, root)
    if not all(map(_string_limits, options)) or not options:
        return ""
    before, after = (literal(space) if space else "" for space in tags.spaces_around_value)
    return f"({before} {either(map(_string_terminal, options))} {after})"


def _string_options(schema: Any, root: Schema, depth: int = 0) -> list[Any]:
    """The alternatives of a schema that a string can meet."""
    if not isinstance(schema, Mapping) or not {"$ref", "anyOf", "oneOf", "allOf"} & schema.keys():
        return [schema] if "string" in (types_of(schema, root) or {"string"}) else []
    if depth > 3 or _string_limits(schema) not in ({"$ref"}, {"anyOf"}):
        raise TooIntricateError
    branches = schema.get("anyOf") or [top_level({**root, "$ref": schema["$ref"]})]
    return [each for branch in branches for each in _string_options(branch, root, depth + 1)]


def _string_terminal(schema: Schema) -> str:
    has_unknown_format = "format" in schema and schema["format"] not in _FORMATS
    longest = max(schema.get("minLength", 0), schema.get("maxLength", 0))
    if has_unknown_format or longest > _LONGEST_BARE_COUNT:
        raise TooIntricateError
    conditions = [regex(f"(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})")]
    if "enum" in schema or "const" in schema:
        choices = [schema["const"]] if "const" in schema else schema["enum"]
        conditions.append(either(literal(each) for each in choices if isinstance(each, str)))
    if "format" in schema:
        conditions.append(regex(_FORMATS[schema["format"]]))
    if pattern := schema.get("pattern"):
        inner = pattern.removeprefix("^").removesuffix("$")
        start = "" if pattern.startswith("^") else ANY_TEXT
        end = "" if pattern.endswith("$") else ANY_TEXT
        conditions.append(f"({start} {regex(f'({inner})')} {end})")
    return "(" + " & ".join(conditions) + ")"
