"""A JSON Schema as grammar rules that leave a model free to write what it means.

A mask that rules out a legal value does not fail: it makes the model write another. So these rules
allow every value that the schema does, with one exception: keys that it does not name. Where they
cannot be exact they allow more, and the supervisor checks the finished answer.
"""

import json
import math
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Mapping
from decimal import Decimal
from typing import Any

from hostler_sdk._runtime.decoding import scalars
from hostler_sdk._runtime.decoding.lark import SPACE, Rules, either, literal, regex
from hostler_sdk._runtime.decoding.members import MOST_REMEMBERED, members
from hostler_sdk._runtime.decoding.shapes import Schema, Schemas, Shape, Shapes, UnenforceableError
from hostler_sdk._runtime.parsing.formats import Notation

Member = Callable[[str, Schemas], str]  # the symbols for a key's symbol and its value's schemas
_PYTHON_STRING = r"'([^'\\]|\\.)*'"
_BARE_WORD = r"""[^\s"'<>=:,(){}\[\]]+"""
_BARE_KEY = f"{_BARE_WORD}( {_BARE_WORD})*"
# With these, a schema may want keys that its `properties` lack.
_NAMING_KEYS = ("then", "else", "dependentSchemas", "dependentRequired", "dependencies")
_ANNOTATIONS = {"title", "description", "default"}
_MOST_CONTAINERS = 5_000  # compiling recurses through them, and a stack overflow ends the process


class SchemaRules:
    """Unless `strict`, a string's pattern and format and a fraction's bounds are left to the model.

    With `for_answer`, the layout is fixed and required keys keep their order, since nothing is lost
    by that: with free white space a model can pad an answer, and fewer tokens are forced.
    """

    def __init__(
        self,
        rules: Rules,
        root: Schema,
        notation: Notation,
        *,
        strict: bool,
        for_answer: bool = False,
    ) -> None:
        self.shapes, self.strict = Shapes(root, strict=strict), strict
        self._rules, self._notation, self._for_answer = rules, notation, for_answer
        # Objects and arrays get a name at once and their rule later, so that they may recur.
        self._names: dict[tuple[Any, ...], tuple[str, Shape]] = {}  # the shape keeps its ids taken
        self._by_references: dict[tuple[str, ...], str] = {}
        self._containers = 0
        self._undefined: deque[tuple[str, Callable[[], str]]] = deque()

    def define_containers(self) -> None:
        """Call it last."""
        while self._undefined:
            name, body = self._undefined.popleft()
            self._rules.define(name, body())

    # Values.

    def value(self, schemas: Schemas) -> str:
        """Empty if the schemas allow none."""
        references = tuple(map(_bare_reference, schemas))
        if not all(references):
            return self.one_of_shapes(self.shapes.of(schemas))
        if references not in self._by_references:
            self._by_references[references] = self.one_of_shapes(self.shapes.of(schemas))
        return self._by_references[references]

    def one_of_shapes(self, shapes: list[Shape]) -> str:
        objects = [shape for shape in shapes if "object" in shape.types]
        keys = frozenset(key for shape in objects if len(objects) > 1 for key in shape.keys)
        alternatives = [each for shape in shapes for each in self._values(shape, keys) if each]
        return self._rules.rule(either(alternatives)) if alternatives else ""

    def some_value(self, schemas: Schemas) -> str:
        return self.value(schemas) or self.value(())

    def _values(self, shape: Shape, keys_in_union: frozenset[str]) -> Iterator[str]:
        for kind in sorted(shape.types):
            if shape.lists:
                yield from self._listed(kind, shape.choices(kind))
            elif kind == "object":
                yield self._container(kind, shape, keys_in_union)
            elif kind == "array":
                yield self._container(kind, shape)
            elif kind == "string":
                yield self._string(shape)
            elif kind in ("boolean", "null"):
                yield from self._listed(kind, [None] if kind == "null" else [True, False])
            elif kind == "number" or "number" not in shape.types:
                is_held = self.strict or kind == "integer"
                yield scalars.number(self._rules, kind, shape if is_held else Shape(()))

    def _listed(self, kind: str, choices: list[Any]) -> Iterator[str]:
        if kind == "string":
            yield self._one_of(choices) if choices else ""
        elif kind in ("integer", "number"):
            finite = (each for each in choices if isinstance(each, int) or math.isfinite(each))
            yield self._rules.one_of([scalars.plain_number(Decimal(str(n))) for n in finite])
        elif kind in ("boolean", "null"):
            spellings = [json.dumps] if self._notation.is_json else [json.dumps, repr]
            yield from (literal(spell(each)) for each in choices for spell in spellings)
        else:
            yield from (self._container(kind, Shape((_schema_of(each),))) for each in choices)

    # Strings.

    def string_limits(self, shape: Shape) -> list[Schema]:
        content = scalars.content_limits(shape) if self.strict else ()
        lengths = scalars.length_limits(shape) if self.strict or self._notation.is_json else []
        return [*lengths, *content]

    def _string(self, shape: Shape) -> str:
        quote, rules = self._notation.quote, self._rules
        if quote:
            within = scalars.bare_string(shape) if self.strict else ""
            return rules.rule(" ".join([*rules.symbols(quote), rules.text_until(quote, within)]))
        if (rule := scalars.limited(rules, "string", self.string_limits(shape))) is not None:
            return rule
        python = f"|{_PYTHON_STRING}" if self._notation.python else ""
        return rules.terminal(regex(scalars.JSON_STRING + python))

    def _one_of(self, choices: Collection[str]) -> str:
        quote, rules = self._notation.quote, self._rules
        if quote:
            return " ".join([*rules.symbols(quote), rules.one_of(choices), *rules.symbols(quote)])
        return rules.one_of(self._quoted(choices))

    def _quoted(self, texts: Collection[str]) -> list[str]:
        as_json = list(map(scalars.plain_string, texts))
        return [*as_json, *map(repr, texts)] if self._notation.python else as_json

    # Arrays and objects.

    def punctuation(self, sign: str) -> str:
        if self._for_answer:
            return literal(f"{sign} " if sign in ",:" else sign)
        escaped = f"\\{sign}" if sign in "{}[]()" else sign
        pattern = f"{SPACE}?{escaped}" if sign in "}])" else f"{escaped}{SPACE}?"
        return self._rules.terminal(regex(pattern))

    def _container(self, kind: str, shape: Shape, keys: frozenset[str] = frozenset()) -> str:
        # Without the parts that only refer to others, so that all references share one rule.
        restricting = (part for part in shape.parts if part.keys() - _ANNOTATIONS - {"$ref"})
        identity = kind, keys, *map(id, restricting)
        if identity not in self._names:
            self._count_containers(1)
            name = self._rules.new_name()
            self._names[identity] = name, shape
            self._undefined.append(
                (name, lambda: self._array(shape) if kind == "array" else self._object(shape, keys))
            )
        return self._names[identity][0]

    def _count_containers(self, more: int) -> None:
        self._containers += more
        if self._containers > _MOST_CONTAINERS:
            what = "objects, arrays and places in tuples"
            raise UnenforceableError(f"it has over {_MOST_CONTAINERS} {what}.")

    def _array(self, shape: Shape) -> str:
        fewest, most = shape.counts("Items")
        places = shape.items()
        self._count_containers(len(places) - 1)
        items = list(map(self.value, places))
        if "" in items:
            most = min(items.index(""), len(items) if most is None else most)
        fewest = fewest if most is None else min(fewest, most)
        # The first item has no comma before it, so it is never among those that repeat.
        *placed, last = items if len(items) > 1 else items * 2
        placed, comma, rest = placed[:most], self.punctuation(","), ""
        if most is None or most > len(placed):
            upper = "" if most is None else most - len(placed)
            rest = f"({comma} {last}){{{max(0, fewest - len(placed))},{upper}}}"
        for place in reversed(range(len(placed))):
            whole = self._rules.rule(f"{comma if place else ''} {placed[place]} {rest}")
            rest = whole if place < fewest else f"{whole}?"
        return f"{self.punctuation('[')} {rest} {self.punctuation(']')}"

    def _object(self, shape: Shape, keys_in_union: frozenset[str]) -> str:
        def member(key: str, schemas: Schemas) -> str:
            return f"{key} {self.punctuation(':')} {self.some_value(schemas)}"

        comma, bare = self.punctuation(","), bool(self._notation.quote)
        content = self.members(shape, member, comma, bare=bare, keys_in_union=keys_in_union)
        return f"{self.punctuation('{')} {content} {self.punctuation('}')}"

    def members(
        self,
        shape: Shape,
        member: Member,
        separator: str,
        *,
        bare: bool,
        keys_in_union: frozenset[str] = frozenset(),
    ) -> str:
        """`keys_in_union` are named by any of the alternatives that this shape is among."""
        self.shapes.spend(len(shape.keys) * len(shape.parts) + len(keys_in_union) // 8)

        def named(keys: Collection[str], schemas: Schemas) -> str:
            return member(self._rules.one_of(keys if bare else self._quoted(keys)), schemas)

        listed = self._listed_keys(shape)
        required = [key for key in shape.keys if key in shape.required]
        optional = [
            key for key in dict.fromkeys([*shape.keys, *listed]) if key not in shape.required
        ]
        optional = [key for key in optional if not self._forbids(shape.member(key))]
        # llguidance follows only so many rules at once, so keys with the same schemas share one.
        alike = defaultdict(list)
        for key in optional[MOST_REMEMBERED:]:
            alike[json.dumps(shape.member(key))].append(key)
        repeating = [named(keys, shape.member(keys[0])) for keys in alike.values()]
        repeating += self._matching_members(shape, member, bare=bare)
        fewest, most = shape.counts("Properties")
        if not listed and not self._forbids(others := shape.member(None)):
            if _asks_for_other_keys(shape):
                repeating.append(member(self._other_key(shape, bare=bare), others))
            elif foreign := sorted(keys_in_union.difference(shape.keys)):
                repeating.append(named(foreign, others))
                if most is None and not shape.each("patternProperties"):
                    most = len(keys_in_union)  # or they could repeat for ever
        # Where another rule can take a required key, one that came early would end up under that.
        is_shadowed = (
            keys_in_union or shape.each("patternProperties") or shape.each("propertyNames")
        )
        return members(
            self._rules,
            required=[named([key], shape.member(key)) for key in required],
            optional=[named([key], shape.member(key)) for key in optional[:MOST_REMEMBERED]],
            repeating=repeating,
            separator=separator,
            counts=(fewest, most),
            ordered=self._for_answer and not is_shadowed,
        )

    def _listed_keys(self, shape: Shape) -> list[str]:
        """All that it may have, if `propertyNames` lists them."""
        names = self.shapes.of(tuple(shape.each("propertyNames", Mapping)))
        if not all(each.lists for each in names):
            return []
        return [key for each in names for key in each.choices("string")]

    def _forbids(self, schemas: Schemas) -> bool:
        if self.strict:
            return not self.value(schemas)
        return any(each is False for each in schemas)

    def _matching_members(self, shape: Shape, member: Member, *, bare: bool) -> Iterator[str]:
        for patterns in shape.each("patternProperties", Mapping):
            for pattern, schema in patterns.items():
                if schema is not False:
                    key = self._other_key(shape, {"pattern": pattern}, bare=bare)
                    yield member(key, (schema,))

    def _other_key(self, shape: Shape, *limits: Schema, bare: bool) -> str:
        """Where possible not a named one, or that could come again with a value of any kind."""
        rules, names = self._rules, (*shape.each("propertyNames", Mapping), *limits)
        if names and self.strict and self._notation.is_json:
            return self.value((*names, {"type": "string"})) or self._string(Shape(()))
        if self._notation.quote and not shape.keys:  # a key of any kind can be quoted
            return either([rules.terminal(regex(_BARE_KEY)), self._string(Shape(()))])
        python = f"|{_PYTHON_STRING}" if self._notation.python else ""
        anything = regex(_BARE_KEY if bare else scalars.JSON_STRING + python)
        taken = list(map(literal, shape.keys if bare else self._quoted(shape.keys)))
        return rules.terminal(f"{anything} & ~{either(taken)}" if taken else anything)


def _bare_reference(schema: Any) -> str:
    """Empty unless that is all that the schema demands."""
    is_bare = isinstance(schema, Mapping) and schema.keys() - _ANNOTATIONS == {"$ref"}
    return str(schema["$ref"]) if is_bare else ""


def _asks_for_other_keys(shape: Shape) -> bool:
    """JSON Schema allows any key unless it is told not to. But a model that may invent keys goes
    on doing so, and pydantic, for one, never tells it."""
    names_none = not any(shape.each("properties", Mapping)) and not shape.each("patternProperties")
    asks = any(shape.each(keyword) for keyword in ("additionalProperties", *_NAMING_KEYS))
    return names_none or asks or shape.counts("Properties")[0] > len(shape.keys)


def _schema_of(container: Any) -> Schema:
    if isinstance(container, list):
        items = [{"const": item} for item in container]
        return {"prefixItems": items, "items": False, "minItems": len(items)}
    properties = {key: {"const": value} for key, value in container.items()}
    return {"properties": properties, "required": list(container), "additionalProperties": False}
