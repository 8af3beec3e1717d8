"""Where in a prompt to take checkpoints.

A recurrent state cannot be rolled back, and a sliding window forgets what has left it. Such a model
can go back only to a length at which that part of its state was saved. Each checkpoint ends a pass
early and costs a copy, so they go only where a later prompt is likely to branch off.
"""

# Fewer tokens than this are cheaper to compute again than to stop a pass for.
MIN_SPACING = 32
# How many of a prompt's last tokens the next turn may lack. A template ends a prompt with text
# such as "<think>\n", and leaves that out of the history.
_MIN_TAIL, _MAX_TAIL = 4, 16
# For an edited message, or another question after the same system prompt.
_FRACTIONS = (15 / 16, 3 / 4, 1 / 2)


def stable_length(prompt_length: int) -> int:
    """How much of a prompt the conversation's next turn can be expected to start with."""
    tail = min(max(prompt_length // 10, _MIN_TAIL), _MAX_TAIL)
    return max(0, prompt_length - tail)


def checkpoint_lengths(prompt_length: int, cached: int, shared: int) -> set[int]:
    """`shared` tokens are the same as in some other prompt, and `cached` of them were reused."""
    stable = stable_length(prompt_length)
    lengths = {max(stable, cached)}
    # Where two prompts have parted, a third is likely to, so that place comes first.
    for length in (shared, *(int(stable * fraction) for fraction in _FRACTIONS)):
        apart = all(abs(length - other) >= MIN_SPACING for other in (cached, *lengths))
        if cached < length < stable and apart:
            lengths.add(length)
    return lengths - {0}
