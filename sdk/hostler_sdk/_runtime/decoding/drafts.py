"""Drafts by prompt lookup: an answer tends to go on as its last few tokens did before."""

from collections import defaultdict
from collections.abc import Callable
from itertools import cycle, islice, takewhile

# How many accepted tokens a draft of each length must bring to pay for itself on a CPU. The first
# extra token in a pass costs the most, and the kernels take rows in pairs, so the lengths between
# these save little. Fixed rather than measured, since the size of a pass changes its rounding, and
# answers must repeat.
_BREAK_EVEN = {1: 0.8, 3: 1.4, 5: 2.0, 7: 2.6, 11: 3.9, 15: 4.9, 23: 7.8, 31: 10.3}
# How often a match predicts the next token, by its length, until the answer has shown better.
_PRIOR = (0, 0.15, 0.3, 0.45, 0.55, 0.65, 0.75, 0.8, 0.85, 0.85, 0.9, 0.9, 0.9, 0.9, 0.9, 0.9, 0.95)
_PRIOR_WEIGHT = 10
_LONGEST = len(_PRIOR) - 1
_LONGEST_DRAFT = max(_BREAK_EVEN)
_SHORT_DRAFT = 7
_TOKENS_JUDGED = 32  # at most, between two drafts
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

    def draft(self, tokens: list[int], limit: int, cost: float = 1.0) -> list[int]:
        self._learn(tokens)
        start, match_length = self._match(tokens, len(tokens))
        if not match_length:
            return []
        # An edited copy breaks off again and again, so a long draft needs as long a match.
        limit = min(limit, max(match_length, _SHORT_DRAFT))
        # A match close to the end is a loop, and goes round again.
        following = islice(cycle(tokens[start : start + limit]), limit)
        candidate = list(takewhile(lambda token: token >= 0, following))  # up to any picture
        return candidate[: self._best_length(candidate, match_length, cost)]

    def _learn(self, tokens: list[int]) -> None:
        """Each new token shows whether a draft would have been accepted, even if none was made."""
        first_unjudged = self._judged or len(tokens)  # the prompt says nothing of the model
        for end in range(max(first_unjudged, len(tokens) - _TOKENS_JUDGED), len(tokens)):
            start, length = self._match(tokens, end)
            length = min(length, _LONGEST)
            self._tries[length] += 1
            if length and tokens[start] == tokens[end]:
                self._hits[length] += 1
        self._judged = len(tokens)

    def _best_length(self, candidate: list[int], match_length: int, cost: float) -> int:
        """How much of `candidate` is expected to gain the most over its cost."""
        chance = 1.0  # that all its tokens so far are accepted
        expected_accepted = 0.0
        best_gain, best_length = 0.0, 0
        for length, token in enumerate(candidate, 1):
            matched = min(match_length + length - 1, _LONGEST)
            chance *= self._hits[matched] / self._tries[matched]
            if chance < _HOPELESS * cost:
                break
            expected_accepted += chance
            if length in _BREAK_EVEN:
                gain = expected_accepted - _BREAK_EVEN[length] * cost
                if gain >= best_gain:
                    best_gain, best_length = gain, length
            if self._is_boundary(token):
                chance *= _CHANCE_PAST_BOUNDARY
        return best_length

    def _match(self, tokens: list[int], end: int) -> tuple[int, int]:
        """The latest best match for the tokens before `end`: where it goes on, and its length."""
        for position in range(self._indexed, end):
            self._followers[tokens[position - 1]].append(position)
        self._indexed = max(self._indexed, end)
        best = (0, 0)
        for start in self._followers.get(tokens[end - 1], ())[-_PLACES_CHECKED:]:
            length, reach = 1, min(start, _LONGEST_DRAFT)
            while length < reach and tokens[start - 1 - length] == tokens[end - 1 - length]:
                length += 1
            if length >= best[1]:
                best = (start, length)
        return best
