"""A JSON Schema as grammar rules that leave a model free to write what it means.

llguidance's own rules fix the order of an object's keys. A model that writes them in another order
then loses those that it has passed. So objects, and what holds them, are built here, and llguidance
gets the scalars.
"""

import functools
import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from llguidance import LLMatcher

from hostler_sdk._runtime.decoding.keywords import (
    COMBINING,
    INTRICATE,
    KEYWORDS_OF_TYPE,
    RESTRICTING,
    Schema,
    are_counts,
    exponents_within,
    length_as_repeats,
    nullable_choices,
    parts_of,
    string_choices,
)
from hostler_sdk._runtime.decoding.lark import SPACE, Rules, either, literal, regex
from hostler_sdk._runtime.parsing.formats import Notation
from hostler_sdk._runtime.parsing.schema_types import JSON_TYPES, resolve, types_of

# With free white space a model can pad an answer for ever. A fixed layout also forces more tokens.
_OPTIONS = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    "json_allow_general_unicode_escapes": True,
}
_BITS = 64  # of a rule's parameter, in which an object keeps the keys that it has had
_DEEPEST = 64
_HEX = "[0-9a-fA-F]"
_ESCAPE = rf'\\["\\/bfnrt]|\\u([0-9a-cA-CefEF]{_HEX}|[dD][0-7]){_HEX}{{2}}'
_PAIR = rf"\\u[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}}"
_JSON_CHARACTER = rf'([^"\\\x00-\x1f]|{_ESCAPE}|{_PAIR})'
_JSON_STRING = f'"{_JSON_CHARACTER}*"'
_PYTHON_STRING = r"'([^'\\]|\\.)*'"
_BARE_WORD = r"""[^\s"'<>=:,(){}\[\]]+"""
_BARE_KEY = f"{_BARE_WORD}( {_BARE_WORD})*"
_MANTISSA = r"[1-9](\.[0-9]{1,14})?[eE]"  # with more digits, 9.99...e-1 would round up to 1
_MOST_KEYS = 500  # of one object: llguidance follows at most 2,000 alternatives at once


class TooIntricateError(Exception):
    """These rules could not enforce the schema in full."""


def json_rule(schema: Any) -> str:
    """llguidance's own rule."""
    schema = schema if isinstance(schema, dict) else {"allOf": [schema]}
    return "%json " + json.dumps(schema | {"x-guidance": _OPTIONS})


@functools.lru_cache(maxsize=256)
def _short_rule_problem(rule: str) -> str:
    return rule_problem(rule)


def rule_problem(rule: str) -> str:
    try:
        grammar = LLMatcher.grammar_from_json_schema(rule.removeprefix("%json "))
    except ValueError as error:  # JSON that Python reads and llguidance does not, such as 1e999
        return str(error)[:400]
    return grammar_problem(grammar)


def grammar_problem(grammar: str) -> str:
    return " ".join(LLMatcher.validate_grammar(grammar).split())[:400]


def spellings_of(text: str) -> str:
    """A regex for a JSON string with this value, with or without its optional escapes."""

    def spell(character: str) -> str:
        plain = re.sub(r"\W", _hex_escape, json.dumps(character, ensure_ascii=False)[1:-1])
        if character.isascii():
            return r"\\?/" if character == "/" else plain
        escaped = json.dumps(character)[1:-1].replace("\\", "\\\\")
        either_case = re.sub("[a-f]", lambda found: f"[{found[0]}{found[0].upper()}]", escaped)
        return f"({plain}|{either_case})"

    return '"' + "".join(map(spell, text)) + '"'


def _hex_escape(found: re.Match[str]) -> str:
    return f"\\x{{{ord(found[0]):x}}}"


class SchemaRules:
    """With `strict`, what cannot be enforced raises. Otherwise it is left to the model.

    With `for_answer`, the layout is fixed and required keys keep their order, since nothing is lost
    by that. With `takes_json` off, the model does not write JSON's strings, so llguidance's rules
    for them are of no use.
    """

    def __init__(
        self,
        rules: Rules,
        root: Schema,
        notation: Notation,
        *,
        strict: bool,
        for_answer: bool = False,
        takes_json: bool = True,
    ) -> None:
        self._rules, self._root, self._notation = rules, root, notation
        self._strict, self._for_answer = strict, for_answer
        self._takes_json = takes_json
        self._references: dict[str, str] = {}
        self._any_value = ""
        self._depth = 0

    # Values.

    def value(self, schema: Any) -> str:
        self._depth += 1
        try:
            if self._depth > _DEEPEST:
                return self._give_up(None)
            return self._value(schema)
        finally:
            self._depth -= 1

    def _value(self, schema: Any) -> str:
        if not isinstance(schema, Mapping):
            return self._give_up(schema) if schema is False else self.any_value()
        if schema.get("nullable") is True and not self._strict:  # OpenAPI's way to allow null
            return either([self.value({**schema, "nullable": False}), self._of_type("null", {})])
        keywords = RESTRICTING & schema.keys()
        if keywords & COMBINING:
            return self._combination(schema, keywords)
        if keywords & INTRICATE:
            return self._give_up(schema)
        if not keywords:
            return self.any_value()
        types = types_of(schema, self._root) or JSON_TYPES
        return self._rules.rule(either(self._of_type(each, schema) for each in sorted(types)))

    def _combination(self, schema: Schema, keywords: set[str]) -> str:
        if (choices := string_choices(schema)) is not None:
            return self._one_of(choices)
        if (choices := nullable_choices(schema)) is not None:
            return either([self._one_of(choices), self._of_type("null", {})])
        keyword = min(keywords & COMBINING)
        operand = schema[keyword]
        if self._strict and len(keywords) > 1:
            return self._give_up(schema)
        if keyword == "$ref":
            return self._reference(operand)
        if isinstance(operand, list) and operand and keyword.endswith("Of"):
            # The branches of a oneOf may overlap, and then it allows less than an anyOf.
            is_union = keyword == "anyOf" or (keyword == "oneOf" and not self._strict)
            if is_union or len(operand) == 1:
                return self._rules.rule(either(map(self.value, operand)))
        scalars = types_of(schema, self._root) - {"object", "array"}
        # llguidance spells a value as JSON, which other notations share only for numbers.
        is_spelled_as_json = self._notation.is_json or scalars <= {"integer", "number"}
        if keyword in ("enum", "const") and scalars and is_spelled_as_json:
            return self._scalar({keyword: operand}) or self._give_up(schema)
        return self._give_up(schema)

    def _reference(self, reference: Any) -> str:
        target = resolve(reference, self._root)
        if target is None or (
            types_of(target, self._root) == frozenset() and "$ref" in str(target)
        ):
            return self._give_up(None)  # perhaps a loop of references, which has no value at all
        if reference not in self._references:
            name = self._references[reference] = self._rules.new_name()
            self._rules.define(name, self.value(target))
        return self._references[reference]

    def _give_up(self, schema: Any) -> str:
        """llguidance's rule for a strict schema, and otherwise any value of its type."""
        if not self._strict:
            types = sorted(types_of(schema, self._root))
            return (
                self.value({"type": types})
                if types and self._depth < _DEEPEST
                else self.any_value()
            )
        # A reference needs the whole schema.
        if schema is None or not self._takes_json or '"$ref"' in json.dumps(schema):
            raise TooIntricateError
        return self._rules.rule(json_rule(schema))

    def any_value(self) -> str:
        if not self._any_value:
            self._any_value = self._rules.new_name()
            alternatives = [self._of_type(each, {}) for each in sorted(JSON_TYPES - {"integer"})]
            self._rules.define(self._any_value, either(alternatives))
        return self._any_value

    def _of_type(self, kind: str, schema: Schema) -> str:
        if kind == "object":
            return self.object(schema)
        if kind == "array":
            return self._array(schema)
        if kind == "string":
            return self._string(schema)
        if kind in ("integer", "number"):
            return self._number(kind, schema)
        words = {"boolean": ["true", "false", "True", "False"], "null": ["null", "None"]}[kind]
        is_json = self._notation.is_json
        return either(literal(word) for word in words if word.islower() or not is_json)

    def _number(self, kind: str, schema: Schema) -> str:
        limits = {key: schema[key] for key in KEYWORDS_OF_TYPE["number"] & schema.keys()}
        # Within bounds llguidance allows no exponent, and so would turn 1e-5 into 1.
        if kind == "number" and not self._strict:
            limits = {}
        rule = self._scalar({"type": kind, **limits}) or self._scalar({"type": kind})
        exponents = exponents_within(limits) if kind == "number" and limits else []
        return either(
            [rule, *(self._rules.terminal(regex(_MANTISSA + each)) for each in exponents)]
        )

    def _scalar(self, schema: Schema) -> str:
        """llguidance's rule, or nothing if it has none and the schema is not strict."""
        rule = json_rule(schema)
        if (_short_rule_problem if len(rule) < 1000 else rule_problem)(rule):
            if self._strict:
                raise TooIntricateError
            return ""
        return self._rules.rule(rule)

    # Strings.

    def _string(self, schema: Schema) -> str:
        limits = {key: schema[key] for key in KEYWORDS_OF_TYPE["string"] & schema.keys()}
        if not self._strict:
            # Under these llguidance rules out most escapes, and much that a tool would take.
            limits = {key: limits[key] for key in limits.keys() - {"pattern", "format"}}
        elif limits and not self._takes_json:
            raise TooIntricateError
        quote, rules = self._notation.quote, self._rules
        if limits and (self._strict or self._notation.is_json):
            if repeats := length_as_repeats(limits):  # llguidance's own rule lacks the escape \/
                return rules.terminal(regex(f'"{_JSON_CHARACTER}{repeats}"'))
            if rule := self._scalar({"type": "string", **limits}):
                return rule
        if quote:
            return rules.rule(" ".join([*rules.symbols(quote), rules.text_until(quote)]))
        pattern = f"{_JSON_STRING}|{_PYTHON_STRING}" if self._notation.python else _JSON_STRING
        return rules.terminal(regex(pattern))

    def _one_of(self, choices: list[str]) -> str:
        quote, rules = self._notation.quote, self._rules
        if quote:
            return " ".join([*rules.symbols(quote), rules.one_of(choices), *rules.symbols(quote)])
        return rules.terminal(either(map(self._string_literal, choices)))

    def _string_literal(self, text: str) -> str:
        as_json = spellings_of(text)
        is_plain = as_json == json.dumps(text)
        as_json = literal(as_json) if is_plain else self._rules.terminal(regex(as_json))
        return either([as_json, literal(repr(text))]) if self._notation.python else as_json

    # Arrays and objects.

    def punctuation(self, sign: str) -> str:
        if self._for_answer:
            return literal(f"{sign} " if sign in ",:" else sign)
        escaped = f"\\{sign}" if sign in "{}[]()" else sign
        pattern = f"{SPACE}?{escaped}" if sign in "}])" else f"{escaped}{SPACE}?"
        return self._rules.terminal(regex(pattern))

    def _array(self, schema: Schema) -> str:
        items = schema.get("items")
        fewest, most = schema.get("minItems", 0), schema.get("maxItems")
        if not are_counts(fewest, most) or items is False or isinstance(items, list):
            return self._give_up({**schema, "type": "array"} if self._strict else {"type": "array"})
        item, comma = self.value(items), self.punctuation(",")
        repeats = f"{{{max(0, fewest - 1)},{'' if most is None else most - 1}}}"
        content = item if most == 1 else f"{item} ({comma} {item}){repeats}"
        content = "" if most == 0 else content if fewest else f"({content})?"
        return self._rules.rule(f"{self.punctuation('[')} {content} {self.punctuation(']')}")

    def object(self, schema: Schema) -> str:
        colon = self.punctuation(":")

        def member(key: str, value: Any) -> str:
            return f"{key} {colon} {self.value(value)}"

        members = self.members(
            schema, member, self.punctuation(","), bare=bool(self._notation.quote)
        )
        return self._rules.rule(f"{self.punctuation('{')} {members} {self.punctuation('}')}")

    def members(
        self, schema: Schema, member: Callable[[str, Any], str], separator: str, *, bare: bool
    ) -> str:
        """All of an object's members: in any order, each once, and with every required one.

        `member` gives the symbols for a key's symbol and a value's schema.
        """
        properties, required, others = parts_of(schema)
        has_too_many = len(properties.keys() | required) > _MOST_KEYS
        if self._strict and (has_too_many or len(required) > _BITS):
            raise TooIntricateError
        if has_too_many:
            properties, required, others = {}, [], True
        rules, spell = self._rules, literal if bare else self._string_literal
        some, more = rules.new_name(), rules.new_name()
        alternatives = []
        # The two rules carry a bit for each key that has been written. The required keys have the
        # first bits, and keys beyond the last bit may come twice.
        for bit, key in enumerate(dict.fromkeys([*required, *properties])):
            symbols = member(spell(key), properties.get(key, others))
            condition = f"bit_clear({bit})"
            if self._for_answer and 0 < bit < len(required):
                condition = f"and({condition}, bit_set({bit - 1}))"
            has_bit = f"{symbols} {more}::set_bit({bit}) %if {condition}"
            alternatives.append(has_bit if bit < _BITS else f"{symbols} {more}::_")
        declared = len(alternatives)
        if others is not False:
            other_key = self._other_key([*properties, *required], bare=bare)
            alternatives.append(f"{member(other_key, others)} {more}::_")
        if not alternatives:
            return ""

        go_on, stop = f"{separator} {some}::_", '""'
        if others is False and declared <= _BITS:  # no comma after the last that there can be
            go_on += f" %if not(is_ones([0:{declared}]))"
        if required:
            stop += f" %if is_ones([0:{min(len(required), _BITS)}])"
        rules.define(f"{some}::_", "\n  | ".join(alternatives))
        rules.define(f"{more}::_", f"{go_on}\n  | {stop}")
        whole = rules.rule(f"{some}::0x0")
        return whole if required else f"{whole}?"

    def _other_key(self, declared: list[str], *, bare: bool) -> str:
        """Not a declared one, or that could be written again with a value of any kind."""
        if self._notation.quote and not declared:  # a key of any kind can be quoted
            return either([self._rules.terminal(regex(_BARE_KEY)), self._string({})])
        if bare:
            anything, taken = regex(_BARE_KEY), [literal(key) for key in declared]
        else:
            python = f"|{_PYTHON_STRING}" if self._notation.python else ""
            anything = regex(_JSON_STRING + python)
            taken = [regex(spellings_of(key)) for key in declared]
            taken += [literal(repr(key)) for key in declared if self._notation.python]
            if declared:
                taken.append(regex(rf'".*\\u00[2-7]{_HEX}.*'))
        return self._rules.terminal(f"{anything} & ~{either(taken)}" if taken else anything)
