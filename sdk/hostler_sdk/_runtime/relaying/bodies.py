"""A GenerateRequest as the body of a request to OpenAI's API."""

import base64
import io
import json
from typing import Any

from hostler_sdk._runtime.prompting.messages import (
    arguments_of,
    must_call,
    offered_tools,
    plain_tools,
)
from hostler_sdk._runtime.prompting.pictures import note_if_unreadable
from hostler_sdk._runtime.prompting.probes import thinking_switches
from hostler_sdk._runtime.prompting.prompts import drop_old_turns
from hostler_sdk.v1 import backend_pb2 as pb

Body = dict[str, Any]
# Templates that take an effort know these three, and some refuse any other.
_USUAL_EFFORTS = {"minimal": "low", "xhigh": "high", "max": "high"}
_KEPT_SHARE = 0.7  # of an input that is too long, at each try


def body_of(request: pb.GenerateRequest, model: str) -> Body:
    """Without the stop strings: a server would not say which one it met."""
    body: Body = {"model": model, "stream": True, "stream_options": {"include_usage": True}}
    # Null lifts the default of 16 that OpenAI's API has for a plain prompt.
    body["max_tokens"] = request.max_tokens if request.HasField("max_tokens") else None
    for field, value in request.sampling.ListFields():
        body[field.name] = value
    if "repeat_penalty" in body:
        body["repetition_penalty"] = body.pop("repeat_penalty")
    if "logit_bias" in body:
        body["logit_bias"] = {str(token): bias for token, bias in body["logit_bias"].items()}
    if request.constraint.HasField("json_schema"):
        named = {"name": "answer", "schema": json.loads(request.constraint.json_schema)}
        body["response_format"] = {"type": "json_schema", "json_schema": named}
    if request.HasField("chat"):
        return body | _conversation(request.chat) | _tools(request.chat) | _variables(request.chat)
    return body | {"prompt": request.prompt}


def _conversation(chat: pb.Chat) -> Body:
    messages = [_message(each, f"messages[{n}]") for n, each in enumerate(chat.messages)]
    if not chat.answer_prefix:
        return {"messages": messages}
    messages.append({"role": "assistant", "content": chat.answer_prefix})
    return {"messages": messages, "continue_final_message": True, "add_generation_prompt": False}


def _message(message: pb.Message, param: str) -> Body:
    calls = [
        {
            "id": call.id,
            "type": "function",
            "function": {"name": call.name, "arguments": json.dumps(arguments_of(call.arguments))},
        }
        for call in message.tool_calls
    ]
    optional = {
        "name": message.name,
        "tool_calls": calls,
        "tool_call_id": message.tool_call_id,
        "reasoning_content": message.reasoning,
    }
    content = _parts(message, param) if message.images else message.content
    given = {key: value for key, value in optional.items() if value}
    return {"role": message.role, "content": content, **given}


def _parts(message: pb.Message, param: str) -> list[Body]:
    parts: list[Body] = []
    done = 0
    for number, image in enumerate(message.images):
        parts.append({"type": "text", "text": message.content[done : image.position]})
        done = max(done, image.position)
        if message.role == "tool" and (note := note_if_unreadable(image.data)):
            parts.append({"type": "text", "text": note})
        else:
            url = _data_url(image.data, f"{param}.images[{number}]")
            parts.append({"type": "image_url", "image_url": {"url": url}})
    parts.append({"type": "text", "text": message.content[done:]})
    return [part for part in parts if part.get("text") != ""]


def _data_url(data: bytes, param: str) -> str:
    """As an upright, opaque PNG, since servers differ in the files that they read, and how."""
    from hostler_sdk._runtime.media.pictures import decode

    file = io.BytesIO()
    decode(data, param).save(file, "PNG", compress_level=1)
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def _tools(chat: pb.Chat) -> Body:
    if not offered_tools(chat):
        return {}
    tools = plain_tools(chat)
    for tool, plain in zip(chat.tools, tools, strict=True):
        if tool.strict:
            plain["function"]["strict"] = True
    choice: Any = "required" if must_call(chat) else "auto"
    if chat.required_tool:
        choice = {"type": "function", "function": {"name": chat.required_tool}}
    body = {"tools": tools, "tool_choice": choice}
    if chat.single_tool_call or chat.required_tool:
        body["parallel_tool_calls"] = False
    return body


def _variables(chat: pb.Chat) -> Body:
    effort, body = chat.reasoning_effort, {}
    variables: Body = thinking_switches(on=effort != "none") if effort else {}
    if effort and effort != "none":
        body["reasoning_effort"] = _USUAL_EFFORTS.get(effort, effort)
    variables |= json.loads(chat.template_variables or "{}")
    return body | {"chat_template_kwargs": variables} if variables else dict(body)


def shorten(request: pb.GenerateRequest) -> bool:
    """Drop a part of the input's start. False if nothing more can go."""
    if not request.HasField("chat"):
        kept = int(len(request.prompt) * _KEPT_SHARE)
        request.prompt = request.prompt[-kept:] if kept else ""
        return bool(kept)

    def size(messages: list[pb.Message]) -> int:
        return sum(message.ByteSize() for message in messages)

    messages = list(request.chat.messages)
    limit = size(messages) * _KEPT_SHARE
    fewer = drop_old_turns(messages, lambda some: size(some) <= limit)
    if len(fewer) == len(messages):
        return False
    kept_chat = pb.Chat(messages=fewer)
    del request.chat.messages[:]
    request.chat.MergeFrom(kept_chat)
    return True
