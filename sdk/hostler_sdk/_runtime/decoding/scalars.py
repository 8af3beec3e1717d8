"""The grammar of a number or a string within its limits.

These rules have only a value's plain spelling, and `spellings.py` lets the others through. If one
rule had more, it would outlive the other alternatives that allow the same value.
"""

import functools
import json
import math
import re
from collections.abc import Iterator, Sequence
from decimal import Decimal
from typing import Any

from llguidance import LLMatcher

from hostler_sdk._runtime.decoding.lark import ANY_TEXT, Rules, either, grammar_problem, regex
from hostler_sdk._runtime.decoding.shapes import Schema, Shape

_HEX = "[0-9a-fA-F]"
JSON_STRING = r'"([^"\\\x00-\x1f\x7f]|\\["\\bfnrt]|\\u00(0[0-7bef]|1[0-9a-f]|7f))*"'
_INTEGER = "(0|-?[1-9][0-9]*)"
_NUMBERS = {"integer": _INTEGER, "number": rf"{_INTEGER}|-?(0|[1-9][0-9]*)\.[0-9]*[1-9]"}
_OPTIONS = {"whitespace_flexible": False}
_EXACT_AS_A_FLOAT = 2**53  # llguidance rounds a larger bound, and so could rule out what it allows
_MOST_PLACES = 8
_NO_VALUE = "Unsatisfiable schema"  # in llguidance's message
# What is legal in a format, and llguidance's regex for it lacks.
_ALSO_IN_FORMAT = {
    "email": r'^"([^"\\]|\\.)*"@[^@\s]+$',
    "ipv6": r"^[0-9a-fA-F:]{2,30}([0-9]{1,3}\.){3}[0-9]{1,3}$",
}

# Counting characters while looking out for a closing tag soon takes all of llguidance's fuel.
_LONGEST_BARE_COUNT = 64
_DAY = "((0[1-9]|1[0-2])-(0[1-9]|[12][0-9])|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:([0-5][0-9]|60)(\.[0-9]+)?([zZ]|[+-]{_CLOCK})"
_BARE_FORMATS = {
    "date": f"[0-9]{{4}}-{_DAY}",
    "time": _TIME,
    "date-time": f"[0-9]{{4}}-{_DAY}[tT]{_TIME}",
    "uuid": "-".join(f"{_HEX}{{{digits}}}" for digits in (8, 4, 4, 4, 12)),
}


def plain_number(number: Decimal) -> str:
    """With no exponent, and no sign or zero that adds nothing."""
    text = f"{number:f}" if number else "0"
    return text.rstrip("0").removesuffix(".") if "." in text else text


def plain_string(text: str) -> str:
    """With only the escapes that JSON needs, and one for DEL, as llguidance's own rules have it."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def number(rules: Rules, kind: str, shape: Shape) -> str:
    """Empty if none is within the shape's limits."""
    limits = list(_number_limits(shape))
    steps = [each["multipleOf"] for each in limits if each.get("multipleOf", 0) > 0]
    # llguidance finds 0.5 no multiple of 0.25, so shorter fractions get rules of their own.
    coarser = ([{"multipleOf": each}] for each in _coarser_steps(steps[0])) if steps else ()
    bounds = [each for each in limits if "multipleOf" not in each]
    found = [limited(rules, kind, each) for each in (limits, *(bounds + c for c in coarser))]
    if None in found:
        return rules.terminal(regex(_NUMBERS[kind]))
    return either(filter(None, found)) if any(found) else ""


def _coarser_steps(step: float) -> Iterator[float]:
    """For each smaller number of decimal places, the step of those multiples that have no more."""
    exact = Decimal(str(step)).normalize()
    places = -int(exact.as_tuple().exponent)
    whole = int(exact.scaleb(places))
    for fewer in range(1, places + 1) if places <= _MOST_PLACES else ():
        yield float(Decimal(math.lcm(whole, 10**fewer)).scaleb(-places))


def _number_limits(shape: Shape) -> Iterator[dict[str, Any]]:
    for part in shape.parts:
        for keyword in ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"):
            limit: Any = part.get(keyword)
            if type(limit) in (int, float) and abs(limit) <= _EXACT_AS_A_FLOAT:
                exclusive = f"exclusive{keyword.title()}"  # in draft 4, a flag beside the bound
                yield {exclusive if part.get(exclusive) is True else keyword: limit}


def length_limits(shape: Shape) -> list[Schema]:
    fewest, most = shape.counts("Length")
    return [
        *([{"minLength": fewest}] * bool(fewest)),
        *([{"maxLength": most}] * (most is not None)),
    ]


def content_limits(shape: Shape) -> Iterator[Schema]:
    yield from ({"pattern": pattern} for pattern in shape.each("pattern", str))
    for name in shape.each("format", str):
        more = [{"pattern": _ALSO_IN_FORMAT[name]}] if name in _ALSO_IN_FORMAT else []
        yield {"anyOf": [{"format": name}, *more]}


def limited(rules: Rules, kind: str, limits: Sequence[Schema]) -> str | None:
    """llguidance's rule for the limits that it can enforce. Empty if nothing meets them all.

    None if it can enforce none: it has no look-ahead, for one, and knows only some formats.
    """
    known = [limit for limit in limits if _problem(kind, [limit]) in ("", _NO_VALUE)]
    problem = _problem(kind, known) if known else "none"
    if problem:
        return "" if problem == _NO_VALUE else None
    return rules.rule(_json_rule(kind, known))


def _json_rule(kind: str, limits: Sequence[Schema]) -> str:
    return "%json " + json.dumps({"type": kind, "allOf": limits, "x-guidance": _OPTIONS})


def _problem(kind: str, limits: Sequence[Schema]) -> str:
    rule = _json_rule(kind, limits)
    return (_short_rule_problem if len(rule) < 1000 else _rule_problem)(rule)


def _rule_problem(rule: str) -> str:
    problem = grammar_problem(LLMatcher.grammar_from_lark(f"start: {rule}"))
    return _NO_VALUE if _NO_VALUE in problem else problem


_short_rule_problem = functools.lru_cache(maxsize=1024)(_rule_problem)


def bare_string(shape: Shape) -> str:
    """A terminal for a string that is written with no quotes or escapes. Empty if any will do."""
    fewest, most = shape.counts("Length")
    conditions = [regex(_BARE_FORMATS[n]) for n in shape.each("format", str) if n in _BARE_FORMATS]
    conditions += filter(None, map(_bare_pattern, shape.each("pattern", str)))
    if (fewest or most is not None) and max(fewest, most or 0) <= _LONGEST_BARE_COUNT:
        conditions.append(regex(f"(?s:.{{{fewest},{'' if most is None else most}}})"))
    return f"({' & '.join(conditions)})" if conditions else ""


def _bare_pattern(pattern: str) -> str:
    """A schema's pattern searches, and Lark's matches the whole."""
    outside = re.sub(r"\\.|\[(\\.|[^\]\\])*\]", "x", pattern)  # of classes and escapes
    while (fewer := re.sub(r"\([^()]*\)", "x", outside)) != outside:
        outside = fewer
    # In Lark these know all of Unicode, so their opposites would allow too little.
    if "|" in outside or re.search(r"\\[WD]|\[\^.*\\[wd]", pattern):
        return ""
    at_start, at_end = outside.startswith("^"), outside.endswith("$")
    inner = regex(f"({pattern[at_start : len(pattern) - at_end]})")
    terminal = either([f"{'' if at_start else ANY_TEXT} {inner} {'' if at_end else ANY_TEXT}"])
    return "" if grammar_problem(f"start: T\nT: {terminal}") else terminal
