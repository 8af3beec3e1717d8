"""/v1/responses, without stored state."""

import itertools
import secrets
import time
from collections.abc import Iterator
from typing import Any, Literal

from aiohttp import web
from pydantic import Field

from hostler.rest.blocks import Block, BlocksDialect
from hostler.rest.errors import openai_error
from hostler.rest.exchange import Body, Count, event, read_body, refuse
from hostler.rest.generating import Generating, Json, TextPart, respond, text_of, tool
from hostler.rest.openai.choices import ANY_OBJECT
from hostler.supervisor.requests import invalid
from hostler_sdk import HostlerError
from hostler_sdk.v1 import backend_pb2 as pb

routes = web.RouteTableDef()
_STATELESS = "hostler stores no responses. Send the whole conversation in input."
_REFUSED = {
    "previous_response_id": _STATELESS,
    "conversation": _STATELESS,
    "background": "hostler stores no responses. Stream instead.",
    "prompt": "hostler stores no prompts. Send the text in instructions or input.",
    "top_logprobs": "use /v1/chat/completions for log-probabilities.",
}


class _Item(Body):
    type: str = "message"
    role: str = ""
    content: str | list[TextPart] = ""
    call_id: str = ""
    name: str = ""
    arguments: str = ""
    output: str | list[TextPart] = ""
    id: Any = None
    status: Any = None
    summary: Any = None


class _Tool(Body):
    type: str
    name: str = ""
    description: str = ""
    parameters: Json = {}
    strict: bool = False


class _Format(Body):
    type: Literal["text", "json_object", "json_schema"]
    body: Json | None = Field(None, alias="schema")
    name: str = ""
    description: str = ""
    strict: bool = True


class _Text(Body):
    format: _Format = _Format.model_validate({"type": "text"})


class _Request(Generating):
    input: str | list[_Item]
    instructions: str | None = None
    max_output_tokens: Count | None = None
    tools: list[_Tool] = []
    tool_choice: Literal["auto", "none", "required"] | _Tool = "auto"
    parallel_tool_calls: bool = True
    text: _Text = _Text()
    truncation: Literal["auto", "disabled"] = "disabled"

    def to_proto(self) -> pb.GenerateRequest:
        for name, value in (self.model_extra or {}).items():
            if value and name in _REFUSED:
                raise refuse(name, _REFUSED[name])
        form = self.text.format
        if form.type == "json_schema" and form.body is None:
            raise invalid("text.format.schema", "is missing.")
        choice, name = (
            (self.tool_choice, "")
            if isinstance(self.tool_choice, str)
            else ("required", self.tool_choice.name)
        )
        if not isinstance(self.tool_choice, str) and not name:
            raise refuse(
                "tool_choice", "in this form. Send auto, none, required, or a function's name."
            )
        request = self.request(
            self.max_output_tokens,
            {"text": None, "json_object": ANY_OBJECT}.get(form.type, form.body),
        )
        request.truncate |= self.truncation == "auto"
        tools = [
            tool(each.type, each.name, each.description, each.parameters, each.strict)
            for each in self.tools
        ]
        request.chat.CopyFrom(
            self.chat(self._messages(), tools, choice, name, self.parallel_tool_calls)
        )
        return request

    def _messages(self) -> list[pb.Message]:
        messages = (
            [pb.Message(role="system", content=self.instructions)] if self.instructions else []
        )

        def assistant() -> pb.Message:
            """One turn's reasoning, text and calls come as separate items."""
            if not messages or messages[-1].role != "assistant":
                messages.append(pb.Message(role="assistant"))
            return messages[-1]

        for item in (
            [_Item(role="user", content=self.input)] if isinstance(self.input, str) else self.input
        ):
            text = text_of(item.content, "input.content")
            if item.type == "message" and item.role == "assistant":
                assistant().content += text
            elif item.type == "message":
                messages.append(pb.Message(role=item.role, content=text))
            elif item.type == "reasoning":
                assistant().reasoning += text
            elif item.type == "function_call":
                assistant().tool_calls.add(
                    id=item.call_id, name=item.name, arguments=item.arguments
                )
            elif item.type == "function_call_output":
                messages.append(
                    pb.Message(
                        role="tool",
                        tool_call_id=item.call_id,
                        content=text_of(item.output, "input.output"),
                    )
                )
            else:
                raise refuse(
                    "input",
                    f"it has an item of type {item.type[:40]!r}. Send messages, calls and their outputs.",
                )
        return messages


class _Dialect(BlocksDialect):
    _EVENTS = {
        "reasoning": "reasoning_text",
        "text": "output_text",
        "call": "function_call_arguments",
    }

    def __init__(self, body: _Request) -> None:
        super().__init__()
        self._token = secrets.token_hex(12)
        self._numbers = itertools.count()
        self._done: list[Json] = []
        echoed = {
            "model",
            "instructions",
            "max_output_tokens",
            "parallel_tool_calls",
            "temperature",
            "top_p",
            "truncation",
        }
        self._head = {
            "id": f"resp_{self._token}",
            "object": "response",
            "created_at": int(time.time()),
            **body.model_dump(include={*echoed, "tools", "tool_choice", "metadata"}),
            "text": body.text.model_dump(by_alias=True, exclude_unset=True),
            "store": False,
            "error": None,
            "incomplete_details": None,
        }

    def encode(self, events: Iterator[Json]) -> bytes:
        return b"".join(
            event({**each, "sequence_number": next(self._numbers)}, each["type"]) for each in events
        )

    def _place(self, block: Block) -> Json:
        prefix = {"reasoning": "rs", "text": "msg", "call": "fc"}[block.kind]
        return {"item_id": f"{prefix}_{self._token}{block.index}", "output_index": block.index}

    def _part(self, block: Block) -> Json:
        return {"type": self._EVENTS[block.kind], "text": block.text} | (
            {"annotations": []} if block.kind == "text" else {}
        )

    def _item(self, block: Block, status: str) -> Json:
        item = {"id": self._place(block)["item_id"], "status": status}
        if block.kind == "call":
            return item | {
                "type": "function_call",
                "call_id": block.call_id,
                "name": block.name,
                "arguments": block.text,
            }
        item["content"] = [] if status == "in_progress" else [self._part(block)]
        return item | (
            {"type": "message", "role": "assistant"}
            if block.kind == "text"
            else {"type": "reasoning", "summary": []}
        )

    def _content_event(self, block: Block, suffix: str, **fields: Any) -> Json:
        extra = {
            "call": {},
            "reasoning": {"content_index": 0},
            "text": {"content_index": 0, "logprobs": []},
        }[block.kind]
        return {
            "type": f"response.{self._EVENTS[block.kind]}.{suffix}",
            **self._place(block),
            **extra,
            **fields,
        }  # type: ignore[dict-item]

    def _part_events(self, block: Block, suffix: str) -> Iterator[Json]:
        if block.kind != "call":
            yield {
                "type": f"response.content_part.{suffix}",
                **self._place(block),
                "content_index": 0,
                "part": self._part(block),
            }

    def begun(self, prompt: pb.Prompt) -> Iterator[Json]:
        for name in ("created", "in_progress"):
            yield {
                "type": f"response.{name}",
                "response": {**self._head, "status": "in_progress", "output": []},
            }

    def opened(self, block: Block) -> Iterator[Json]:
        yield {
            "type": "response.output_item.added",
            "output_index": block.index,
            "item": self._item(block, "in_progress"),
        }
        yield from self._part_events(block, "added")

    def grew(self, block: Block, text: str) -> Iterator[Json]:
        yield self._content_event(block, "delta", delta=text)

    def closed(self, block: Block, finish: pb.Finish) -> Iterator[Json]:
        whole = (
            {"arguments": block.text, "name": block.name}
            if block.kind == "call"
            else {"text": block.text}
        )
        yield self._content_event(block, "done", **whole)
        yield from self._part_events(block, "done")
        self._done.append(self._item(block, _status(finish)))
        yield {
            "type": "response.output_item.done",
            "output_index": block.index,
            "item": self._done[-1],
        }

    def ended(self, finish: pb.Finish) -> Iterator[Json]:
        yield {"type": f"response.{_status(finish)}", "response": self.result(finish)}

    def result(self, finish: pb.Finish) -> Json:
        used = finish.usage
        usage = {
            "input_tokens": used.prompt_tokens,
            "input_tokens_details": {"cached_tokens": used.cached_tokens},
            "output_tokens": used.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": used.reasoning_tokens},
            "total_tokens": used.prompt_tokens + used.completion_tokens,
        }
        cut = {"reason": "max_output_tokens"} if _status(finish) == "incomplete" else None
        return {
            **self._head,
            "status": _status(finish),
            "incomplete_details": cut,
            "output": self._done,
            "usage": usage,
        }

    def error_events(self, error: HostlerError) -> bytes:
        # The SDKs raise on an event with an `error` member, and not on response.failed.
        details = openai_error(error)["error"]
        failed = {
            **self._head,
            "status": "failed",
            "output": self._done,
            "error": {"code": "server_error", "message": error.message},
        }
        return self.encode(
            iter(
                [
                    {**details, "type": "error", "error": details},
                    {"type": "response.failed", "response": failed},
                ]
            )
        )


def _status(finish: pb.Finish) -> str:
    return "incomplete" if finish.reason == pb.FINISH_REASON_LENGTH else "completed"


@routes.post("/v1/responses")
async def responses(request: web.Request) -> web.StreamResponse:
    body = await read_body(request, _Request)
    return await respond(request, _Dialect(body), body.to_proto(), streamed=body.stream)
