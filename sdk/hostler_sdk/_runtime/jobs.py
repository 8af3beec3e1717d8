"""One request's progress: limits, stops, usage and timings."""

from __future__ import annotations

import time
from collections.abc import Iterable
from typing import TYPE_CHECKING

from hostler_sdk._engine import Sampling, Sequence, TextRequest, Tokenizer
from hostler_sdk._errors import HostlerError
from hostler_sdk._runtime.outbox import Stream
from hostler_sdk._runtime.sampler import Sampler
from hostler_sdk._runtime.text import Detokenizer, StopFilter
from hostler_sdk.v1 import backend_pb2 as pb

if TYPE_CHECKING:
    from hostler_sdk._engine import Logits


class Job:
    cached_tokens = 0

    def __init__(self, stream: Stream, prompt_tokens: int, max_tokens: int, stops: Iterable[str]) -> None:
        self.finished = False
        self._stream = stream
        self._prompt_tokens = prompt_tokens
        self._max_tokens = max_tokens
        self._stops = StopFilter(stops)
        self.generated = 0
        self._arrived = time.monotonic()
        self._first_token: float | None = None

    @property
    def over(self) -> bool:
        return self.finished or self._stream.abandoned

    def emit(self, text: str, token: int | None = None) -> None:
        """Record one generated token and its text."""
        self._count()
        text = self._stops.feed(text)
        if self._stops.matched is not None:
            self.finish(pb.FINISH_REASON_STOP, text, token)
        elif self.generated >= self._max_tokens:
            self.finish(pb.FINISH_REASON_LENGTH, text, token)
        else:
            self._stream.write(text, token)

    def _count(self) -> None:
        self.generated += 1
        self._first_token = self._first_token or time.monotonic()

    def _undecoded(self) -> str:
        return ""

    def finish(self, reason: pb.FinishReason.ValueType, text: str = "", token: int | None = None) -> None:
        self.finished = True
        text += self._stops.feed(self._undecoded()) + self._stops.flush()
        now = time.monotonic()
        first_token = self._first_token or now
        usage = pb.Usage(
            prompt_tokens=self._prompt_tokens,
            completion_tokens=self.generated,
            cached_tokens=min(self.cached_tokens, self._prompt_tokens),
        )
        timings = pb.Timings(prompt_seconds=first_token - self._arrived, generation_seconds=now - first_token)
        finish = pb.Finish(reason=reason, stop=self._stops.matched or "", usage=usage, timings=timings)
        self._stream.write(text, token, finish)

    def fail(self, error: HostlerError) -> None:
        self.finished = True
        self._stream.fail(error)


class TextJob(Job):
    def __init__(self, stream: Stream, request: TextRequest, prompt_tokens: int, stops: Iterable[str]) -> None:
        super().__init__(stream, prompt_tokens, request.max_tokens, stops)
        self.request = request


class TokenJob(Job, Sequence):
    def __init__(
        self,
        stream: Stream,
        *,
        tokenizer: Tokenizer,
        prompt: list[int],
        max_tokens: int,
        stops: list[str],
        sampling: Sampling,
        is_chat: bool,
    ) -> None:
        super().__init__(stream, len(prompt), max_tokens, stops)
        self.tokens = prompt
        self.max_length = len(prompt) + max_tokens
        self._sampler = Sampler(sampling, len(prompt))
        # A plain prompt's answer continues its text, so there the first space belongs to the answer.
        self._detokenizer = Detokenizer(tokenizer, starts_text=is_chat)
        control = tokenizer.control_tokens
        self._hidden = frozenset(control.values())
        # Control tokens leave no text to match, so a stop string that spells one stops at its id.
        self._end_tokens = tokenizer.end_tokens | {control[stop] for stop in stops if stop in control}

    def resume(self, tokens: Iterable[int]) -> None:
        """Reach the state that an earlier process had after these tokens, sending nothing."""
        for token in tokens:
            self.tokens.append(token)
            self.generated += 1
            self._stops.feed(self._text_of(token))

    def advance(self, logits: Logits) -> int:
        try:
            token = self._sampler.choose(logits, self.tokens)
        except HostlerError as error:
            self.fail(error)
            self.tokens.append(0)
            return 0
        self.tokens.append(token)
        if token in self._end_tokens:
            self._count()
            self.finish(pb.FINISH_REASON_STOP, token=token)
        else:
            self.emit(self._text_of(token), token)
        return token

    def _text_of(self, token: int) -> str:
        return "" if token in self._hidden else self._detokenizer.feed(token)

    def _undecoded(self) -> str:
        return self._detokenizer.flush()
