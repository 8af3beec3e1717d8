"""A model's tokens, as llguidance needs them."""

import functools
import threading
from collections.abc import Collection
from typing import Any

import numpy as np
from llguidance import LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from hostler_sdk._engine import Tokenizer
from hostler_sdk._runtime.decoding.spellings import goes_on_with_a_number
from hostler_sdk._runtime.parsing.text import encode_continuation
from hostler_sdk._shared.errors import HostlerError

_SPECIAL = b"\xff"  # llguidance's mark for a token that is not text
_vocabularies: dict[tuple[Tokenizer, frozenset[int]], LLTokenizer] = {}
_lock = threading.Lock()


class _Adapter:
    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, end_tokens: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = min(end_tokens)
        special = {*tokenizer.control_tokens.values(), *end_tokens}
        self.tokens = [
            _SPECIAL * (token in special) + tokenizer.piece(token)
            for token in range(tokenizer.vocab_size)
        ]

    def __call__(self, text: Any) -> list[int]:
        if not isinstance(text, str):
            raise TypeError("only text")  # how llguidance learns not to send bytes
        return encode_continuation(self._tokenizer, text)


@functools.lru_cache(maxsize=1)
def number_tokens(tokenizer: Tokenizer) -> NDArray[np.intp]:
    """Those that would make a number longer."""
    pieces = map(tokenizer.piece, range(tokenizer.vocab_size))
    return np.flatnonzero(list(map(goes_on_with_a_number, pieces)))


def vocabulary_of(tokenizer: Tokenizer, end_tokens: frozenset[int]) -> LLTokenizer:
    """Takes most of a second, so it is made once, and only when a request needs it."""
    if not end_tokens:
        message = "The model has no end token, so a constrained answer could not end."
        raise HostlerError("unsupported", message)
    with _lock:  # requests are prepared side by side, and each would build its own
        if (tokenizer, end_tokens) not in _vocabularies:
            wrapper = TokenizerWrapper(_Adapter(tokenizer, end_tokens))
            vocabulary = LLTokenizer(wrapper, eos_token=sorted(end_tokens))
            _vocabularies[tokenizer, end_tokens] = vocabulary
        return _vocabularies[tokenizer, end_tokens]
