"""Checks a finished answer against its schema, whichever backend wrote it.

A schema is a client's data, and can ask for any amount of work. So the check has a deadline, and
its patterns run in the `regex` library, which can be interrupted where Python's `re` cannot.
"""

import json
import math
import time
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any

import regex
from jsonschema import Draft7Validator, Draft202012Validator, FormatChecker, ValidationError
from jsonschema.exceptions import best_match
from jsonschema.validators import extend
from referencing import Registry

from hostler_sdk import HostlerError
from hostler_sdk._shared.schemas import subschemas

Errors = Iterator[ValidationError]
Keyword = Callable[[Any, Any, Any, Any], Any]
_SECONDS = 5.0  # of CPU time
_FORMATS = FormatChecker(["date", "email", "ipv4", "ipv6", "uuid"])  # these need no other package
_STANDARD = Draft202012Validator.VALIDATORS
_REMEDY = "Send the request again, say more of the schema in the prompt, or use a larger model."


def check(text: str, schema_text: str, what: str, param: str) -> None:
    """Raises invalid_answer. `what` names the text in the message."""
    try:
        value = json.loads(text, parse_constant=_no_constant)
    except (ValueError, RecursionError) as error:
        message = f"{what} is not JSON: {error}. If a stop string cut it, leave that out."
        raise HostlerError("invalid_answer", message) from None
    try:
        problem = best_match(_validator(json.loads(schema_text)).iter_errors(value))
    except Exception as error:  # a malformed keyword fails in whatever way its code happens to
        cause = f"{type(error).__name__}: {error}"[:300]
        message = f"{what} cannot be checked against {param} ({cause}). Mend the schema."
        raise HostlerError("invalid_request", message, param=param) from None
    if problem is not None:
        place = f"{problem.json_path[:200]}, by its {problem.validator}"
        message = f"{what} breaks its schema at {place}: {problem.message[:300]}. {_REMEDY}"
        raise HostlerError("invalid_answer", message)


def _no_constant(word: str) -> None:
    raise ValueError(f"it has {word}")


def _validator(schema: dict[str, Any]) -> Any:
    """One for all drafts, since many schemas do not say which they follow."""
    deadline = time.thread_time() + _SECONDS
    for part in subschemas(schema):
        part.pop("$schema", None)  # or the library would go over to its own validator there
    used = {keyword for part in subschemas(schema) for keyword in part}
    if {"unevaluatedProperties", "patternProperties"} <= used:  # it would match those with `re`
        raise NotImplementedError("unevaluatedProperties beside patternProperties")

    def seconds_left() -> float:
        if (left := deadline - time.thread_time()) <= 0:
            raise TimeoutError(f"it took more than {_SECONDS:g} seconds")
        return left

    def timed(keyword: Keyword) -> Keyword:
        return lambda *arguments: seconds_left() and keyword(*arguments)

    def matches(pattern: str, text: str) -> bool:
        # JSON Schema's \w is ASCII, but pydantic and the like mean all letters by it.
        return any(
            regex.search(pattern, text, flags, timeout=seconds_left(), concurrent=True)
            for flags in (regex.UNICODE, regex.ASCII)
        )

    keywords = _STANDARD | _pattern_keywords(matches) | _OTHER_KEYWORDS
    timed_keywords = {name: timed(keyword) for name, keyword in keywords.items()}
    kind: Any = extend(Draft202012Validator, timed_keywords)  # type: ignore[no-untyped-call]
    # With no registry of its own, it would fetch the URL of a $ref.
    return kind(schema, format_checker=_FORMATS, registry=Registry())


def _pattern_keywords(matches: Callable[[str, str], bool]) -> dict[str, Keyword]:
    """The keywords for which the library would use `re`."""

    def pattern(_: Any, pattern: str, value: Any, __: Any) -> Errors:
        if isinstance(value, str) and not matches(pattern, value):
            yield ValidationError(f"{value!r} does not match {pattern!r}")

    def pattern_properties(validator: Any, patterns: Any, value: Any, _: Any) -> Errors:
        for key in value if isinstance(value, dict) else ():
            for each, schema in patterns.items():
                if matches(each, key):
                    yield from validator.descend(value[key], schema, path=key)

    def additional_properties(validator: Any, others: Any, value: Any, schema: Any) -> Any:
        patterns, named = schema.get("patternProperties", ()), dict(schema.get("properties", {}))
        for key in value if patterns and isinstance(value, dict) else ():
            if any(matches(each, key) for each in patterns):
                named[key] = True
        return _STANDARD["additionalProperties"](validator, others, value, {"properties": named})

    return {
        "pattern": pattern,
        "patternProperties": pattern_properties,
        "additionalProperties": additional_properties,
    }


def _multiple_of(_: Any, step: Any, value: Any, __: Any) -> Errors:
    """In decimals. The library divides floats, and finds 0.07 no multiple of 0.01."""
    is_number = type(value) is int or (type(value) is float and math.isfinite(value))
    if is_number and Fraction(str(value)) % Fraction(str(step)):
        yield ValidationError(f"{value!r} is not a multiple of {step!r}")


def _items(validator: Any, items: Any, value: Any, schema: Any) -> Any:
    """Before 2020, a list here made a tuple."""
    draft = Draft7Validator.VALIDATORS if isinstance(items, list) else _STANDARD
    return draft["items"](validator, items, value, schema)


def _exclusive(bound: str) -> Keyword:
    """In draft 4 and OpenAPI 3.0, it is a flag beside the bound."""

    def keyword(validator: Any, limit: Any, value: Any, schema: Any) -> Any:
        if limit is False or (limit is True and bound not in schema):
            return ()
        limit = schema[bound] if limit is True else limit
        return _STANDARD[f"exclusive{bound.title()}"](validator, limit, value, schema)

    return keyword


_OTHER_KEYWORDS: dict[str, Keyword] = {
    "multipleOf": _multiple_of,
    "items": _items,
    "additionalItems": Draft7Validator.VALIDATORS["additionalItems"],
    "dependencies": Draft7Validator.VALIDATORS["dependencies"],
    "exclusiveMinimum": _exclusive("minimum"),
    "exclusiveMaximum": _exclusive("maximum"),
}
