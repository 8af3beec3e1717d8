"""/api/chat and /api/generate."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, NamedTuple

from aiohttp import web

from hostler.access import Caller, allow
from hostler.limits import MAX_MESSAGES, MAX_PICTURES
from hostler.rest.answers import Generation, respond
from hostler.rest.bodies import read_body
from hostler.rest.content import fill, picture_in
from hostler.rest.generating import add_tool, continue_last_turn
from hostler.rest.keys import SUPERVISOR
from hostler.rest.ollama.fields import Inference
from hostler.rest.ollama.lines import OllamaDialect
from hostler.rest.openai.chat import Tool
from hostler.rest.replies import JSON_LINES, reply
from hostler.rest.shapes import Body, Count, Items, Json, Strings, at_most, json_text, refuse
from hostler_sdk import HostlerError
from hostler_sdk.v1 import backend_pb2 as pb

routes = web.RouteTableDef()
_Pictures = Annotated[Strings, at_most(MAX_PICTURES)]


class _Nothing(NamedTuple):
    """A request with no input, which only loads or unloads its model."""

    model: str
    keep_alive: float | None
    dialect: OllamaDialect


class _Generating(Inference):
    stream: bool = True
    format: Literal["", "json"] | Json = ""
    think: bool | str | None = None
    logprobs: bool = False
    top_logprobs: Count = 0

    def request(self) -> pb.GenerateRequest:
        request = pb.GenerateRequest(
            model=self.model,
            truncate=self.truncate,
            keep_alive_seconds=self.keep_alive_seconds,
            logprobs=self.top_logprobs if self.logprobs else None,
        )
        self.options.fill(request)
        if self.format != "":
            schema = {"type": "object"} if self.format == "json" else self.format
            request.constraint.json_schema = json_text(schema)
        return request

    def set_thinking(self, chat: pb.Chat) -> None:
        if self.think is True:
            chat.template_variables = json_text({"enable_thinking": True})
        elif self.think is not None:
            chat.reasoning_effort = self.think or "none"

    def result(self, request: pb.GenerateRequest | None, *, is_chat: bool) -> Generation | _Nothing:
        dialect = OllamaDialect(self.model, is_chat=is_chat, scored=self.logprobs)
        if request is None:
            return _Nothing(self.model, self.keep_alive_seconds, dialect)
        return Generation(request, dialect, self.stream, content_type=JSON_LINES)


class _Function(Body):
    name: str
    arguments: Json | str = {}
    index: Any = None


class _Call(Body):
    id: str = ""
    type: Any = None
    function: _Function


class _Message(Body):
    role: str
    content: str = ""
    thinking: str = ""
    images: _Pictures = []
    tool_calls: Items[_Call] = Items()
    tool_name: str = ""
    tool_call_id: str = ""


def _fill(message: pb.Message, images: list[str], text: str) -> None:
    fill(message, [*(picture_in(each, "images") for each in images), text])


class _Chat(_Generating):
    messages: Annotated[Items[_Message], at_most(MAX_MESSAGES)] = Items()
    tools: Items[Tool] = Items()

    def translate(self) -> Generation | _Nothing:
        if not self.messages:
            return self.result(None, is_chat=True)
        request = self.request()
        self.set_thinking(request.chat)
        for tool in self.tools:
            function = tool.function
            add_tool(
                request.chat,
                tool.type or "function",
                function.name,
                function.description,
                function.parameters,
                function.strict,
            )
        self._add_messages(request.chat)
        if not request.HasField("constraint"):
            continue_last_turn(request.chat)
        return self.result(request, is_chat=True)

    def _add_messages(self, chat: pb.Chat) -> None:
        """Calls may have no ids. A result then names its tool, or comes in the calls' order."""
        unanswered: dict[str, str] = {}  # the tools' names, by the calls' ids
        for position, given in enumerate(self.messages):
            message = chat.messages.add(role=given.role.lower(), reasoning=given.thinking)
            _fill(message, given.images, given.content)
            if given.tool_calls:
                unanswered = {}
            for number, call in enumerate(given.tool_calls):
                call_id, function = call.id or f"call_{position}_{number}", call.function
                arguments = (
                    function.arguments
                    if isinstance(function.arguments, str)
                    else json_text(function.arguments)
                )
                message.tool_calls.add(id=call_id, name=function.name, arguments=arguments)
                unanswered[call_id] = function.name
            if message.role == "tool":
                named = (each for each, name in unanswered.items() if given.tool_name in ("", name))
                message.tool_call_id = given.tool_call_id or next(named, "")
                message.name = unanswered.pop(message.tool_call_id, given.tool_name)


class _Generate(_Generating):
    prompt: str = ""
    suffix: str = ""
    system: str = ""
    template: str = ""
    raw: bool = False
    images: _Pictures = []
    context: Any = None

    @property
    def _is_plain(self) -> bool:
        return self.raw or bool(self.suffix) or "".join(self.template.split()) == "{{.Prompt}}"

    def ignored_fields(self) -> Iterator[str]:
        yield from super().ignored_fields()
        yield from (name for name in ("system", "think") if self._is_plain and getattr(self, name))

    def translate(self) -> Generation | _Nothing:
        if not (self.prompt or self.suffix or self.images):
            return self.result(None, is_chat=False)
        if self.context:
            raise refuse(
                "context", "send the conversation to /api/chat, which computes only what is new."
            )
        request = self.request()
        if self._is_plain:
            if self.images:
                raise refuse("images", "not with raw or suffix.")
            request.MergeFrom(pb.GenerateRequest(prompt=self.prompt, suffix=self.suffix or None))
        elif self.template:
            raise refuse("template", "Go templates are not interpreted. Write it out, and set raw.")
        else:
            self.set_thinking(request.chat)
            if self.system:
                request.chat.messages.add(role="system", content=self.system)
            _fill(request.chat.messages.add(role="user"), self.images, self.prompt)
        return self.result(request, is_chat=False)


@routes.post("/api/chat")
@allow(Caller.CLIENT)
async def chat(request: web.Request) -> web.StreamResponse:
    return await _serve(request, await read_body(request, _Chat, _Chat.translate))


@routes.post("/api/generate")
@allow(Caller.CLIENT)
async def generate(request: web.Request) -> web.StreamResponse:
    asked = await read_body(request, _Generate, _Generate.translate)
    try:
        return await _serve(request, asked)
    except HostlerError as error:
        # Ollama gives a base model, which has no template, the prompt as it is.
        if not isinstance(asked, Generation) or (error.code, error.param) != (
            "unsupported",
            "messages",
        ):
            raise
        (question, *others) = asked.request.chat.messages
        if others or question.images:
            raise
        asked.request.prompt = question.content
        return await respond(request, asked)


async def _serve(request: web.Request, asked: Generation | _Nothing) -> web.StreamResponse:
    if isinstance(asked, Generation):
        return await respond(request, asked)
    supervisor = request.app[SUPERVISOR]
    if asked.keep_alive == 0:
        await supervisor.expire(asked.model)
    else:
        await supervisor.load(asked.model, keep_alive=asked.keep_alive, afresh=False)
    ending = {"done": True, "done_reason": "unload" if asked.keep_alive == 0 else "load"}
    return reply(asked.dialect.line(pb.GenerateChunk()) | ending)
