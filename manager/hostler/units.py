"""Sizes and durations, as people write them."""

import re

_DURATION = re.compile(r"(\d+(?:\.\d*)?|\.\d+)\s*(ms|s|m|h|)")
_SECONDS = {"ms": 0.001, "": 1, "s": 1, "m": 60, "h": 3600}


def format_bytes(count: float) -> str:
    for unit in ("bytes", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.0f} {unit}"
        count /= 1024
    return f"{count:.1f} GiB" if count < 1024 else f"{count / 1024:.1f} TiB"


def parse_duration(text: str) -> float:
    match = _DURATION.fullmatch(text.strip())
    if match is None:
        raise ValueError(
            f"{text!r} is not a duration. Write seconds, or a number with a unit, as in 90s or 5m."
        )
    number, unit = match.groups()
    return float(number) * _SECONDS[unit]
