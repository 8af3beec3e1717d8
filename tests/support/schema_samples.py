"""Random JSON Schemas, each with a value that meets it, and the many ways to write that value."""

import json
import re
from decimal import Decimal

KEYS = ["a", "ab", "name", "größe", "x/y", "first name", 'q"', "items", "type", "青", "z9"]
TEXTS = ["", "a", "café", "a/b", "😀", 'say "hi"\n', "<b>&'", "\\n", "\t\x01\x7f", "1e5", ": 1.50"]
NUMBERS = [0, 1, -1, 7, 10, 150, 300, 2500, 10**6, 2**53 + 1, 2**63 - 1, -(10**20)]
NUMBERS += [0.5, -0.25, 1.05, 0.07, 99.99, 1e-05, -1e-05, 2.5e-12, 6.022e23, 1e300, 5e-324]
PATTERNED = [
    ({"pattern": "^[a-zé/]+$"}, "café/a"),
    ({"pattern": r"^\p{L}+ .$"}, "Größe 😀"),
    ({"pattern": r"\d{2}"}, 'x"12\n\x7f'),
    ({"pattern": "^a|b$"}, "ax"),
    ({"pattern": r"^\W$"}, "é"),
    ({"pattern": r"^(?!\.)[\w.]+@\w+\.org$", "format": "email"}, "a.b@c.org"),
    ({"format": "email"}, '"a b"@c.org'),
    ({"format": "uri"}, "https://example.org/a?b=c&d"),
    ({"format": "ipv6"}, "::ffff:10.0.0.1"),
    ({"format": "date"}, "2032-02-29"),
    ({"format": "date-time"}, "2016-12-31t23:59:60z"),
    ({"format": "uuid4"}, "anything"),
]


class Sampler:
    def __init__(self, rng):
        self.rng, self.definitions = rng, {}

    def tool(self):
        """An object's schema, and a value."""
        schema, value = self._object(2)
        return schema | {"$defs": self.definitions}, value

    def any(self, depth):
        kinds = [self._number, self._number, self._string, self._listed]
        if depth:
            kinds += [self._object, self._array, self._union, self._reference, self._both]
        return self.rng.choice(kinds)(depth - 1)

    def _some(self, **keywords):
        return {name: value for name, value in keywords.items() if self.rng.random() < 0.4}

    def _number(self, _):
        value = self.rng.choice(NUMBERS)
        below, above = [n for n in NUMBERS if n < value], [n for n in NUMBERS if n > value]
        pick = self.rng.choice
        schema = {"type": pick(["number", "integer" if isinstance(value, int) else "number"])}
        schema |= self._some(minimum=pick([*below, value]), maximum=pick([*above, value]))
        if below and above and self.rng.random() < 0.3:
            schema |= self._some(exclusiveMinimum=pick(below), exclusiveMaximum=pick(above))
        steps = [n for n in (0.01, 0.25, 1, 50) if abs(value) < 1e9 and not exact(value) % exact(n)]
        return schema | (self._some(multipleOf=pick(steps)) if steps else {}), value

    def _string(self, _):
        limits, value = self.rng.choice([*PATTERNED, *(({}, text) for text in TEXTS)])
        lengths = self._some(minLength=len(value), maxLength=len(value) + self.rng.choice([0, 90]))
        return {"type": "string", **limits, **lengths}, value

    def _listed(self, _):
        values = [*TEXTS, *NUMBERS, True, False, None, [1, "é"], {"a": 1.5}]
        first, *others = self.rng.sample(values, 4)
        return self.rng.choice([{"const": first}, {"enum": [*others, first]}, {}]), first

    def _array(self, depth):
        schemas, values = zip(*(self.any(depth) for _ in range(3)), strict=True)
        count = self.rng.randrange(4)
        layout = self.rng.choice(
            [
                {"items": {"anyOf": list(schemas)}},
                {"prefixItems": list(schemas[:2]), "items": schemas[2]},
                {"prefixItems": list(schemas), "items": False},
            ]
        )
        counts = self._some(minItems=self.rng.randint(0, count), maxItems=count)
        return {"type": "array", **layout, **counts}, list(values[:count])

    def _object(self, depth, keys=None):
        """The value has its required keys in the schema's order, and the others anywhere."""
        rng = self.rng
        members = {key: self.any(depth) for key in keys or rng.sample(KEYS, rng.randint(1, 4))}
        required = [key for key in members if rng.random() < 0.5]
        order = list(required)
        for key in members:
            if key not in required and rng.random() < 0.7:
                order.insert(rng.randint(0, len(order)), key)
        value = {key: members[key][1] for key in order}
        schema = {"type": "object", "properties": {key: members[key][0] for key in members}}
        schema["required"] = required
        if keys is None:
            other_schema, other_value = self.any(0)
            more = rng.choice(
                [
                    {},
                    {"additionalProperties": False},
                    {"additionalProperties": other_schema},
                    {"patternProperties": {"^é_": other_schema}, "additionalProperties": False},
                ]
            )
            if more and list(more.values()) != [False]:
                value = {"é_1": other_value} | value
            schema |= more | self._some(minProperties=len(value), maxProperties=len(value))
        return schema, value

    def _union(self, depth):
        schema, value = self.any(depth)
        if self.rng.random() < 0.3:
            branches = [{"type": "object", "properties": {"kind": {"const": n}}} for n in "ab"]
            branches[1]["properties"]["v"] = schema
            value = {"v": value, "kind": "b"}
            return {"oneOf": branches, "required": ["kind"]}, value
        branches = [schema, self.any(depth)[0], {"type": "null"}]
        return {"anyOf": self.rng.sample(branches, 3)}, value

    def _reference(self, depth):
        schema, value = self.any(depth)
        name = f"d{len(self.definitions)}"
        self.definitions[name] = schema
        return {"$ref": f"#/$defs/{name}", **self._some(description="A value.")}, value

    def _both(self, depth):
        keys = self.rng.sample(KEYS, 4)
        (one, first), (other, second) = self._object(depth, keys[:2]), self._object(depth, keys[2:])
        return {"allOf": [one, other]}, first | second


def exact(value):
    """For comparing. 1e+300 is one number, whether Python reads it as a float or as an integer."""
    return json.loads(json.dumps(value), parse_float=Decimal, parse_int=Decimal)


def written(value, rng, *, any_layout):
    """With `any_layout`, keys are shuffled and white space varies."""

    def write(value):
        space = rng.choice(["", " ", "\n  "]) if any_layout else " "
        if isinstance(value, dict):
            keys = rng.sample(list(value), len(value)) if any_layout else value
            members = (f"{write(key)}:{space}{write(value[key])}" for key in keys)
            return "{" + f",{space}".join(members) + "}"
        if isinstance(value, list):
            return "[" + f",{space}".join(map(write, value)) + "]"
        if isinstance(value, str):
            return '"' + "".join(_character(each, rng) for each in value) + '"'
        return _number(value, rng) if type(value) in (int, float) else json.dumps(value)

    return write(value)


def _character(character, rng):
    plain = json.dumps(character, ensure_ascii=False)[1:-1]
    escape = re.sub("(....)", r"\\u\1", character.encode("utf-16-be").hex())
    others = [escape, escape.upper().replace("U", "u"), r"\/" if character == "/" else plain]
    return rng.choice(others) if rng.random() < 0.25 else plain


def _number(value, rng):
    number = exact(value)
    shift = (
        rng.choice([number.adjusted(), number.adjusted(), -1, 2])
        if abs(number.adjusted()) < 25
        else number.adjusted()
    )
    exponent = rng.choice([f"e{shift}", f"E{shift:+}", f"e{shift:+03}"])
    spellings = [json.dumps(value), f"{number.scaleb(-shift).normalize():f}{exponent}"]
    if "e" not in spellings[0]:
        spellings.append(spellings[0] + ("0" if "." in spellings[0] else ".0"))
    return rng.choice(spellings if value else [*spellings, "-0", "-0.0"])
