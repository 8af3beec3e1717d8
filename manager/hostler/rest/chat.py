"""/v1/chat/completions and /v1/completions."""

import secrets
import time
from typing import Annotated, Any

from aiohttp import web
from pydantic import Field

from hostler.rest.exchange import HEADERS, SUPERVISOR, Body, Stream, error_body, event, read_body, reply
from hostler_sdk import HostlerError
from hostler_sdk._engine import SAMPLING_FIELDS
from hostler_sdk.v1 import backend_pb2 as pb

routes = web.RouteTableDef()
Count = Annotated[int, Field(ge=0, lt=2**31)]
_REASONS = {pb.FINISH_REASON_STOP: "stop", pb.FINISH_REASON_LENGTH: "length"}
# Fields that would change the answer, each with the values that ask for nothing.
_REFUSED: dict[str, tuple[Any, ...]] = {
    "n": (1,), "tools": ([],), "tool_choice": ("none", "auto"), "response_format": ({"type": "text"},),
    "logprobs": (False,), "echo": (False,), "suffix": ("",), "best_of": (1,), "functions": ([],),
}  # fmt: skip


class _StreamOptions(Body):
    include_usage: bool = False


class _Common(Body):
    model: str
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    max_tokens: Count | None = None
    stop: str | list[str] = []
    truncate: bool = False
    temperature: float | None = None
    top_k: Count | None = None
    top_p: float | None = None
    min_p: float | None = None
    repeat_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    logit_bias: dict[Annotated[Count, Field(strict=False)], float] | None = None

    def to_proto(self) -> pb.GenerateRequest:
        for name, value in (self.model_extra or {}).items():
            if name in _REFUSED and value not in _REFUSED[name]:
                raise HostlerError("unsupported", f"{name} is not supported. Leave it out.", param=name)
        return pb.GenerateRequest(
            model=self.model,
            sampling=pb.Sampling(**{name: getattr(self, name) for name in SAMPLING_FIELDS}),
            max_tokens=self.max_tokens,
            stop=[self.stop] if isinstance(self.stop, str) else self.stop,
            truncate=self.truncate,
        )


class _Part(Body):
    type: str
    text: str = ""


class _Message(Body):
    role: str
    content: str | list[_Part] = ""
    name: str = ""


class _Chat(_Common):
    messages: list[_Message]
    max_completion_tokens: Count | None = None


class _Completion(_Common):
    prompt: str


@routes.post("/v1/chat/completions")
async def chat(request: web.Request) -> web.StreamResponse:
    body = await read_body(request, _Chat)
    if body.max_completion_tokens is not None:
        body.max_tokens = body.max_completion_tokens
    proto = body.to_proto()
    proto.chat.SetInParent()
    for message in body.messages:
        parts = [_Part(type="text", text=message.content)] if isinstance(message.content, str) else message.content
        if any(part.type != "text" for part in parts):
            raise HostlerError("unsupported", "Only text parts are supported.", param="messages")
        proto.chat.messages.add(role=message.role, content="".join(part.text for part in parts), name=message.name)
    return await _respond(request, body, proto)


@routes.post("/v1/completions")
async def completion(request: web.Request) -> web.StreamResponse:
    body = await read_body(request, _Completion)
    proto = body.to_proto()
    proto.prompt = body.prompt
    return await _respond(request, body, proto)


async def _respond(request: web.Request, body: _Common, proto: pb.GenerateRequest) -> web.StreamResponse:
    is_chat = proto.HasField("chat")
    kind = ("chat.completion.chunk" if body.stream else "chat.completion") if is_chat else "text_completion"
    head = {"id": f"cmpl-{secrets.token_hex(12)}", "object": kind, "created": int(time.time()), "model": body.model}

    def choice(text: str, finish: pb.Finish) -> dict[str, Any]:
        message = {"role": "assistant", "content": text, "refusal": None}
        content = {"delta" if body.stream else "message": message} if is_chat else {"text": text}
        return {"index": 0, **content, "logprobs": None, "finish_reason": _REASONS.get(finish.reason)}

    def totals(finish: pb.Finish) -> dict[str, Any]:
        used, timings = finish.usage, finish.timings
        usage = {
            "prompt_tokens": used.prompt_tokens,
            "completion_tokens": used.completion_tokens,
            "total_tokens": used.prompt_tokens + used.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": used.cached_tokens},
        }
        return {"usage": usage, "timings": {field.name: value for field, value in timings.ListFields()}}

    stream, text = Stream(request), ""
    with request.app[SUPERVISOR].generate(proto) as answer:
        try:
            async for chunk in answer:
                request[HEADERS] |= answer.headers()
                text += chunk.text
                if body.stream:
                    await stream.write(event({**head, "choices": [choice(chunk.text, chunk.finish)]}))
        except HostlerError as error:
            if not stream.started:
                raise
            await stream.write(event(error_body(error)))
            return stream.response
        if not body.stream:
            return reply({**head, "choices": [choice(text, chunk.finish)], **totals(chunk.finish)})
        usage = event({**head, "choices": [], **totals(chunk.finish)}) if body.stream_options.include_usage else b""
        await stream.write(usage + b"data: [DONE]\n\n")
        return stream.response
