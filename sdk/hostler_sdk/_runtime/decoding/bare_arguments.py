"""The grammar of arguments that are written one by one: between tags, or as Python's keywords."""

from hostler_sdk._runtime.decoding.lark import Rules, either, literal, regex
from hostler_sdk._runtime.decoding.scalars import bare_string
from hostler_sdk._runtime.decoding.schemas import SchemaRules
from hostler_sdk._runtime.decoding.shapes import Schemas, Shape, types_in
from hostler_sdk._runtime.parsing.formats import Tags
from hostler_sdk._runtime.parsing.markers import KEY
from hostler_sdk._runtime.parsing.schema_types import JSON_TYPES

# A keyword argument's string, whose own quotes need no escape unless a comma or bracket follows.
_LAX_STRING = r"Q([^Q\\]|\\.|(Q\s*)+([^,)Q\\\s]|\\.))*(Q\s*)+"
_LAX_STRINGS = "|".join(_LAX_STRING.replace("Q", quote) for quote in "\"'")
_NULL_WORDS = ["null", "None"]


def keyword_arguments(rules: Rules, values: SchemaRules, arguments: Shape) -> str:
    def member(key: str, schemas: Schemas) -> str:
        shapes = values.shapes.of(schemas)
        is_limited = any(shape.lists or values.string_limits(shape) for shape in shapes)
        if types_in(shapes) == {"string"} and not is_limited:
            return f'{key} "=" {rules.terminal(regex(_LAX_STRINGS))}'
        return f'{key} "=" {values.some_value(schemas)}'

    members = values.members(arguments, member, values.punctuation(","), bare=True)
    return f"{values.punctuation('(')} {members} {values.punctuation(')')}"


def tagged_arguments(rules: Rules, values: SchemaRules, arguments: Shape, tags: Tags) -> str:
    def member(key: str, schemas: Schemas) -> str:
        shapes = values.shapes.of(schemas) or [Shape(())]
        types, alternatives = types_in(shapes), []
        if "string" in types:
            # Unless its marker tells a string from the rest, the rest is written as a string too.
            others = frozenset() if tags.before_other else types - {"string"}
            strings = [shape for shape in shapes if "string" in shape.types]
            text = _text(rules, tags, strings, others, strict=values.strict)
            alternatives.append(f"{rules.marker(tags.before_string, {KEY: key})} {text}")
        if types != {"string"} and (tags.before_other or not alternatives):
            markers = tags.before_other or [tags.before_string]
            marker = either(rules.marker(each, {KEY: key}) for each in markers)
            value = values.some_value((*schemas, {"type": sorted(JSON_TYPES - {"string"})}))
            alternatives.append(f"{marker} {rules.space} {value} {rules.marker(tags.value_end)}")
        return either(alternatives)

    return values.members(arguments, member, "", bare=True)


def _text(
    rules: Rules, tags: Tags, strings: list[Shape], others: frozenset[str], *, strict: bool
) -> str:
    """One of the strings, or a value of one of the other types, and the tag that ends it."""
    end = tags.value_end.strip()
    if others - {"null"}:
        return rules.text_until(end)
    words = [each for shape in strings if shape.lists for each in shape.choices("string")]
    words += _NULL_WORDS if others else []
    # Only the template's own white space: any other would be part of the value.
    before, after = (f"{literal(space)}?" if space else "" for space in tags.spaces_around_value)
    if not (unlisted := [shape for shape in strings if not shape.lists]):
        return " ".join([before, rules.one_of(words), after, *rules.symbols(end)])
    terminals = [bare_string(shape) if strict else "" for shape in unlisted]
    if not all(terminals):
        return rules.text_until(end)
    options = either([*terminals, *map(literal, words)])
    return rules.text_until(end, f"({before.rstrip('?')} {options} {after.rstrip('?')})")
