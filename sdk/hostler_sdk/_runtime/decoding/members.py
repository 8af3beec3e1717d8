"""The grammar of an object's members: in any order, each once, and with every required one.

llguidance's own rules fix the order of keys. A model that writes them in another order then loses
those that it has passed. Here rules call each other with a parameter of 64 bits, which remembers
what has been written: from the lowest, the required members, the optional ones, and a count.
"""

import functools

from hostler_sdk._runtime.decoding.lark import Rules

MOST_REMEMBERED = 54  # bits. Optional keys that get none may come twice.
_COUNT = f"[{MOST_REMEMBERED}:64]"  # of members that are not required
_LARGEST_COUNT = 1023
_MOST_REQUIRED_IN_ANY_ORDER = 40


def members(
    rules: Rules,
    *,
    required: list[str],
    optional: list[str],
    repeating: list[str],
    separator: str,
    counts: tuple[int, int | None],
    ordered: bool,
) -> str:
    """The lists have whole members' symbols. With `ordered`, required ones keep their order."""
    more = rules.new_name()  # what may follow a member
    first: list[str] = []
    following: list[str] = []

    alternatives, has_required, first_bit = _required(required, more, ordered=ordered)
    if required:
        name = _define(rules, rules.new_name(), alternatives)
        first.append(f"{name}::0x0")
        following.append(f"{separator} {name}::_ %if not({has_required})")

    has_enough, has_room = _count_conditions(*counts, len(required))
    bits = range(first_bit, min(first_bit + len(optional), MOST_REMEMBERED))
    repeating = [*optional[len(bits) :], *repeating]
    alternatives = [_once(symbols, bit, more) for bit, symbols in zip(bits, optional, strict=False)]
    alternatives += [f"{symbols} {more}::_" for symbols in repeating]
    if alternatives and (counts[1] is None or counts[1] > len(required)):
        name = _define(rules, rules.new_name(), alternatives)
        any_left = "" if repeating else f"not(is_ones([{bits.start}:{bits.stop}]))"
        first.append(f"{name}::{1 << MOST_REMEMBERED:#x}")
        update = f"incr({_COUNT})" if has_enough or has_room else "_"
        # llguidance loses the update of a rule that stands alone in an alternative.
        before = separator or ("" if update == "_" else rules.space)
        following.append(f"{before} {name}::{update} %if {_all(any_left, has_room)}")

    if not first:
        return ""
    _define(rules, more, [*following, f'"" %if {_all(has_required, has_enough)}'])
    whole = rules.rule(" | ".join(first))
    return whole if required or has_enough else f"{whole}?"


def _required(required: list[str], more: str, *, ordered: bool) -> tuple[list[str], str, int]:
    """Their alternatives, the condition that all have come, and how many bits they take."""
    if not required:
        return [], "", 0
    if not ordered and len(required) <= _MOST_REQUIRED_IN_ANY_ORDER:
        alternatives = [_once(symbols, bit, more) for bit, symbols in enumerate(required)]
        return alternatives, f"is_ones([0:{len(required)}])", len(required)
    width = len(required).bit_length()
    alternatives = [
        f"{symbols} {more}::incr([0:{width}]) %if eq([0:{width}], {place})"
        for place, symbols in enumerate(required)
    ]
    return alternatives, f"eq([0:{width}], {len(required)})", width


def _count_conditions(fewest: int, most: int | None, required: int) -> tuple[str, str]:
    """That there are enough members, and that there is room for one that is not required."""
    has_enough = has_room = ""
    if 0 < fewest - required <= _LARGEST_COUNT:
        has_enough = f"ge({_COUNT}, {fewest - required})"
    if most is not None and most - required <= _LARGEST_COUNT:
        has_room = f"lt({_COUNT}, {max(0, most - required)})"
    return has_enough, has_room


def _once(symbols: str, bit: int, more: str) -> str:
    return f"{symbols} {more}::set_bit({bit}) %if bit_clear({bit})"


def _define(rules: Rules, name: str, alternatives: list[str]) -> str:
    rules.define(f"{name}::_", "\n  | ".join(alternatives))
    return name


def _all(*conditions: str) -> str:
    return functools.reduce("and({}, {})".format, filter(None, conditions), "true")
