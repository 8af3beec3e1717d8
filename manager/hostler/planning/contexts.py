"""Which sizes of context a model is loaded with."""

from typing import NamedTuple

from hostler.catalog.models.config import LoadSettings
from hostler_sdk import ModelFacts

_DEFAULT_CONTEXT = 8192
_SMALLER_CONTEXTS = (4096, 2048)
_LARGEST_CONTEXT = 2**24  # past any real model's; a header may claim anything
_UNIT = 2048


class LongerContext(NamedTuple):
    """What a model is loaded again with, for a request that its context could not hold."""

    size: int
    backend: str  # it stays, so that an answer can go on
    needed: int  # by that request
    placement: str  # of the process that it replaces


def context_sizes(model: ModelFacts, settings: LoadSettings) -> tuple[int, ...]:
    """The context sizes to try, largest first."""
    trained = model.trained_context or _DEFAULT_CONTEXT
    if model.task != "generate":
        # An encoder has no positions past its trained length, and no KV cache that a smaller
        # context would shrink.
        wanted = settings.context_size if settings.context_size > 0 else _DEFAULT_CONTEXT
        return (min(trained, wanted),)
    if settings.context_size > 0:
        return (settings.context_size,)
    if settings.context_size < 0:
        return (trained,)
    first = min(trained, _DEFAULT_CONTEXT)
    return (first, *(size for size in _SMALLER_CONTEXTS if size < first))


def max_context_size(model: ModelFacts, settings: LoadSettings) -> int:
    """How far the context may grow; 0 if it is fixed."""
    is_ours_to_choose = model.task == "generate" and not settings.context_size
    if is_ours_to_choose and model.trained_context > _DEFAULT_CONTEXT:
        return min(model.trained_context, _LARGEST_CONTEXT)
    return 0


def sizes_that_hold(tokens: int, limit: int) -> list[int]:
    """Best first. A conversation goes on, and each new size costs a load, so the best is roomy."""
    with_an_answer = tokens + tokens // 8
    roomy, tight = 1 << with_an_answer.bit_length(), -(-with_an_answer // _UNIT) * _UNIT
    return sorted({min(roomy, limit), min(tight, limit)}, reverse=True) if tokens <= limit else []


def halvings(limit: int, above: int) -> list[int]:
    """`limit`, and the powers of two between it and `above`, largest first."""
    powers = (1 << shift for shift in reversed(range(limit.bit_length())))
    return [size for size in dict.fromkeys((limit, *powers)) if size > above]
