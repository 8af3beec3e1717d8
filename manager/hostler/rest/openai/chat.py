"""/v1/chat/completions."""

from typing import Any, Literal

from aiohttp import web

from hostler.rest.exchange import Body, Count, read_body, refuse
from hostler.rest.generating import Json, TextPart, respond, text_of, tool
from hostler.rest.openai.choices import ChoicesDialect, WithChoices
from hostler.supervisor.requests import invalid
from hostler_sdk.v1 import backend_pb2 as pb

routes = web.RouteTableDef()
_REFUSED = {
    "functions": "it is OpenAI's old form. Use tools.",
    "function_call": "it is OpenAI's old form. Use tool_choice.",
    "audio": "models here write text only.",
    "web_search_options": "models here have no search.",
    "echo": "it belongs to /v1/completions.",
}


class _Function(Body):
    name: str = ""
    description: str = ""
    parameters: Json = {}
    strict: bool = False


class _Tool(Body):
    type: str = "function"
    function: _Function = _Function()


class _Invocation(Body):
    name: str
    arguments: str = ""


class _Call(Body):
    id: str = ""
    type: Literal["function"] = "function"
    index: Any = None
    function: _Invocation


class Message(Body):
    role: str
    content: str | list[TextPart] = ""
    name: str = ""
    tool_calls: list[_Call] = []
    tool_call_id: str = ""
    reasoning_content: str = ""
    annotations: Any = None

    def to_proto(self) -> pb.Message:
        return pb.Message(
            role=self.role,
            content=text_of(self.content, "messages.content"),
            name=self.name,
            tool_call_id=self.tool_call_id,
            reasoning=self.reasoning_content,
            tool_calls=[
                pb.ToolCall(id=each.id, name=each.function.name, arguments=each.function.arguments)
                for each in self.tool_calls
            ],
        )


class _Chat(WithChoices):
    messages: list[Message]
    max_completion_tokens: Count | None = None
    tools: list[_Tool] = []
    tool_choice: Literal["auto", "none", "required"] | _Tool = "auto"
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: Count = 0
    modalities: list[Literal["text"]] = []

    def to_proto(self) -> pb.GenerateRequest:
        for name, value in (self.model_extra or {}).items():
            if value and name in _REFUSED:
                raise refuse(name, _REFUSED[name])
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", "needs logprobs to be true.")
        choice, name = (
            (self.tool_choice, "")
            if isinstance(self.tool_choice, str)
            else ("required", self.tool_choice.function.name)
        )
        if not isinstance(self.tool_choice, str) and not name:
            raise refuse(
                "tool_choice", "in this form. Send auto, none, required, or a function's name."
            )
        tools = [
            tool(
                each.type,
                each.function.name,
                each.function.description,
                each.function.parameters,
                each.function.strict,
            )
            for each in self.tools
        ]
        request = self.common_request()
        request.chat.CopyFrom(
            self.chat(
                map(Message.to_proto, self.messages), tools, choice, name, self.parallel_tool_calls
            )
        )
        if self.max_completion_tokens is not None:
            request.max_tokens = self.max_completion_tokens
        if self.logprobs:
            request.logprobs = self.top_logprobs
        return request


def _logprob(entry: pb.TokenLogprob) -> Json:
    return {
        "token": entry.text.decode(errors="replace"),
        "logprob": entry.logprob,
        "bytes": list(entry.text),
    }


class _Dialect(ChoicesDialect):
    def __init__(self, body: _Chat) -> None:
        super().__init__(
            body, "chatcmpl-", "chat.completion.chunk" if body.stream else "chat.completion"
        )
        self._scored = body.logprobs
        self._begun: set[int] = set()

    def content(self, chunk: pb.GenerateChunk) -> Json:
        streamed, message = self._body.stream, dict[str, Any]()
        if chunk.index not in self._begun:
            self._begun.add(chunk.index)
            message |= {
                "role": "assistant",
                "content": None if chunk.tool_calls else "",
                "refusal": None,
            }
        fields = {
            "content": chunk.text,
            "reasoning_content": chunk.reasoning,
            "tool_calls": list(map(self._call, chunk.tool_calls)),
        }
        message |= {key: value for key, value in fields.items() if value}
        scores = [
            _logprob(entry) | {"top_logprobs": list(map(_logprob, entry.top))}
            for entry in chunk.logprobs
        ]
        return {
            "delta" if streamed else "message": message,
            "logprobs": {"content": scores, "refusal": None} if self._scored else None,
        }

    def _call(self, call: pb.ToolCall) -> Json:
        place = {"index": call.index} if self._body.stream else {}
        if not call.id:
            return place | {"function": {"arguments": call.arguments}}
        return place | {
            "id": call.id,
            "type": "function",
            "function": {"name": call.name, "arguments": call.arguments},
        }


@routes.post("/v1/chat/completions")
async def chat(request: web.Request) -> web.StreamResponse:
    body = await read_body(request, _Chat)
    return await respond(request, _Dialect(body), body.to_proto(), streamed=body.stream)
