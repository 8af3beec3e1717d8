"""Drives both sizes of generating engine: turns a request into a job, and steps the engine."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Generator, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from hostler_sdk._engine import (
    BatchEngine,
    ChatMessage,
    Engine,
    Sampling,
    TextEngine,
    TextRequest,
    Tokenizer,
)
from hostler_sdk._runtime.decoding.drafts import PromptLookup
from hostler_sdk._runtime.decoding.thinking_budget import ThinkingBudget
from hostler_sdk._runtime.parsing.formats import AnswerFormat
from hostler_sdk._runtime.parsing.parsers import AnswerParser, Stage
from hostler_sdk._runtime.parsing.suffix import SuffixFilter
from hostler_sdk._runtime.parsing.text import decode, token_of, token_roles
from hostler_sdk._runtime.prompting.chats import TEMPLATE_ERRORS, ChatRenderer, tool_formats_of
from hostler_sdk._runtime.prompting.infill import infill_for
from hostler_sdk._runtime.prompting.messages import offered_tools, parameters_of, plain_messages
from hostler_sdk._runtime.prompting.pictures import ChatPictures
from hostler_sdk._runtime.prompting.prompts import (
    PromptEncoder,
    drop_old_turns,
    max_characters,
    too_long,
)
from hostler_sdk._runtime.prompting.reshaping import calls_as_text
from hostler_sdk._runtime.prompting.templates import TEMPLATE_REMEDY
from hostler_sdk._runtime.serving.driver import Driver, unsupported
from hostler_sdk._runtime.serving.jobs import Job, TextJob
from hostler_sdk._runtime.serving.outbox import Stream
from hostler_sdk._runtime.serving.token_job import TokenJob
from hostler_sdk.shared.errors import HostlerError
from hostler_sdk.shared.protocol import SAMPLING_FIELDS
from hostler_sdk.v1 import backend_pb2 as pb

if TYPE_CHECKING:
    from hostler_sdk._runtime.decoding.guide import Guide

_TAIL_TOKENS = 128  # of a prompt: enough for the markers with which it may begin the answer


class _GeneratingDriver(Driver):
    request_type = pb.BackendGenerateRequest

    def __init__(
        self,
        engine: Engine,
        load: pb.LoadRequest,
        own: str | None,
        own_for_tools: str | None,
        variables: Mapping[str, Any],
        is_token: Callable[[str], bool],
    ) -> None:
        super().__init__(engine)
        self._renderer: ChatRenderer | None = None
        self._no_chat_reason = f"The model has no chat template. {TEMPLATE_REMEDY}"
        self._source = load.chat_template or own
        for_tools = None if load.chat_template else own_for_tools
        formats = tool_formats_of(load)
        try:
            if self._source:
                self._renderer = ChatRenderer(self._source, for_tools, variables, formats, is_token)
        except TEMPLATE_ERRORS as error:
            line = getattr(error, "lineno", "?")
            self._no_chat_reason = (
                f"The chat template is broken at line {line}: {error} {TEMPLATE_REMEDY}"
            )

    def describe(self, loaded: pb.Loaded) -> None:
        super().describe(loaded)
        loaded.capabilities.append(pb.CAPABILITY_COMPLETION)
        if self._renderer is not None:
            loaded.capabilities.append(pb.CAPABILITY_CHAT)
            return
        loaded.no_chat_reason = self._no_chat_reason
        if self._source:
            loaded.warnings.append(self._no_chat_reason)

    @property
    def _chats(self) -> ChatRenderer:
        if self._renderer is None:
            raise HostlerError("unsupported", self._no_chat_reason, param="messages")
        return self._renderer

    def _chat(
        self, request: pb.GenerateRequest, length: Callable[[pb.Chat], int], stream: Stream
    ) -> pb.Chat:
        """The request's chat, without its oldest turns if it is too long and asks for that."""
        if not request.truncate:
            return request.chat

        def with_messages(messages: list[pb.Message]) -> pb.Chat:
            chat = pb.Chat()
            chat.CopyFrom(request.chat)
            del chat.messages[:]
            chat.messages.extend(messages)
            return chat

        limit = self._truncated_length(request)

        def fits(messages: list[pb.Message]) -> bool:
            return length(with_messages(messages)) <= limit

        kept = drop_old_turns(list(request.chat.messages), fits)
        if dropped := len(request.chat.messages) - len(kept):
            stream.note_ignored([f"messages[:{dropped}]"])
        return with_messages(kept)

    def _truncated_length(self, request: pb.GenerateRequest) -> int:
        """How long a prompt may stay when it is cut, so that the answer fits too."""
        size = self.engine.context_size
        wanted = request.max_tokens or size // 4
        reserved = max(1, min(wanted, size // 2))
        return size - reserved

    def _max_tokens(self, request: pb.GenerateRequest, prompt_tokens: int) -> int:
        left = self.engine.context_size - prompt_tokens
        if left < 1:
            raise too_long(prompt_tokens, self.engine.context_size)
        return min(left, request.max_tokens) if request.HasField("max_tokens") else left


class BatchDriver(_GeneratingDriver):
    engine: BatchEngine

    def __init__(self, engine: BatchEngine, load: pb.LoadRequest) -> None:
        tokenizer = self._tokenizer = engine.tokenizer
        variables = {
            **tokenizer.template_tokens,
            "start_tokens": decode(tokenizer, tokenizer.start_tokens),
        }
        templates = tokenizer.chat_template, tokenizer.tool_template
        super().__init__(
            engine, load, *templates, variables, lambda text: token_of(tokenizer, text) is not None
        )
        tags = self._renderer.tags() if self._renderer is not None else set()
        self._encoder = PromptEncoder(tokenizer, engine.context_size, tags)
        self._control_ids = frozenset(tokenizer.control_tokens.values())
        self._infill = infill_for(tokenizer)
        self._jobs: list[TokenJob] = []  # those that the engine has

    def describe(self, loaded: pb.Loaded) -> None:
        super().describe(loaded)
        loaded.capabilities.extend(
            [
                pb.CAPABILITY_TOKENS,
                pb.CAPABILITY_RESUME,
                pb.CAPABILITY_CONSTRAINTS,
                pb.CAPABILITY_LOGPROBS,
            ]
        )
        if self._renderer is not None:
            loaded.capabilities.append(pb.CAPABILITY_TOOLS)
            loaded.notes.append(self._renderer.format.describe())
        if self._renderer is not None and self.engine.sees:
            loaded.capabilities.append(pb.CAPABILITY_IMAGES)
        else:
            loaded.no_images_reason = self.engine.no_pictures_reason
        if self._infill is not None:
            loaded.capabilities.append(pb.CAPABILITY_INFILL)
        if self.engine.scores_prompts:
            loaded.capabilities.append(pb.CAPABILITY_PROMPT_LOGPROBS)
        loaded.sampling_fields.extend(SAMPLING_FIELDS)

    def prepare(self, wrapped: pb.BackendGenerateRequest, stream: Stream) -> Job:
        request = wrapped.request
        is_chat = request.HasField("chat")
        form = self._chats.format_of(request.chat) if is_chat else None
        if not self.engine.sees and any(message.images for message in request.chat.messages):
            raise unsupported("pictures")
        pictures = ChatPictures(self.engine, request.cache_salt)
        stream.note_ignored(pictures.take_from(request.chat))
        self._check_ids(request.sampling.logit_bias, "logit_bias")
        if is_chat:
            prompt = self._chat_prompt(request, pictures, stream)
        else:
            prompt = self._plain_prompt(request, stream)
        if not prompt:
            raise HostlerError(
                "invalid_request", "The prompt is empty. Send some text.", param="prompt"
            )
        max_tokens = self._max_tokens(request, len(prompt))
        # Text too can give such ids, where tokens were added to the tokenizer but not to the model.
        self._check_ids(prompt, "messages" if is_chat else "prompt")
        parser = parser_for(request, form, decode(self._tokenizer, prompt[-_TAIL_TOKENS:]))
        roles = token_roles(self._tokenizer, form)
        if self._infill is not None and request.HasField("suffix"):
            roles = roles.also_ending_at(self._infill.ends)
        guide = guide_for(request, form, parser, self._tokenizer)
        stream.note_ignored(guide.ignored if guide is not None else ())
        job = TokenJob(
            stream,
            request,
            tokenizer=self._tokenizer,
            prompt=prompt,
            max_tokens=max_tokens,
            sampling=_sampling(request, self._tokenizer.sampling_defaults),
            parser=parser,
            roles=roles,
            guide=guide,
            budget=budget_for(request.chat, form, parser, self._tokenizer),
            lookup=PromptLookup(self._is_boundary),
        )
        job.pictures = pictures.by_key
        job.resume(wrapped.resume_tokens)
        return job

    def _is_boundary(self, token: int) -> bool:
        return token in self._control_ids or b"```" in self._tokenizer.piece(token)

    def _encode(self, chat: pb.Chat, pictures: ChatPictures) -> list[int]:
        chats = self._chats
        return self._encoder.showing(pictures).chat(chats.render, chats.conversation(chat))

    def _chat_prompt(
        self, request: pb.GenerateRequest, pictures: ChatPictures, stream: Stream
    ) -> list[int]:
        chat = self._chat(request, lambda each: len(self._encode(each, pictures)), stream)
        prompt = self._encode(chat, pictures)
        stream.note_ignored(pictures.check_shown(chat))
        return prompt

    def _plain_prompt(self, request: pb.GenerateRequest, stream: Stream) -> list[int]:
        if request.HasField("suffix"):
            return self._gap_prompt(request, stream)
        if request.HasField("prompt_tokens"):
            tokens = list(request.prompt_tokens.ids)
            self._check_ids(tokens, "prompt")
        else:
            text, most = request.prompt, max_characters(self.engine.context_size)
            tokens = self._encoder.plain(text[-most:] if request.truncate else text)
        if request.truncate and len(tokens) > (limit := self._truncated_length(request)):
            kept = len(self._tokenizer.start_tokens)
            excess = len(tokens) - limit
            del tokens[kept : kept + excess]
            stream.note_ignored([f"prompt[:{excess}]"])
        return tokens

    def _gap_prompt(self, request: pb.GenerateRequest, stream: Stream) -> list[int]:
        if self._infill is None:
            raise unsupported("filling in the middle")
        if (size := request.ByteSize()) > max_characters(self.engine.context_size):
            raise too_long(f"{size} bytes", self.engine.context_size)
        limit = self._truncated_length(request) if request.truncate else None
        prompt, cut = self._infill.prompt(request, limit)
        stream.note_ignored(cut)
        return prompt

    def _check_ids(self, tokens: Iterable[int], param: str) -> None:
        size = self._tokenizer.vocab_size
        if (highest := max(tokens, default=0)) >= size:
            message = (
                f"{param} has the token id {highest}, "
                f"but this model's ids run from 0 to {size - 1}."
            )
            raise HostlerError("invalid_request", message, param=param)

    def add(self, job: TokenJob) -> None:
        self._jobs.append(job)
        self.engine.add(job)

    def remove(self, job: TokenJob) -> None:
        if job in self._jobs:  # or it ended as it was rewound
            self._jobs.remove(job)
            self.engine.cancel(job)

    def step(self) -> None:
        self.engine.step()
        for job in [job for job in self._jobs if job.must_rewind and not job.finished]:
            # An engine takes it for a new sequence, and finds nearly all of that in its cache.
            self.remove(job)
            with job.failing_alone():
                job.rewind()
            if not job.finished:
                self.add(job)

    def tokenize(self, request: pb.TokenizeRequest) -> list[int]:
        pictures = ChatPictures(self.engine, request.cache_salt)
        pictures.take_from(request.chat)
        return [max(0, token) for token in self._encode(request.chat, pictures)]

    def detokenize(self, tokens: list[int]) -> str:
        self._check_ids(tokens, "tokens")
        return decode(self._tokenizer, tokens)


class TextDriver(_GeneratingDriver):
    engine: TextEngine

    def __init__(self, engine: TextEngine, load: pb.LoadRequest) -> None:
        super().__init__(engine, load, engine.chat_template, None, {}, lambda _: False)
        self._generators: dict[TextJob, Generator[str, None, None]] = {}

    def describe(self, loaded: pb.Loaded) -> None:
        super().describe(loaded)
        loaded.sampling_fields.extend(sorted(self.engine.sampling_fields))

    def prepare(self, wrapped: pb.BackendGenerateRequest, stream: Stream) -> Job:
        request, count = wrapped.request, self.engine.count_tokens
        if request.HasField("prompt_tokens") or wrapped.resume_tokens:
            raise unsupported("token ids")
        prompt, messages = request.prompt, []
        if request.HasField("chat"):
            chat = self._chat(request, lambda chat: count(self._render(chat)), stream)
            if chat.HasField("thinking_budget") and self._chats.format_of(chat).thinking:
                stream.note_ignored(["thinking_budget"])  # such an engine chooses its own tokens
            prompt, messages = self._render(chat), calls_as_text(plain_messages(chat))
        elif request.truncate:
            limit = self._truncated_length(request)
            while prompt and (length := count(prompt)) > limit:
                excess_characters = len(prompt) * (length - limit) // length
                prompt = prompt[max(1, excess_characters) :]
            if prompt != request.prompt:
                stream.note_ignored([f"prompt[:{count(request.prompt) - count(prompt)}]"])
        prompt_tokens = count(prompt)
        text_request = TextRequest(
            prompt=prompt,
            messages=tuple(
                ChatMessage(message["role"], message["content"]) for message in messages
            ),
            sampling=_sampling(request, Sampling()),
            max_tokens=self._max_tokens(request, prompt_tokens),
        )
        form = self._chats.format_of(request.chat) if request.HasField("chat") else None
        parser = parser_for(request, form, prompt)
        return TextJob(stream, text_request, prompt_tokens, parser)

    def _render(self, chat: pb.Chat) -> str:
        return self._chats.render(self._chats.conversation(chat))

    def add(self, job: TextJob) -> None:
        def pieces() -> Generator[str, None, None]:
            yield from self.engine.generate(job.request)

        self._generators[job] = pieces()

    def remove(self, job: TextJob) -> None:
        self._generators.pop(job).close()

    def step(self) -> None:
        for job, pieces in self._generators.items():
            with job.failing_alone("The engine"):
                try:
                    job.emit(next(pieces))
                except StopIteration:
                    job.finish(pb.FINISH_REASON_STOP)


def _sampling(request: pb.GenerateRequest, defaults: Sampling) -> Sampling:
    given = {field.name: value for field, value in request.sampling.ListFields()}
    return dataclasses.replace(defaults, **given)


def parser_for(request: pb.GenerateRequest, form: AnswerFormat | None, tail: str) -> AnswerParser:
    """`tail` is the end of the prompt, which may have begun a part of the answer."""
    stops, prefix = request.stop, request.chat.answer_prefix
    if form is None:
        parser = AnswerParser(AnswerFormat(), {}, stage=Stage.TEXT, stops=stops, verbatim=True)
        if request.suffix and not request.constraint.WhichOneof("form"):
            parser.stops = SuffixFilter(stops, request.prompt, request.suffix)
        return parser
    thinking = form.thinking_opened_by(tail) or form.thinking_left_open_in(prefix)
    if thinking is not None:
        stage = Stage.THINKING
    else:
        stage = Stage.TEXT if prefix or form.opens_text(tail) else Stage.START
    parser = AnswerParser(
        form,
        {tool.name: parameters_of(tool) for tool in offered_tools(request.chat)},
        stage=stage,
        thinking=thinking,
        stops=stops,
        verbatim=bool(request.constraint.WhichOneof("form")),
    )
    parser.has_thought |= form.ends_thinking(tail)
    return parser


def budget_for(
    chat: pb.Chat, form: AnswerFormat | None, parser: AnswerParser, tokenizer: Tokenizer
) -> ThinkingBudget | None:
    if form is None or not chat.HasField("thinking_budget"):
        return None
    return ThinkingBudget(chat.thinking_budget, parser, tokenizer, "".join(form.text_openings[:1]))


def guide_for(
    request: pb.GenerateRequest,
    form: AnswerFormat | None,
    parser: AnswerParser,
    tokenizer: Tokenizer,
) -> Guide | None:
    if not request.constraint.WhichOneof("form") and not offered_tools(request.chat):
        return None
    # Imported only now, since llguidance would slow down every start.
    from hostler_sdk._runtime.decoding.guide import Guide

    roles = token_roles(tokenizer, form)
    return Guide(request, form or AnswerFormat(), parser, tokenizer, roles)
