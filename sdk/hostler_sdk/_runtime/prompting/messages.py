"""A chat's messages and tools as the plain data that templates read."""

import json
from typing import Any

from hostler_sdk.v1 import backend_pb2 as pb

Message = dict[str, Any]
Tool = dict[str, Any]


def offered_tools(chat: pb.Chat) -> list[pb.Tool]:
    return [] if chat.tool_choice == pb.TOOL_CHOICE_NONE else list(chat.tools)


def must_call(chat: pb.Chat) -> bool:
    return chat.tool_choice == pb.TOOL_CHOICE_REQUIRED or bool(chat.required_tool)


def parameters_of(tool: pb.Tool) -> dict[str, Any]:
    return dict(json.loads(tool.parameters or "{}")) or {"type": "object", "properties": {}}


def plain_tools(chat: pb.Chat) -> list[Tool]:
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


def plain_messages(chat: pb.Chat) -> list[Message]:
    return [_plain_message(message) for message in chat.messages]


def _plain_message(message: pb.Message) -> Message:
    calls = [
        {
            "id": call.id,
            "type": "function",
            "function": {"name": call.name, "arguments": arguments_of(call.arguments)},
        }
        for call in message.tool_calls
    ]
    optional = {"name": message.name, "reasoning_content": message.reasoning, "tool_calls": calls}
    plain = {"role": message.role, "content": message.content}
    if message.role == "tool":
        plain["tool_call_id"] = message.tool_call_id
    return plain | {key: value for key, value in optional.items() if value}


def arguments_of(text: str) -> dict[str, Any]:
    """Templates need an object, also for a call that was cut off at max_tokens."""
    try:
        arguments = json.loads(text or "{}")
        json.dumps(arguments, ensure_ascii=False).encode()  # half a surrogate pair is no text
    except (ValueError, RecursionError):
        arguments = None
    return arguments if isinstance(arguments, dict) else {"incomplete_arguments": text}
