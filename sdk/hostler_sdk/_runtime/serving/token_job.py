"""A request in a batching engine: from each row of logits to a token, its text and its figures."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

from hostler_sdk._engine import Sampling, Sequence, Tokenizer
from hostler_sdk._runtime.decoding.drafts import PromptLookup
from hostler_sdk._runtime.decoding.sampler import Sampler
from hostler_sdk._runtime.parsing.parsers import AnswerParser, Stage
from hostler_sdk._runtime.parsing.text import Detokenizer, decode
from hostler_sdk._runtime.parsing.token_roles import TokenRoles
from hostler_sdk._runtime.serving.jobs import AnswerJob
from hostler_sdk._runtime.serving.outbox import Stream
from hostler_sdk.v1 import backend_pb2 as pb

if TYPE_CHECKING:
    from hostler_sdk._engine import Logits
    from hostler_sdk._runtime.decoding.guide import Guide

_LOWEST_LOGPROB = -9999.0  # JSON has no infinity


class TokenJob(AnswerJob, Sequence):
    def __init__(
        self,
        stream: Stream,
        request: pb.GenerateRequest,
        *,
        tokenizer: Tokenizer,
        prompt: list[int],
        max_tokens: int,
        sampling: Sampling,
        parser: AnswerParser,
        roles: TokenRoles,
        guide: Guide | None,
        lookup: PromptLookup,
    ) -> None:
        super().__init__(stream, len(prompt), max_tokens, parser)
        self.tokens = prompt
        self.max_length = len(prompt) + max(1, max_tokens)
        self._request = request
        self._tokenizer = tokenizer
        self._guide = guide
        self._sampler = Sampler(sampling, len(prompt))
        self._lookup = lookup
        self._draft: list[int] = []  # the part of the latest draft that is yet to be verified
        self._top = request.logprobs if request.HasField("logprobs") else None
        self.wants_prompt_logits = request.echo and self._top is not None
        self._prompt_logprobs = [self._entry(prompt[0])] if self.wants_prompt_logits else []
        # An answer keeps its first space if it continues a text, or if a grammar chose every byte.
        continues_text = not request.HasField("chat") or request.chat.answer_prefix
        constrained = request.constraint.WhichOneof("form")
        self._detokenizer = Detokenizer(tokenizer, starts_text=not (continues_text or constrained))
        control = tokenizer.control_tokens
        self._hidden, self._thinking_ends = roles.hidden, roles.thinking_ends
        # A stop string that spells a control token stops at its id.
        stop_tokens = {control[stop] for stop in request.stop if stop in control}
        self._end_tokens = roles.ends | stop_tokens

    def resume(self, tokens: Iterable[int]) -> None:
        """Reach the state that an earlier process had after these tokens, sending nothing."""
        for token in tokens:
            self.tokens.append(token)
            self.wants_prompt_logits = False
            self._parse(self._text_of(token))
            if self._guide is not None:
                self._guide.accept(token)

    def score(self, position: int, logits: Logits) -> None:
        following = position + 1
        # A preempted prompt is prefilled again, so a position can come twice.
        is_new = following == len(self._prompt_logprobs)
        if is_new and following < self._prompt_tokens:
            with self.isolated():
                self._prompt_logprobs.append(self._logprob(logits, self.tokens[following]))

    def note_prefill(self, done: int) -> None:
        if self._first_token is None:
            self._stream.note_prefill(pb.Prefill(done=done, tokens=len(self.tokens)))

    def guess(self, limit: int, *, forced_only: bool = False, cost: float = 1.0) -> list[int]:
        limit = min(limit, self.max_length - len(self.tokens) - 1)
        if limit <= 0:
            return []
        self._draft = []
        with self.isolated():
            if self._guide is not None:
                self._draft = self._guide.forced_tokens()[:limit]
            if not self._draft and not forced_only:
                self._draft = self._lookup.draft(self.tokens, limit, cost)
        self._drafted += len(self._draft)
        return self._draft

    def advance(self, logits: Logits) -> int:
        self.wants_prompt_logits = False
        length = len(self.tokens)
        # `score` or `guess` may have failed the job since the engine put it in this batch.
        if not self.finished:
            with self.isolated():
                if self._max_tokens:
                    self._take(logits)
                else:
                    self.finish(pb.FINISH_REASON_LENGTH)
        if len(self.tokens) == length:
            self.tokens.append(0)  # engines count on a token, though nobody will see this one
        return self.tokens[-1]

    def _take(self, logits: Logits) -> None:
        guide = self._guide
        allowed = guide.restrict(logits) if guide is not None else logits
        token = self._sampler.choose(allowed, self.tokens)
        self.tokens.append(token)
        if self._draft and self._draft[0] == token:
            self._draft = self._draft[1:]
            self._drafts_accepted += 1
        else:
            self._draft = []
        closes_thinking = token in self._thinking_ends and self._parser.stage is Stage.THINKING
        if token in self._end_tokens and not closes_thinking:
            self.emit("", token, ends=True)
            return
        logprob = None if self._top is None else self._logprob(logits, token)
        self.emit(self._text_of(token), token, logprob)
        # After `emit`, since the guide asks the parser whether thinking or a call has begun.
        if guide is not None and not self.finished:
            guide.accept(token)

    def _entry(self, token: int, logprob: float | None = None) -> pb.TokenLogprob:
        return pb.TokenLogprob(token=token, text=self._tokenizer.piece(token), logprob=logprob)

    def _logprob(self, logits: Logits, token: int) -> pb.TokenLogprob:
        shifted = logits - logits.max()
        logprobs = np.fmax(shifted - np.log(np.exp(shifted).sum()), _LOWEST_LOGPROB)
        has_logit = token < len(logits)  # a model can read ids that it cannot write
        entry = self._entry(token, logprobs[token] if has_logit else _LOWEST_LOGPROB)
        if count := min(self._top or 0, len(logits)):
            best = np.argpartition(logprobs, -count)[-count:].tolist()
            best.sort(key=lambda each: -logprobs[each])
            entry.top.extend(self._entry(each, logprobs[each]) for each in best)
        return entry

    def _describe_prompt(self, prompt: pb.Prompt) -> None:
        super()._describe_prompt(prompt)
        request = self._request
        if not request.echo:
            return
        if request.HasField("prompt") and not request.truncate:
            prompt.text = request.prompt
        else:
            prompt.text = decode(self._tokenizer, self.tokens[: self._prompt_tokens])
        if self._top is not None:
            prompt.logprobs.extend(self._prompt_logprobs)

    def _text_of(self, token: int) -> str:
        return "" if token in self._hidden else self._detokenizer.feed(token)

    def _undecoded(self) -> str:
        return self._detokenizer.flush()
