"""Schemas as zod 4.6's toJSONSchema and zod-to-json-schema 3.25 write them."""

from tests.quality.judging import Containing, Task, Value
from tests.quality.tasks.conversations import user

_ZOD_4 = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
_ZOD_3 = {"$schema": "http://json-schema.org/draft-07/schema#"}
_TEXT, _NUMBER = {"type": "string"}, {"type": "number"}
_INTEGER = {"type": "integer", "minimum": 1 - 2**53, "maximum": 2**53 - 1}  # z.int()


def _object(optional=(), **properties):
    required = [key for key in properties if key not in optional]
    return {
        "type": "object",
        "properties": properties,
        "required": required,
        "additionalProperties": False,
    }


def _shape(kind, **properties):
    return _object(kind=_TEXT | {"const": kind}, **properties)


def _task(name, question, schema, value):
    return Task(name, user(question), Value(value), schema=schema)


_POSITIVE = _NUMBER | {"exclusiveMinimum": 0}
_SHAPE = {"oneOf": [_shape("circle", radius=_POSITIVE), _shape("square", side=_POSITIVE)]}
_RECORD = {
    "type": "object",
    "propertyNames": _TEXT,
    "additionalProperties": _INTEGER | {"minimum": 0},
}
_PAIR = {
    "type": "array",
    "prefixItems": [_NUMBER, _NUMBER],
    "items": False,
    "minItems": 2,
    "maxItems": 2,
}
_ROUTE = {"from": _object(city=_TEXT, country=_TEXT), "to": {"$ref": "#/properties/from"}}
_OFFER = _object(product=_TEXT, price=_NUMBER | {"minimum": 0})

TASKS = [
    _task(
        "safe-integer",
        "Extract the book: Dracula was published in 1897.",
        _ZOD_4 | _object(title=_TEXT, year=_INTEGER),
        {"title": "Dracula", "year": 1897},
    ),
    _task(
        "enum",
        "Which language is this: Guten Morgen, wie geht es dir?",
        _ZOD_4 | _object(language=_TEXT | {"enum": ["English", "French", "German"]}),
        {"language": "German"},
    ),
    _task(
        "nullable",
        "Extract the contact: Noor has no phone, so it is null.",
        _ZOD_4 | _object(name=_TEXT, phone={"type": ["string", "null"]}),
        {"name": "Noor", "phone": None},
    ),
    _task(
        "union",
        "Extract the shape: a square whose side is 6.",
        _ZOD_4 | _object(shape=_SHAPE),
        {"shape": {"kind": "square", "side": 6}},
    ),
    _task(
        "record",
        "Extract the stock of each product: 12 pens and 30 cups.",
        _ZOD_4 | _object(stock=_RECORD),
        {"stock": {"pens": 12, "cups": 30}},
    ),
    _task(
        "tuple",
        "Extract the point: it lies at (2.5, -7).",
        _ZOD_4 | _object(point=_PAIR),
        {"point": [2.5, -7]},
    ),
    _task(
        "accents",
        "Extract the person: Zoë lives in Kraków.",
        _ZOD_4 | _object(name=_TEXT | {"minLength": 1}, city=_TEXT),
        {"name": "Zoë", "city": "Kraków"},
    ),
    _task(
        "optional",
        "Extract the task and its note: 'Water the plants' is done. Note: use rain water.",
        _object(["note"], task=_TEXT, done={"type": "boolean"}, note=_TEXT) | _ZOD_3,
        {"task": Containing("water the plants"), "done": True, "note": Containing("rain water")},
    ),
    _task(
        "reused-part",
        "Extract the route: from Lyon in France to Turin in Italy.",
        _object(**_ROUTE) | _ZOD_3,
        {
            "from": {"city": "Lyon", "country": "France"},
            "to": {"city": "Turin", "country": "Italy"},
        },
    ),
    _task(
        "pattern",
        "Extract the flight: BA117 leaves at noon.",
        _object(flight=_TEXT | {"pattern": r"^[A-Z]{2}\d{3}$"}) | _ZOD_3,
        {"flight": "BA117"},
    ),
    _task(
        "bounded-list",
        "List the numbers in this sentence: The winning numbers are 8, 21 and 40.",
        _object(
            numbers={"type": "array", "items": {"type": "integer"}, "minItems": 1, "maxItems": 5}
        )
        | _ZOD_3,
        {"numbers": [8, 21, 40]},
    ),
    _task(
        "named",
        "Extract the offer: The lamp costs 24.95.",
        {"$ref": "#/definitions/Offer", "definitions": {"Offer": _OFFER}} | _ZOD_3,
        {"product": Containing("lamp"), "price": 24.95},
    ),
]
