"""A conversation as its model's template wants it, tools included."""

import functools
import hashlib
import itertools
import json
from collections.abc import Iterable, Mapping
from typing import Any

from hostler_sdk._plugin import ToolFormat
from hostler_sdk._runtime.parsing.tool_formats import FAMILIES, GENERIC, squeeze, write_calls
from hostler_sdk._runtime.prompting.templates import ChatTemplate
from hostler_sdk._shared.errors import HostlerError
from hostler_sdk.v1 import backend_pb2 as pb

Messages = list[dict[str, Any]]
Conversation = dict[str, Any]  # "variables" for the template, and the answer's "prefix"

_SAMPLE = pb.Chat(
    tools=[
        pb.Tool(
            name="probe",
            description="A sample tool.",
            parameters='{"type": "object", "properties": {}}',
        )
    ],
    messages=[
        pb.Message(role="user", content="Call it."),
        pb.Message(
            role="assistant",
            tool_calls=[pb.ToolCall(id="abcdef123", name="probe", arguments='{"a": 1}')],
        ),
        pb.Message(role="tool", tool_call_id="abcdef123", content="Done."),
    ],
)


def offered_tools(chat: pb.Chat) -> list[pb.Tool]:
    return [] if chat.tool_choice == pb.TOOL_CHOICE_NONE else list(chat.tools)


def must_call(chat: pb.Chat) -> bool:
    return chat.tool_choice == pb.TOOL_CHOICE_REQUIRED or bool(chat.required_tool)


def parameters_of(tool: pb.Tool) -> dict[str, Any]:
    return dict(json.loads(tool.parameters or "{}")) or {"type": "object", "properties": {}}


class ChatRenderer:
    def __init__(
        self,
        source: str,
        tool_source: str | None,
        variables: Mapping[str, Any],
        formats: Iterable[ToolFormat] = (),
    ) -> None:
        """Raises what ChatTemplate does."""
        self._template = ChatTemplate(source, variables)
        self._tool_source = tool_source or source
        self._tool_template = (
            ChatTemplate(tool_source, variables) if tool_source else self._template
        )
        self._formats = (*formats, *FAMILIES)

    @functools.cached_property
    def tool_format(self) -> ToolFormat:
        """The model's own, if its template shows tools and writes calls in a way that we know."""
        try:
            rendered = self._tool_template.render(_messages(_SAMPLE, 0), tools=_tools(_SAMPLE))
        except HostlerError:
            return GENERIC
        written = squeeze(rendered)
        if squeeze(_SAMPLE.tools[0].description) not in written:
            return GENERIC

        def is_used(style: ToolFormat) -> bool:
            if style.recognised_by:
                return style.recognised_by in self._tool_source and style.trigger in written
            # A format with no marker of its own must not be taken for the inside of another's.
            sample = squeeze(f'{style.opening}probe{style.middle}{{"a": 1}}')
            return sample in written and not (style.only_at_start and f"[{sample}" in written)

        return next(filter(is_used, self._formats), GENERIC)

    def _shows(self, role: str, tools: list[Any] | None) -> bool:
        messages = [{"role": role, "content": "A sample."}]
        if role != "user":
            messages.append({"role": "user", "content": "Hi"})
        try:
            return "A sample." in self._template.render(messages, tools=tools)
        except HostlerError:
            return False

    @functools.cached_property
    def _no_tools(self) -> list[Any] | None:
        """None, as in transformers; but a template made only for tools needs a list."""
        if "tools" not in self._tool_source or self._shows("user", None):
            return None
        return [] if self._shows("user", []) else None

    @functools.cached_property
    def _takes_system(self) -> bool:
        return self._shows("system", self._no_tools)

    def conversation(self, chat: pb.Chat) -> Conversation:
        tools = _tools(chat)
        involves_tools = tools or any(
            message.tool_calls or message.role == "tool" for message in chat.messages
        )
        messages = _messages(chat, self.tool_format.id_length if involves_tools else 0)
        if involves_tools and self.tool_format is GENERIC:
            teaching_role = "system" if self._takes_system else "user"
            messages = _taught(messages, tools, teaching_role)
            tools = []
        variables = {
            **json.loads(chat.template_variables or "{}"),
            "messages": messages,
            "tools": tools or self._no_tools,
        }
        return {"variables": variables, "prefix": chat.answer_prefix}

    def render(self, conversation: Conversation) -> str:
        variables = conversation["variables"]
        template = self._tool_template if variables["tools"] else self._template
        return template.render(**variables) + str(conversation["prefix"])


def _tools(chat: pb.Chat) -> list[dict[str, Any]]:
    return [
        {
            "type": "function",
            "function": {
                "name": tool.name,
                "description": tool.description,
                "parameters": parameters_of(tool),
            },
        }
        for tool in offered_tools(chat)
    ]


def _messages(chat: pb.Chat, id_length: int) -> Messages:
    def fitted(call_id: str) -> str:
        fits = not id_length or (len(call_id) == id_length and call_id.isalnum())
        return call_id if fits else hashlib.sha256(call_id.encode()).hexdigest()[:id_length]

    def one(message: pb.Message) -> dict[str, Any]:
        calls = [
            {
                "id": fitted(call.id),
                "type": "function",
                "function": {"name": call.name, "arguments": json.loads(call.arguments or "{}")},
            }
            for call in message.tool_calls
        ]
        optional = {
            "name": message.name,
            "reasoning_content": message.reasoning,
            "tool_calls": calls,
            "tool_call_id": message.role == "tool" and fitted(message.tool_call_id),
        }
        present = {key: value for key, value in optional.items() if value}
        return {"role": message.role, "content": message.content, **present}

    return list(map(one, chat.messages))


def _taught(messages: Messages, tools: list[dict[str, Any]], teaching_role: str) -> Messages:
    """The same conversation in plain turns, for a template that knows nothing of tools."""
    names = {
        call["id"]: call["function"]["name"]
        for each in messages
        for call in each.get("tool_calls", ())
    }
    turns = []
    for message in messages:
        role, text = message["role"], message["content"]
        if role == "tool":
            name = names.get(message["tool_call_id"], "the call")
            role, text = "user", f"Result of {name}: {text}"
        elif functions := [call["function"] for call in message.get("tool_calls", ())]:
            calls = [
                (function["name"], json.dumps(function["arguments"], ensure_ascii=False))
                for function in functions
            ]
            written = write_calls(GENERIC, calls)
            text = f"{text}\n{written}".lstrip()
        turns.append((role, text))
    if tools:
        listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        example = write_calls(GENERIC, [("TOOL_NAME", '{"ARGUMENT": "VALUE"}')])
        lesson = (
            f"You can call these tools:\n{listing}\n"
            f"To call one or more, reply with only this JSON:\n{example}\n"
            "If you need no tool, answer as usual."
        )
        first_role, _ = turns[0]
        turns.insert(1 if first_role == "system" else 0, (teaching_role, lesson))
    # Many templates insist that the roles alternate.
    merged = itertools.groupby(turns, key=lambda turn: turn[0])
    return [
        {"role": role, "content": "\n\n".join(text for _, text in group)} for role, group in merged
    ]
