"""/v1/responses: its request. It stores no state."""

import itertools
from collections.abc import Iterable
from typing import Any, Literal

from aiohttp import web
from pydantic import Field

from hostler.access import Caller, allow
from hostler.limits import MAX_TOOLS, check_count
from hostler.offloading import LARGE_BYTES
from hostler.rest.answers import Generation, respond
from hostler.rest.bodies import read_body
from hostler.rest.generating import (
    Content,
    Generating,
    add_tool,
    require_content,
    text_of,
    texts_of,
)
from hostler.rest.keys import TRACE
from hostler.rest.openai.chat import tool_choice_of
from hostler.rest.openai.choices import schema_for
from hostler.rest.openai.response_events import ResponsesDialect
from hostler.rest.shapes import Body, Count, Items, Json, joined, refuse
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
_ECHOED = (
    "model",
    "instructions",
    "max_output_tokens",
    "parallel_tool_calls",
    "temperature",
    "top_p",
    "truncation",
    "metadata",
)


class _Item(Body):
    type: str = "message"
    role: str = ""
    content: Content | None = None
    call_id: str = ""
    name: str = ""
    arguments: str = ""
    output: Content = ""
    id: Any = None
    status: Any = None
    summary: Any = None

    @property
    def is_the_assistants(self) -> bool:
        if self.type == "message":
            return self.role == "assistant"
        return self.type in ("reasoning", "function_call")


class _Tool(Body):
    type: str
    name: str = ""
    description: str = ""
    parameters: Json = {}
    strict: bool = False

    @property
    def chosen_name(self) -> str:
        return self.name


class _Format(Body):
    type: Literal["text", "json_object", "json_schema"]
    body: Json | None = Field(None, alias="schema")
    name: str = ""
    description: str = ""
    strict: bool = True


class _Text(Body):
    format: _Format = _Format.model_validate({"type": "text"})


class _Request(Generating):
    input: str | Items[_Item]
    instructions: str | None = None
    max_output_tokens: Count | None = None
    tools: Items[_Tool] = Items()
    tool_choice: Literal["auto", "none", "required"] | _Tool = "auto"
    parallel_tool_calls: bool = True
    text: _Text = _Text()
    truncation: Literal["auto", "disabled"] = "disabled"

    def translate(self, body_size: int) -> Generation:
        self.refuse_any_of(_REFUSED)
        check_count("tools", len(self.tools), MAX_TOOLS)
        form = self.text.format
        schema = schema_for(form.type, form.body, "text.format.schema")
        request = self.request(self.max_output_tokens, schema)
        request.truncate |= self.truncation == "auto"
        chat = request.chat
        self.set_up_chat(chat, *tool_choice_of(self.tool_choice), self.parallel_tool_calls)
        for tool in self.tools:
            add_tool(chat, tool.type, tool.name, tool.description, tool.parameters, tool.strict)
        if self.instructions:
            chat.messages.add(role="system", content=self.instructions)
        if isinstance(self.input, str):
            chat.messages.add(role="user", content=self.input)
        else:
            _add_items(chat, self.input)
        dialect = ResponsesDialect(self._echo(), echo_is_large=body_size > LARGE_BYTES)
        return Generation(request, dialect, self.stream)

    def _echo(self) -> Json:
        """The fields that a response repeats."""
        choice = self.tool_choice
        return {
            **{name: getattr(self, name) for name in _ECHOED},
            "tools": [dict(tool) for tool in self.tools],
            "tool_choice": choice if isinstance(choice, str) else dict(choice),
            "text": self.text.model_dump(by_alias=True, exclude_unset=True),
        }


def _add_items(chat: pb.Chat, items: Iterable[_Item]) -> None:
    # One turn's reasoning, text and calls come as separate items.
    runs = itertools.groupby(enumerate(items), key=lambda pair: pair[1].is_the_assistants)
    for is_the_assistants, run in runs:
        if is_the_assistants:
            _add_assistant(chat, (item for _, item in run))
        else:
            for position, item in run:
                _add_other(chat, item, f"input[{position}]")


def _add_assistant(chat: pb.Chat, items: Iterable[_Item]) -> None:
    message = chat.messages.add(role="assistant")
    texts: dict[str, list[str]] = {"message": [], "reasoning": []}
    for item in items:
        if item.type == "function_call":
            message.tool_calls.add(id=item.call_id, name=item.name, arguments=item.arguments)
            continue
        for position, text in enumerate(texts_of(item.content or "", "input.content")):
            texts[item.type] += ["\n", text] if position else [text]
    message.content, message.reasoning = joined(texts["message"]), joined(texts["reasoning"])


def _add_other(chat: pb.Chat, item: _Item, param: str) -> None:
    if item.type == "message":
        require_content(item.role, item.content is not None, param)
        chat.messages.add(role=item.role, content=text_of(item.content or "", "input.content"))
    elif item.type == "function_call_output":
        output = text_of(item.output, "input.output")
        chat.messages.add(role="tool", tool_call_id=item.call_id, content=output)
    else:
        why = f"it has an item of type {item.type[:40]!r}. Send messages, calls and their outputs."
        raise refuse("input", why)


@routes.post("/v1/responses")
@allow(Caller.CLIENT)
async def responses(request: web.Request) -> web.StreamResponse:
    trace = request[TRACE]
    generation = await read_body(request, _Request, lambda body: body.translate(trace.body_size))
    return await respond(request, generation)
