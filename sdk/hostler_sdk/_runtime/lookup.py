"""Guesses that an answer will go on as its last few tokens did before."""

_KEY_LENGTH = 3
_LONGEST_MATCH = 12  # how far back a match is checked
_MAX_GUESS = 16
# A wrong guess costs a good part of a step. So it takes this long a match, and a longer one after each miss.
_FIRST_THRESHOLD = 4


class PromptLookup:
    def __init__(self) -> None:
        self._next_position: dict[tuple[int, ...], int] = {}
        self._indexed = _KEY_LENGTH
        self._threshold = _FIRST_THRESHOLD
        self._length = 3
        self._guess: list[int] = []
        self._guessed_at = 0

    def guess(self, tokens: list[int], limit: int) -> list[int]:
        self._learn(tokens)
        for position in range(self._indexed, len(tokens)):
            self._next_position[tuple(tokens[position - _KEY_LENGTH : position])] = position
        self._indexed = max(self._indexed, len(tokens))
        start = self._next_position.get(tuple(tokens[-_KEY_LENGTH:]))
        if start is None:
            return []
        reach = min(start, _LONGEST_MATCH)
        matched = next((n for n in range(reach) if tokens[start - 1 - n] != tokens[-1 - n]), reach)
        if matched >= self._threshold:
            self._guess, self._guessed_at = tokens[start : start + min(limit, self._length)], len(tokens)
        return self._guess

    def _learn(self, tokens: list[int]) -> None:
        guess, self._guess = self._guess, []
        came = tokens[self._guessed_at : self._guessed_at + len(guess)]
        if not came:
            return
        if came == guess:
            self._length, self._threshold = min(_MAX_GUESS, 2 * self._length + 1), _KEY_LENGTH
        elif came[0] == guess[0]:
            self._length = max(3, self._length // 2)
        else:
            self._length, self._threshold = 3, min(_LONGEST_MATCH, self._threshold + 1)
