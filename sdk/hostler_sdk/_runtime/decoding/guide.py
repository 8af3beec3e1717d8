"""Holds an answer to a grammar, by ruling out the tokens that would break it."""

import threading
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from hostler_sdk._engine import Tokenizer
from hostler_sdk._runtime.decoding.grammars import CallGrammar, answer_grammar
from hostler_sdk._runtime.parsing.parsers import AnswerParser
from hostler_sdk._shared.errors import HostlerError
from hostler_sdk.v1 import backend_pb2 as pb

_SPECIAL = b"\xff"  # llguidance's mark for a token that is not text
_vocabularies: dict[Tokenizer, LLTokenizer] = {}
_lock = threading.Lock()


class _Adapter:
    """A Tokenizer in the shape that llguidance reads."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = min(_end_tokens(tokenizer))
        special = {*tokenizer.control_tokens.values(), *tokenizer.end_tokens}
        self.tokens = [
            _SPECIAL * (token in special) + tokenizer.piece(token)
            for token in range(tokenizer.vocab_size)
        ]

    def __call__(self, text: Any) -> list[int]:
        if not isinstance(text, str):
            raise TypeError("only text")  # how llguidance learns not to send bytes
        if not self._tokenizer.strips_leading_space:
            return self._tokenizer.encode(text, control=False)
        # Such a tokenizer puts a space before a text, unless that follows a character that merges
        # with nothing.
        lead = self._tokenizer.encode("\x02", control=False)
        return self._tokenizer.encode(f"\x02{text}", control=False)[len(lead) :]


def _end_tokens(tokenizer: Tokenizer) -> list[int]:
    """Those that the model has. A config can name others."""
    return sorted(token for token in tokenizer.end_tokens if token < tokenizer.vocab_size)


def _vocabulary(tokenizer: Tokenizer) -> LLTokenizer:
    """Takes most of a second, so it is made once, and only when a request needs it."""
    if not _end_tokens(tokenizer):
        raise HostlerError(
            "unsupported", "The model has no end token, so a constrained answer could not end."
        )
    with _lock:  # requests are prepared side by side, and each would build its own
        if tokenizer not in _vocabularies:
            wrapper = TokenizerWrapper(_Adapter(tokenizer))
            _vocabularies[tokenizer] = LLTokenizer(wrapper, eos_token=_end_tokens(tokenizer))
        return _vocabularies[tokenizer]


class Guide:
    """A required form applies once any thinking ends; an optional call, from its trigger."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        parser: AnswerParser | None,
        required: str | None,
        calls: CallGrammar | None,
    ) -> None:
        self._vocabulary = _vocabulary(tokenizer)
        self._end_tokens = _end_tokens(tokenizer)
        self._parser = parser
        self._required = self._compile(required) if required else None
        self._optional_calls = None if required else calls
        self._matcher: LLMatcher | None = None
        self._engage()

    def _compile(self, grammar: str) -> LLMatcher:
        matcher = LLMatcher(self._vocabulary, grammar, log_level=0)
        _check(matcher)
        return matcher

    def _engage(self) -> None:
        if self._parser is not None and self._parser.thinking.thinking:
            return
        if self._required is not None:
            self._matcher = self._required
            return
        call_parser = self._parser.tools if self._parser else None
        if self._optional_calls and call_parser and call_parser.markup:
            grammar = self._optional_calls.after(call_parser.markup)
            self._matcher = self._compile(grammar) if grammar else None

    def restrict(self, logits: NDArray[np.float32]) -> NDArray[np.float32]:
        if self._matcher is None:
            if self._required is not None:  # still thinking, and the answer is yet to come
                logits = logits.copy()
                logits[[token for token in self._end_tokens if token < len(logits)]] = -np.inf
            return logits
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        _check(self._matcher)
        allowed = np.unpackbits(mask, count=len(logits), bitorder="little").view(bool)
        return np.where(allowed, logits, np.float32(-np.inf))

    def accept(self, token: int) -> None:
        """Called once the parser has seen the token's text."""
        if self._matcher is None:
            self._engage()
        else:
            self._matcher.consume_token(token)
            _check(self._matcher)

    def forced_tokens(self) -> list[int]:
        return self._matcher.compute_ff_tokens() if self._matcher is not None else []


def _check(matcher: LLMatcher) -> None:
    if matcher.is_error():
        # Only the first line: the others quote the answer.
        reason = matcher.get_error().strip().splitlines()[0][:300]
        raise HostlerError("invalid_request", f"The constraint cannot be enforced: {reason}")


def guide_for(
    request: pb.GenerateRequest,
    tokenizer: Tokenizer,
    parser: AnswerParser | None,
    calls: CallGrammar | None,
    *,
    must_call: bool,
) -> Guide:
    required = answer_grammar(request.constraint) if request.constraint.WhichOneof("form") else None
    if calls is not None and (must_call or required):
        required = calls.after(or_answer=None if must_call else request.constraint)
    return Guide(tokenizer, parser, required, calls)
