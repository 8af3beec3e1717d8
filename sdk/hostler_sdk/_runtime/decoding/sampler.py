"""Chooses a token from logits, the same way for every batching engine."""

import secrets
from collections import Counter

import numpy as np
from numpy.typing import NDArray

from hostler_sdk._engine import Sampling
from hostler_sdk.shared.errors import HostlerError

_REPEAT_WINDOW = 64
_BLOCKS = 1024  # into which the vocabulary is dealt, to find things without sorting it
_BAN = -100
_UINT64 = 2**64


class Sampler:
    def __init__(self, settings: Sampling, prompt_length: int) -> None:
        self._settings = settings
        self._seed = secrets.randbits(64) if settings.seed is None else settings.seed % _UINT64
        self._prompt_length = prompt_length
        self._answer_counts: Counter[int] = Counter()
        self._counted = prompt_length
        biases = [-np.inf if bias <= _BAN else bias for bias in settings.logit_bias.values()]
        self._biased = np.array(list(settings.logit_bias), np.intp)
        self._biases = np.array(biases)

    def choose(self, logits: NDArray[np.float32], tokens: list[int]) -> int:
        logits = self._adjusted(logits, tokens)
        best = int(logits.argmax())
        if not np.isfinite(logits[best]):
            raise HostlerError(
                "internal",
                "The model gave no usable next token. "
                "Its weights may be damaged, or overflow at this precision.",
            )
        return self._draw(logits, best, len(tokens))

    def predict(self, logits: NDArray[np.float32], position: int) -> int:
        """What it would choose from a draft model's logits: the same noise, but no penalties."""
        best = int(logits.argmax())
        return self._draw(logits, best, position) if np.isfinite(logits[best]) else best

    def _draw(self, logits: NDArray[np.float32], best: int, position: int) -> int:
        if self._settings.temperature < 1e-6:
            return best
        # The Gumbel trick, with noise that depends only on seed, position and token. So a resumed
        # answer makes the same choices, and a rounding difference in the logits rarely changes one.
        key = _noise_key(self._seed, position - self._prompt_length)
        if not 0 < self._settings.top_k < len(logits):
            return self._draw_from_all(logits, best, key)
        candidates, scores = self._candidates(logits, best)
        return int(candidates[(scores + _gumbel_noise(key, candidates)).argmax()])

    def forget(self) -> None:
        """For when tokens that it has counted are taken back."""
        self._answer_counts.clear()
        self._counted = self._prompt_length

    def _adjusted(self, logits: NDArray[np.float32], tokens: list[int]) -> NDArray[np.float32]:
        settings = self._settings
        counts_matter = settings.frequency_penalty or settings.presence_penalty
        if not (settings.logit_bias or counts_matter or settings.repeat_penalty != 1):
            return logits
        logits = logits.copy()
        # A model can read ids that it cannot write. Those have no logit to adjust.
        if settings.logit_bias:
            has_logit = self._biased < len(logits)
            logits[self._biased[has_logit]] += self._biases[has_logit]
        if settings.repeat_penalty != 1:
            recent = list({each for each in tokens[-_REPEAT_WINDOW:] if 0 <= each < len(logits)})
            values, penalty = logits[recent], settings.repeat_penalty
            logits[recent] = np.where(values > 0, values / penalty, values * penalty)
        if counts_matter:
            self._answer_counts.update(tokens[self._counted :])
            self._counted = len(tokens)
            counts = np.fromiter(self._answer_counts.values(), np.float32)
            penalties = counts * settings.frequency_penalty + settings.presence_penalty
            logits[list(self._answer_counts)] -= penalties
        return logits

    def _candidates(
        self, logits: NDArray[np.float32], best: int
    ) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
        """The tokens that survive the filters, and their log-probabilities relative to the best."""
        settings = self._settings
        candidates = _highest(logits, settings.top_k)
        scores = (logits[candidates].astype(np.float64) - logits[best]) / settings.temperature
        if settings.top_p < 1:
            order = np.argsort(-scores)
            mass = np.exp(scores[order]).cumsum()
            keep = order[: int(mass.searchsorted(settings.top_p * mass[-1])) + 1]
            candidates, scores = candidates[keep], scores[keep]
        if settings.min_p > 0:
            likely = scores >= np.log(settings.min_p)
            candidates, scores = candidates[likely], scores[likely]
        return candidates, scores

    def _draw_from_all(self, logits: NDArray[np.float32], best: int, key: np.uint64) -> int:
        """Draws a block by its total weight, and then a token in it. One that top-p rules out is
        drawn again, from among those that are likelier.
        """
        settings = self._settings
        weights = _weights_by_block(logits, best, settings.temperature)
        totals = weights.sum(axis=0)
        allowed = settings.top_p * float(totals.sum())
        if settings.min_p > 0:
            weights *= weights >= settings.min_p
            totals = weights.sum(axis=0)
        rows, blocks = np.arange(len(weights)), np.arange(_BLOCKS)
        while True:
            block = _weighted_choice(totals, key, blocks)
            row = _weighted_choice(weights[:, block], key, (rows + 1) * _BLOCKS + block)
            if settings.top_p < 1 and weights[row, block] < 1:
                weights *= weights > weights[row, block]
                totals = weights.sum(axis=0)
                if totals.sum() >= allowed:
                    key = _noise_key(int(key), 0)
                    continue
            return row * _BLOCKS + block


def _weights_by_block(
    logits: NDArray[np.float32], best: int, temperature: float
) -> NDArray[np.float32]:
    """A column for each block. numpy is quickest when it combines whole rows."""
    padded = np.empty(len(logits) + -len(logits) % _BLOCKS, np.float32)
    padded[len(logits) :] = 0
    weights = np.subtract(logits, logits[best], out=padded[: len(logits)])
    weights *= np.float32(1 / temperature)
    np.exp(weights, out=weights)
    return padded.reshape(-1, _BLOCKS)


def _highest(logits: NDArray[np.float32], count: int) -> NDArray[np.intp]:
    """At least `count` tokens reach the count-th highest of the blocks' maxima, and few others."""
    rows = len(logits) // _BLOCKS
    if rows and count < _BLOCKS:
        maxima = logits[: rows * _BLOCKS].reshape(rows, _BLOCKS).max(axis=0)
        # A constraint may leave fewer than `count`.
        least = max(np.partition(maxima, -count)[-count], np.finfo(np.float32).min)
        near = np.flatnonzero(logits >= least)
    else:
        near = np.arange(len(logits))
    return near if len(near) <= count else near[np.argpartition(logits[near], -count)[-count:]]


def _weighted_choice(weights: NDArray[np.float32], key: np.uint64, ids: NDArray[np.intp]) -> int:
    return int((weights * np.exp(_gumbel_noise(key, ids))).argmax())


def _noise_key(seed: int, position: int) -> np.uint64:
    return np.uint64((_mix(np.array([seed], np.uint64)) + np.uint64(position << 32))[0])


def _gumbel_noise(key: np.uint64, tokens: NDArray[np.intp]) -> NDArray[np.float64]:
    bits = _mix((tokens.astype(np.uint64) + key) * np.uint64(0x9E3779B97F4A7C15))
    uniform = ((bits >> np.uint64(12)).astype(np.float64) + 0.5) / 2.0**52
    return -np.log(-np.log(uniform))


def _mix(bits: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """The SplitMix64 finaliser: neighbouring inputs give unrelated outputs."""
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))
