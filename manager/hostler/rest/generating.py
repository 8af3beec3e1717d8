"""What every generating route shares: the sampling fields, and the one path from chunks to a reply."""

import json
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Protocol

from aiohttp import web
from pydantic import Field

from hostler.rest.exchange import SUPERVISOR, TRACE, Body, Count, Stream, refuse, reply
from hostler.supervisor.requests import invalid
from hostler_sdk import HostlerError
from hostler_sdk._engine import SAMPLING_FIELDS
from hostler_sdk._shared.chunks import merge_chunk
from hostler_sdk.v1 import backend_pb2 as pb

Json = dict[str, Any]
Answers = list[pb.GenerateChunk]  # each choice, whole


class Generating(Body):
    model: str
    stream: bool = False
    truncate: bool = False
    temperature: float | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    top_p: float | None = None
    min_p: float | None = None
    repeat_penalty: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    logit_bias: dict[Annotated[Count, Field(strict=False)], float] | None = None
    regex: str | None = None
    grammar: str | None = None
    chat_template_kwargs: Json = {}
    # These cannot change the answer.
    user: Any = None
    metadata: Any = None
    store: Any = None
    service_tier: Any = None
    safety_identifier: Any = None
    prompt_cache_key: Any = None

    def request(
        self, max_tokens: int | None, schema: Json | None = None, stop: str | Sequence[str] = ()
    ) -> pb.GenerateRequest:
        sampling = {name: getattr(self, name) for name in SAMPLING_FIELDS}
        sampling["top_k"] = self.top_k and max(0, self.top_k)  # other servers take -1 for "all"
        if self.repeat_penalty is None:
            sampling["repeat_penalty"] = self.repetition_penalty
        forms = {
            "json_schema": None if schema is None else json.dumps(schema),
            "regex": self.regex,
            "grammar": self.grammar,
        }
        if len(given := {name: form for name, form in forms.items() if form is not None}) > 1:
            raise invalid(
                list(given)[1], f"cannot be combined with {next(iter(given))}. Send one of them."
            )
        return pb.GenerateRequest(
            model=self.model,
            sampling=pb.Sampling(**sampling),
            max_tokens=max_tokens,
            stop=[stop] if isinstance(stop, str) else stop,
            truncate=self.truncate,
            constraint=pb.Constraint(**given) if given else None,
        )

    def chat(
        self,
        messages: Iterable[pb.Message],
        tools: Iterable[pb.Tool],
        choice: str,
        name: str,
        parallel: bool,
    ) -> pb.Chat:
        """`choice` is "auto", "none" or "required"."""
        choices = {
            "auto": pb.TOOL_CHOICE_UNSPECIFIED,
            "none": pb.TOOL_CHOICE_NONE,
            "required": pb.TOOL_CHOICE_REQUIRED,
        }
        return pb.Chat(
            messages=messages,
            tools=tools,
            tool_choice=choices[choice],
            required_tool=name,
            single_tool_call=not parallel,
            template_variables=json.dumps(self.chat_template_kwargs)
            if self.chat_template_kwargs
            else "",
        )


class TextPart(Body):
    type: str
    text: str = ""
    cache_control: Any = None  # prefixes are cached anyway
    annotations: Any = None
    logprobs: Any = None


def text_of(content: str | Sequence[TextPart], param: str) -> str:
    if isinstance(content, str):
        return content
    for part in content:
        if part.type not in ("text", "input_text", "output_text", "reasoning_text"):
            raise refuse(
                param, f"it has a part of type {part.type[:40]!r}, and models here take text only."
            )
    return "\n".join(part.text for part in content)


def tool(kind: str, name: str, description: str, parameters: Json, strict: bool) -> pb.Tool:
    if kind != "function":
        raise refuse("tools", f"one has the type {kind[:40]!r}, and only functions can be called.")
    return pb.Tool(
        name=name, description=description, parameters=json.dumps(parameters), strict=strict
    )


def timings_of(answers: Answers) -> Json:
    """Those of the choice that ended last."""
    finish = max(
        (each.finish for each in answers),
        key=lambda each: sum(value for _, value in each.timings.ListFields()),
    )
    timings, after_first = finish.timings, finish.usage.completion_tokens - 1
    return {
        "queue_seconds": timings.queue_seconds,
        "prompt_seconds": timings.prompt_seconds,
        "generation_seconds": timings.generation_seconds,
        "tokens_per_second": max(0, after_first) / timings.generation_seconds
        if timings.generation_seconds
        else 0,
    }


class Dialect(Protocol):
    def events(self, chunk: pb.GenerateChunk) -> bytes: ...
    def last_events(self, answers: Answers) -> bytes: ...
    def error_events(self, error: HostlerError) -> bytes: ...
    def whole(self, answers: Answers) -> Json: ...


async def respond(
    request: web.Request, dialect: Dialect, *prompts: pb.GenerateRequest, streamed: bool
) -> web.StreamResponse:
    stream, totals = Stream(request), dict[int, pb.GenerateChunk]()
    with request.app[SUPERVISOR].generate(request[TRACE], *prompts) as answer:
        try:
            async for chunk in answer:
                if streamed:
                    await stream.write(dialect.events(chunk))
                if (total := totals.setdefault(chunk.index, chunk)) is not chunk:
                    merge_chunk(total, chunk)
        except HostlerError as error:
            if not stream.started:
                raise
            await stream.write(dialect.error_events(error))
            return stream.response
        answers = [totals[index] for index in sorted(totals)]
        if not streamed:
            return reply(dialect.whole(answers))
        await stream.write(dialect.last_events(answers))
        return stream.response
