"""Anthropic's /v1/messages and /v1/messages/count_tokens."""

import json
import secrets
from collections.abc import Iterator
from typing import Any, Literal

import pydantic_core
from aiohttp import web
from pydantic import Field

from hostler.rest.blocks import Block, BlocksDialect
from hostler.rest.errors import anthropic_error
from hostler.rest.exchange import Body, Count, event, read_body, refuse, reply
from hostler.rest.generating import Generating, Json, TextPart, respond, text_of, tool
from hostler.rest.openai.encoding import infer
from hostler_sdk import HostlerError
from hostler_sdk.v1 import backend_pb2 as pb

routes = web.RouteTableDef()


class _Block(TextPart):
    id: str = ""
    name: str = ""
    input: Json = {}
    tool_use_id: str = ""
    content: str | list[TextPart] = ""
    is_error: bool = False
    thinking: str = ""
    signature: Any = None


class _Message(Body):
    role: Literal["user", "assistant", "system"]
    content: str | list[_Block]

    def to_protos(self) -> Iterator[pb.Message]:
        """Tool results are blocks of a user's turn here, and turns of their own for a template."""
        blocks = (
            [_Block(type="text", text=self.content)]
            if isinstance(self.content, str)
            else self.content
        )
        message, texts = pb.Message(role=self.role), []
        for block in blocks:
            if block.type == "tool_result":
                result = "Error: " * block.is_error + text_of(block.content, "messages.content")
                yield pb.Message(role="tool", tool_call_id=block.tool_use_id, content=result)
            elif block.type == "tool_use":
                message.tool_calls.add(
                    id=block.id, name=block.name, arguments=json.dumps(block.input)
                )
            elif block.type == "thinking":
                message.reasoning += block.thinking
            else:
                texts.append(block)
        message.content = text_of(texts, "messages.content")
        if texts or not any(block.type == "tool_result" for block in blocks):
            yield message


class _Tool(Body):
    type: str = "custom"
    name: str
    description: str = ""
    input_schema: Json = {}
    strict: bool = False
    cache_control: Any = None


class _ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class _Format(Body):
    type: Literal["json_schema"]
    body: Json = Field(alias="schema")


class _OutputConfig(Body):
    format: _Format | None = None


class _Thinking(Body):
    type: str


class _Conversation(Generating):
    messages: list[_Message]
    system: str | list[TextPart] = ""
    tools: list[_Tool] = []
    tool_choice: _ToolChoice = _ToolChoice(type="auto")
    thinking: _Thinking | None = None
    output_config: _OutputConfig = _OutputConfig()
    output_format: _Format | None = None
    cache_control: Any = None

    def to_chat(self) -> pb.Chat:
        if (self.model_extra or {}).get("mcp_servers"):
            raise refuse(
                "mcp_servers", "hostler calls no other servers. Send their tools in tools."
            )
        choice = self.tool_choice
        if choice.type == "tool" and not choice.name:
            raise HostlerError(
                "invalid_request", "tool_choice.name is missing.", param="tool_choice.name"
            )
        if self.thinking is not None:
            self.chat_template_kwargs.setdefault(
                "enable_thinking", self.thinking.type != "disabled"
            )
        messages = (
            [pb.Message(role="system", content=text_of(self.system, "system"))]
            if self.system
            else []
        )
        messages += [each for message in self.messages for each in message.to_protos()]
        begun = (
            len(messages) > 1 and messages[-1].role == "assistant" and not messages[-1].tool_calls
        )
        prefix = messages.pop().content if begun else ""
        tools = [
            tool(
                each.type.replace("custom", "function"),
                each.name,
                each.description,
                each.input_schema,
                each.strict,
            )
            for each in self.tools
        ]
        mode = "required" if choice.type in ("any", "tool") else choice.type
        chat = self.chat(messages, tools, mode, choice.name, not choice.disable_parallel_tool_use)
        chat.answer_prefix = prefix
        return chat


class _Request(_Conversation):
    max_tokens: Count
    stop_sequences: list[str] = []

    def to_proto(self) -> pb.GenerateRequest:
        form = self.output_config.format or self.output_format
        request = self.request(self.max_tokens, form.body if form else None, self.stop_sequences)
        request.chat.CopyFrom(self.to_chat())
        return request


def _usage(prompt_tokens: int, cached_tokens: int, output_tokens: int) -> Json:
    # Anthropic's input_tokens leaves out what was read from the cache.
    counts = {
        "input_tokens": prompt_tokens - cached_tokens,
        "cache_read_input_tokens": cached_tokens,
    }
    return counts | {"cache_creation_input_tokens": 0, "output_tokens": output_tokens}


class _Dialect(BlocksDialect):
    _DELTAS = {
        "reasoning": ("thinking_delta", "thinking"),
        "text": ("text_delta", "text"),
        "call": ("input_json_delta", "partial_json"),
    }

    def __init__(self, body: _Request) -> None:
        super().__init__()
        self._stops = body.stop_sequences
        self._head = {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": body.model,
        }

    def encode(self, events: Iterator[Json]) -> bytes:
        return b"".join(event(each, each["type"]) for each in events)

    def _content(self, block: Block) -> Json:
        if block.kind == "call":  # partial, for a call that max_tokens cut
            arguments = pydantic_core.from_json(block.text or "{}", allow_partial=True)
            return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}
        if block.kind == "reasoning":
            return {"type": "thinking", "thinking": block.text, "signature": ""}
        return {"type": "text", "text": block.text}

    def _ending(self, finish: pb.Finish) -> Json:
        if finish.reason == pb.FINISH_REASON_STOP and finish.stop and finish.stop in self._stops:
            return {"stop_reason": "stop_sequence", "stop_sequence": finish.stop}
        reasons = {pb.FINISH_REASON_LENGTH: "max_tokens", pb.FINISH_REASON_TOOL_CALLS: "tool_use"}
        return {"stop_reason": reasons.get(finish.reason, "end_turn"), "stop_sequence": None}

    def begun(self, prompt: pb.Prompt) -> Iterator[Json]:
        empty: Json = {
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": _usage(prompt.tokens, prompt.cached_tokens, 0),
        }
        yield {"type": "message_start", "message": self._head | empty}

    def opened(self, block: Block) -> Iterator[Json]:
        yield {
            "type": "content_block_start",
            "index": block.index,
            "content_block": self._content(block),
        }

    def grew(self, block: Block, text: str) -> Iterator[Json]:
        kind, key = self._DELTAS[block.kind]
        yield {
            "type": "content_block_delta",
            "index": block.index,
            "delta": {"type": kind, key: text},
        }

    def closed(self, block: Block, finish: pb.Finish) -> Iterator[Json]:
        yield {"type": "content_block_stop", "index": block.index}

    def ended(self, finish: pb.Finish) -> Iterator[Json]:
        yield {
            "type": "message_delta",
            "delta": self._ending(finish),
            "usage": self.result(finish)["usage"],
        }
        yield {"type": "message_stop"}

    def result(self, finish: pb.Finish) -> Json:
        usage = _usage(
            finish.usage.prompt_tokens, finish.usage.cached_tokens, finish.usage.completion_tokens
        )
        return {
            **self._head,
            "content": list(map(self._content, self.blocks)),
            **self._ending(finish),
            "usage": usage,
        }

    def error_events(self, error: HostlerError) -> bytes:
        return event(anthropic_error(error), "error")


@routes.post("/v1/messages")
async def messages(request: web.Request) -> web.StreamResponse:
    body = await read_body(request, _Request)
    return await respond(request, _Dialect(body), body.to_proto(), streamed=body.stream)


@routes.post("/v1/messages/count_tokens")
async def count_tokens(request: web.Request) -> web.Response:
    body = await read_body(request, _Conversation)
    counted = await infer(request, pb.TokenizeRequest(model=body.model, chat=body.to_chat()))
    return reply({"input_tokens": len(counted.tokens)})
