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
from hostler_sdk._runtime.prompting.probes import thinking_switches
from hostler_sdk._runtime.relaying.escaping import Escaper
from hostler_sdk.v1 import backend_pb2 as pb

Body = dict[str, Any]
# Templates that take an effort know these three, and some refuse any other.
_USUAL_EFFORTS = {"minimal": "low", "xhigh": "high", "max": "high"}


def body_of(request: pb.GenerateRequest, model: str, escaper: Escaper) -> Body:
    """Without the stop strings: a server would not say which one it met."""
    chat, is_chat = request.chat, request.HasField("chat")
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
        schema = json.loads(request.constraint.json_schema)
        # Some servers give a chat's schema to its template.
        named = {"name": "answer", "schema": escaper.escape(schema) if is_chat else schema}
        body["response_format"] = {"type": "json_schema", "json_schema": named}
    if is_chat:
        body |= _conversation(chat, escaper) | _tools(chat, escaper)
        return body | _variables(chat, escaper)
    return body | {"prompt": request.prompt}


def _conversation(chat: pb.Chat, escaper: Escaper) -> Body:
    messages = [_message(each, f"messages[{n}]", escaper) for n, each in enumerate(chat.messages)]
    if not chat.answer_prefix:
        return {"messages": messages}
    messages.append({"role": "assistant", "content": escaper.escape_answer(chat.answer_prefix)})
    return {"messages": messages, "continue_final_message": True, "add_generation_prompt": False}


def _message(message: pb.Message, param: str, escaper: Escaper) -> Body:
    optional = {
        "name": escaper.escape(message.name),
        "tool_calls": [_call(each, escaper) for each in message.tool_calls],
        "tool_call_id": escaper.escape(message.tool_call_id),
        "reasoning_content": escaper.escape(message.reasoning),
    }
    given = {key: value for key, value in optional.items() if value}
    if message.images:
        return {"role": message.role, "content": _parts(message, param, escaper), **given}
    content = escaper.escape_content(message, message.content)
    return {"role": message.role, "content": content, **given}


def _call(call: pb.ToolCall, escaper: Escaper) -> Body:
    # Escaped as values, since the server parses the JSON before its template writes it.
    arguments = json.dumps(escaper.escape(arguments_of(call.arguments)), ensure_ascii=False)
    function = {"name": escaper.escape(call.name), "arguments": arguments}
    return {"id": escaper.escape(call.id), "type": "function", "function": function}


def _parts(message: pb.Message, param: str, escaper: Escaper) -> list[Body]:
    def text(part: str) -> Body:
        return {"type": "text", "text": escaper.escape_content(message, part)}

    parts: list[Body] = []
    done = 0
    for number, image in enumerate(message.images):
        parts.append(text(message.content[done : image.position]))
        done = max(done, image.position)
        url = _data_url(image.data, f"{param}.images[{number}]")
        parts.append({"type": "image_url", "image_url": {"url": url}})
    parts.append(text(message.content[done:]))
    return [part for part in parts if part.get("text") != ""]


def _data_url(data: bytes, param: str) -> str:
    """As an upright, opaque PNG, since servers differ in the files that they read, and how."""
    from hostler_sdk._runtime.media.pictures import decode

    file = io.BytesIO()
    decode(data, param).save(file, "PNG", compress_level=1)
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def _tools(chat: pb.Chat, escaper: Escaper) -> Body:
    if not offered_tools(chat):
        return {}
    tools = plain_tools(chat)
    for tool, plain in zip(chat.tools, tools, strict=True):
        if tool.strict:
            plain["function"]["strict"] = True
    choice: Any = "required" if must_call(chat) else "auto"
    if chat.required_tool:
        choice = {"type": "function", "function": {"name": chat.required_tool}}
    body = {"tools": escaper.escape(tools), "tool_choice": escaper.escape(choice)}
    if chat.single_tool_call or chat.required_tool:
        body["parallel_tool_calls"] = False
    return body


def _variables(chat: pb.Chat, escaper: Escaper) -> Body:
    effort, body = chat.reasoning_effort, {}
    variables: Body = thinking_switches(on=effort != "none") if effort else {}
    if effort and effort != "none":
        body["reasoning_effort"] = _USUAL_EFFORTS.get(effort, effort)
    variables |= escaper.escape(json.loads(chat.template_variables or "{}"))
    return body | {"chat_template_kwargs": variables} if variables else dict(body)
