"""Gives both sizes of engine one face: prepare a job on any thread, then add, step and remove on one."""

import dataclasses
import traceback
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Mapping
from typing import Any

import jinja2

from hostler_sdk._engine import (
    SAMPLING_FIELDS,
    BatchEngine,
    ChatMessage,
    Engine,
    Sampling,
    TextEngine,
    TextRequest,
)
from hostler_sdk._errors import HostlerError, LoadError
from hostler_sdk._runtime.jobs import Job, TextJob, TokenJob
from hostler_sdk._runtime.outbox import Stream
from hostler_sdk._runtime.prompts import Messages, PromptEncoder, drop_old_turns, too_long
from hostler_sdk._runtime.templates import TEMPLATE_REMEDY, ChatTemplate
from hostler_sdk._runtime.text import Detokenizer
from hostler_sdk.v1 import backend_pb2 as pb


class Driver(ABC):
    def __init__(self, engine: Engine, template: str | None, variables: Mapping[str, Any]) -> None:
        self.engine = engine
        self._template: ChatTemplate | None = None
        self._no_chat_reason = f"The model has no chat template. {TEMPLATE_REMEDY}"
        self._template_broken = False
        try:
            self._template = ChatTemplate(template, variables) if template else None
        except (jinja2.TemplateError, SyntaxError, RecursionError) as error:
            line = getattr(error, "lineno", "?")
            self._no_chat_reason = f"The chat template is broken at line {line}: {error} {TEMPLATE_REMEDY}"
            self._template_broken = True

    def describe(self, loaded: pb.Loaded) -> None:
        loaded.context_size = self.engine.context_size
        loaded.concurrency = self.engine.concurrency
        loaded.placement = self.engine.placement
        loaded.capabilities.append(pb.CAPABILITY_COMPLETION)
        if self._template is not None:
            loaded.capabilities.append(pb.CAPABILITY_CHAT)
            return
        loaded.no_chat_reason = self._no_chat_reason
        if self._template_broken:
            loaded.warnings.append(self._no_chat_reason)

    @abstractmethod
    def prepare(self, wrapped: pb.BackendGenerateRequest, stream: Stream) -> Job: ...

    @abstractmethod
    def add(self, job: Any) -> None: ...

    @abstractmethod
    def remove(self, job: Any) -> None: ...

    @abstractmethod
    def step(self) -> None: ...

    def tokenize(self, text: str) -> list[int]:
        raise _no_tokens()

    def detokenize(self, tokens: list[int]) -> str:
        raise _no_tokens()

    def _chat_template(self) -> ChatTemplate:
        if self._template is None:
            raise HostlerError("unsupported", self._no_chat_reason, param="messages")
        return self._template

    def _truncated_length(self, request: pb.GenerateRequest) -> int:
        """How long a prompt may stay when it is cut, so that the answer has room."""
        size = self.engine.context_size
        return size - max(1, min(request.max_tokens or size // 4, size // 2))

    def _max_tokens(self, request: pb.GenerateRequest, prompt_tokens: int) -> int:
        room = self.engine.context_size - prompt_tokens
        if room < 1:
            raise too_long(f"{prompt_tokens} tokens", self.engine.context_size)
        return min(room, request.max_tokens) if request.HasField("max_tokens") else room


class BatchDriver(Driver):
    engine: BatchEngine

    def __init__(self, engine: BatchEngine, template: str) -> None:
        tokenizer = self._tokenizer = engine.tokenizer
        start_text = b"".join(map(tokenizer.piece, tokenizer.start_tokens)).decode(errors="replace")
        variables = {**tokenizer.template_tokens, "start_tokens": start_text}
        super().__init__(engine, template or tokenizer.chat_template, variables)
        self._encoder = PromptEncoder(tokenizer, engine.context_size)

    def describe(self, loaded: pb.Loaded) -> None:
        super().describe(loaded)
        loaded.capabilities.extend([pb.CAPABILITY_TOKENS, pb.CAPABILITY_RESUME])
        loaded.sampling_fields.extend(SAMPLING_FIELDS)

    def prepare(self, wrapped: pb.BackendGenerateRequest, stream: Stream) -> Job:
        request = wrapped.request
        self._check_ids(request.sampling.logit_bias, "logit_bias")
        prompt = self._prompt(request)
        if not prompt:
            raise HostlerError("invalid_request", "The prompt is empty. Send some text.", param="prompt")
        job = TokenJob(
            stream,
            tokenizer=self._tokenizer,
            prompt=prompt,
            max_tokens=self._max_tokens(request, len(prompt)),
            stops=list(request.stop),
            sampling=_sampling(request, self._tokenizer.sampling_defaults),
            is_chat=request.HasField("chat"),
        )
        job.resume(wrapped.resume_tokens)
        return job

    def _prompt(self, request: pb.GenerateRequest) -> list[int]:
        limit = self._truncated_length(request)
        if request.HasField("chat"):
            template, messages = self._chat_template(), _messages(request)
            if request.truncate:
                messages = drop_old_turns(messages, lambda kept: len(self._encoder.chat(template, kept)) <= limit)
            return self._encoder.chat(template, messages)
        if request.HasField("prompt_tokens"):
            tokens = list(request.prompt_tokens.ids)
            self._check_ids(tokens, "prompt")
        else:
            text = request.prompt
            tokens = self._encoder.plain(text[-self._encoder.max_characters :] if request.truncate else text)
        if request.truncate and len(tokens) > limit:
            kept = len(self._tokenizer.start_tokens)
            del tokens[kept : kept + len(tokens) - limit]
        return tokens

    def _check_ids(self, tokens: Iterable[int], param: str) -> None:
        size = self._tokenizer.vocab_size
        if (highest := max(tokens, default=0)) >= size:
            message = f"{param} has the token id {highest}, but this model's ids run from 0 to {size - 1}."
            raise HostlerError("invalid_request", message, param=param)

    def add(self, job: TokenJob) -> None:
        self.engine.add(job)

    def remove(self, job: TokenJob) -> None:
        self.engine.cancel(job)

    def step(self) -> None:
        self.engine.step()

    def tokenize(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, control=True)

    def detokenize(self, tokens: list[int]) -> str:
        self._check_ids(tokens, "tokens")
        detokenizer = Detokenizer(self._tokenizer, starts_text=True)
        return "".join(map(detokenizer.feed, tokens)) + detokenizer.flush()


class TextDriver(Driver):
    engine: TextEngine

    def __init__(self, engine: TextEngine, template: str) -> None:
        super().__init__(engine, template or engine.chat_template, {})
        self._generators: dict[TextJob, Generator[str, None, None]] = {}

    def describe(self, loaded: pb.Loaded) -> None:
        super().describe(loaded)
        loaded.sampling_fields.extend(sorted(self.engine.sampling_fields))

    def prepare(self, wrapped: pb.BackendGenerateRequest, stream: Stream) -> Job:
        request, count = wrapped.request, self.engine.count_tokens
        if request.HasField("prompt_tokens") or wrapped.resume_tokens:
            raise _no_tokens()
        prompt, messages, limit = request.prompt, _messages(request), self._truncated_length(request)
        if messages:
            template = self._chat_template()
            if request.truncate:
                messages = drop_old_turns(messages, lambda kept: count(template.render(kept)) <= limit)
            prompt = template.render(messages)
        elif request.truncate:
            while prompt and (length := count(prompt)) > limit:
                prompt = prompt[max(1, len(prompt) * (length - limit) // length) :]
        prompt_tokens = count(prompt)
        text_request = TextRequest(
            prompt=prompt,
            messages=tuple(ChatMessage(message["role"], message["content"]) for message in messages),
            sampling=_sampling(request, Sampling()),
            max_tokens=self._max_tokens(request, prompt_tokens),
        )
        return TextJob(stream, text_request, prompt_tokens, request.stop)

    def add(self, job: TextJob) -> None:
        def pieces() -> Generator[str, None, None]:
            yield from self.engine.generate(job.request)

        self._generators[job] = pieces()

    def remove(self, job: TextJob) -> None:
        self._generators.pop(job).close()

    def step(self) -> None:
        for job, pieces in self._generators.items():
            try:
                job.emit(next(pieces))
            except StopIteration:
                job.finish(pb.FINISH_REASON_STOP)
            except HostlerError as error:
                job.fail(error)
            except Exception as error:
                traceback.print_exc()
                job.fail(HostlerError("internal", f"The engine failed: {type(error).__name__}: {error}"))


def driver_for(engine: Engine, template: str) -> Driver:
    if isinstance(engine, BatchEngine):
        return BatchDriver(engine, template)
    if isinstance(engine, TextEngine):
        return TextDriver(engine, template)
    raise LoadError(f"{type(engine).__name__} must extend hostler_sdk.TextEngine or hostler_sdk.BatchEngine.")


def _no_tokens() -> HostlerError:
    return HostlerError("unsupported", "This backend works with text only and has no token ids.")


def _messages(request: pb.GenerateRequest) -> Messages:
    return [
        {"role": message.role, "content": message.content} | ({"name": message.name} if message.name else {})
        for message in request.chat.messages
    ]


def _sampling(request: pb.GenerateRequest, defaults: Sampling) -> Sampling:
    return dataclasses.replace(defaults, **{field.name: value for field, value in request.sampling.ListFields()})
