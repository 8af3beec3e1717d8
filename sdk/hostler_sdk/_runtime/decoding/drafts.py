"""Guesses that an answer will go on as its last few tokens did before."""

from collections import defaultdict
from collections.abc import Callable
from itertools import cycle, islice

# How many right tokens a guess of each length must bring to pay for itself on a CPU. The first extra token in a
# pass costs the most, and the kernels take rows in pairs, so the lengths between these save little.
# Fixed rather than measured, since the size of a pass changes its rounding, and answers must repeat.
_BREAK_EVEN = {1: 0.8, 3: 1.4, 5: 2.0, 7: 2.6, 11: 3.9, 15: 4.9, 23: 7.8, 31: 10.3}
# How often a match predicts the next token, by its length, until the answer itself has shown better.
_PRIOR = (0, 0.15, 0.3, 0.45, 0.55, 0.65, 0.75, 0.8, 0.85, 0.85, 0.9, 0.9, 0.9, 0.9, 0.9, 0.9, 0.95)
_PRIOR_WEIGHT = 10
_LONGEST = len(_PRIOR) - 1
_LONGEST_GUESS = max(_BREAK_EVEN)
_SHORT_GUESS = 7
_PLACES_CHECKED = 8
_CHANCE_PAST_BOUNDARY = 0.3
_HOPELESS = 0.2  # no token this unlikely repays its row


class PromptLookup:
    def __init__(self, is_boundary: Callable[[int], bool] = lambda _: False) -> None:
        """A copy tends to stop at a boundary: a token that ends a code block or a message."""
        self._is_boundary = is_boundary
        self._followers: dict[int, list[int]] = defaultdict(list)  # the positions after each token
        self._indexed = 1
        self._judged = 0
        self._hits = [chance * _PRIOR_WEIGHT for chance in _PRIOR]
        self._tries = [float(_PRIOR_WEIGHT)] * len(_PRIOR)

    def guess(self, tokens: list[int], limit: int) -> list[int]:
        # Every new token shows whether a guess would have hit, so learning needs no guess to be tried.
        for end in range(max(self._judged or len(tokens), len(tokens) - 32), len(tokens)):
            start, length = self._match(tokens, end)
            length = min(length, _LONGEST)
            self._tries[length] += 1
            self._hits[length] += length > 0 and tokens[start] == tokens[end]
        self._judged = len(tokens)

        start, length = self._match(tokens, len(tokens))
        # An edited copy breaks off again and again, so a long guess needs as long a match behind it.
        limit = min(limit, max(length, _SHORT_GUESS))
        # A match close to the end is a loop, and goes round again.
        source = list(islice(cycle(tokens[start : start + limit]), limit)) if length else []
        chance, expected, best = 1.0, 0.0, (0.0, 0)
        for count, token in enumerate(source, 1):
            matched = min(length + count - 1, _LONGEST)
            chance *= self._hits[matched] / self._tries[matched]
            if chance < _HOPELESS:
                break
            expected += chance
            if count in _BREAK_EVEN:
                best = max(best, (expected - _BREAK_EVEN[count], count))
            if self._is_boundary(token):
                chance *= _CHANCE_PAST_BOUNDARY
        return source[: best[1]]

    def _match(self, tokens: list[int], end: int) -> tuple[int, int]:
        """Where the text before `end` went on the last time that it best matched, and how far back it matched."""
        for position in range(self._indexed, end):
            self._followers[tokens[position - 1]].append(position)
        self._indexed = max(self._indexed, end)
        best = (0, 0)
        for start in self._followers.get(tokens[end - 1], ())[-_PLACES_CHECKED:]:
            length, reach = 1, min(start, _LONGEST_GUESS)
            while length < reach and tokens[start - 1 - length] == tokens[end - 1 - length]:
                length += 1
            if length >= best[1]:
                best = (start, length)
        return best
