"""The sizes that a KV pool grows through, in tokens."""

from collections.abc import Callable

_PADDING = 256  # llama.cpp rounds a pool up to this
_LIMIT_UNIT = 2048


def largest_limit(initial: int, ceiling: int, fits: Callable[[int], bool]) -> int:
    """The most that a pool may grow to, or 0 if it cannot grow.

    The choices are far apart, so that a small change in free memory seldom changes the answer.
    """
    powers = [_LIMIT_UNIT << shift for shift in range(ceiling.bit_length())]
    choices = [ceiling, *powers, *(power * 3 // 2 for power in powers)]
    return max((size for size in choices if initial < size <= ceiling and fits(size)), default=0)


def largest_copy(initial: int, limit: int) -> int:
    """The most tokens that wait in a copy while the pool is replaced by a larger one."""
    return max(initial, limit // 2)


def next_sizes(needed: int, limit: int) -> list[int]:
    """The sizes to try for a pool that must hold `needed` tokens, best first.

    The best is the limit, halved as often as it can be. That bounds `largest_copy`.
    """
    roomy = limit
    while roomy // 2 >= needed:
        roomy //= 2
    tight = -(-(needed + needed // 8) // _PADDING) * _PADDING
    return [roomy, tight] if tight < roomy else [roomy]
