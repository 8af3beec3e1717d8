"""Puts a task to a server, through the SDK that the task names."""

import json

import anthropic
import httpx2
import openai
from openai.lib.streaming.chat import ChatCompletionStreamState

from tests.benchmarks.servers import MODEL
from tests.quality.judging import Answer

_MAX_TOKENS = {"thinking": 1024, "infill": 64}
_USUAL_MAX_TOKENS = 192
_PATIENCE = 1800  # a 3B model that thinks, on a busy processor
_ANTHROPIC_ENDINGS = {"end_turn": "stop", "tool_use": "tool_calls", "max_tokens": "length"}
_INFILL_ENDINGS = {"eos": "stop", "word": "stop", "limit": "length"}


def ask(url, task):
    """An error is an answer too, and a wrong one."""
    send = {"openai": _ask_openai, "anthropic": _ask_anthropic, "infill": _ask_infill}[task.client]
    with httpx2.Client(base_url=url, timeout=_PATIENCE, trust_env=False) as http:
        try:
            return send(url, http, request(task))
        except (openai.APIError, anthropic.APIError, httpx2.HTTPError) as error:
            return Answer("error", str(error))


def request(task):
    """The arguments for the task's SDK. Every server gets the same."""
    limit = _MAX_TOKENS.get(task.kind, _USUAL_MAX_TOKENS)
    common = {"model": MODEL, "stream": task.streamed}
    if task.client == "infill":
        gap = {"input_prefix": task.expected.prefix, "input_suffix": task.expected.suffix}
        return common | gap | {"n_predict": limit, "temperature": 0}
    thinking = {"enable_thinking": task.kind == "thinking"}
    common["extra_body"] = {"temperature": 0, "chat_template_kwargs": thinking}
    fields = _anthropic_fields(task) if task.client == "anthropic" else _openai_fields(task)
    return common | fields | {"max_tokens": limit}


def _openai_fields(task):
    fields = {"messages": task.messages}
    if task.tools:
        # It is OpenAI's default, but llama-server's depends on the template.
        fields |= {"tools": list(task.tools), "parallel_tool_calls": True}
    if task.schema:
        named = {"name": "answer", "schema": task.schema}
        fields["response_format"] = {"type": "json_schema", "json_schema": named}
    return fields


def _anthropic_fields(task):
    fields = {"messages": []}
    for message in task.messages:
        if message["role"] == "system":
            fields["system"] = message["content"]
            continue
        role = "assistant" if message["role"] == "assistant" else "user"
        if not fields["messages"] or fields["messages"][-1]["role"] != role:
            fields["messages"].append({"role": role, "content": []})
        fields["messages"][-1]["content"] += _anthropic_blocks(message)
    if task.tools:
        fields["tools"] = [_anthropic_tool(**tool["function"]) for tool in task.tools]
    return fields


def _anthropic_tool(name, description, parameters):
    return {"name": name, "description": description, "input_schema": parameters}


def _anthropic_blocks(message):
    if message["role"] == "tool":
        result = {"tool_use_id": message["tool_call_id"], "content": message["content"]}
        return [{"type": "tool_result", **result}]
    if "tool_calls" not in message:
        return [{"type": "text", "text": message["content"]}]
    return [
        {
            "type": "tool_use",
            "id": call["id"],
            "name": call["function"]["name"],
            "input": json.loads(call["function"]["arguments"]),
        }
        for call in message["tool_calls"]
    ]


def _ask_openai(url, http, fields):
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, http_client=http)
    reply = client.chat.completions.create(**fields)
    if fields["stream"]:
        state = ChatCompletionStreamState()
        for chunk in reply:
            state.handle_chunk(chunk)
        reply = state.current_completion_snapshot
    (choice,) = reply.choices
    message = choice.message
    return Answer(
        choice.finish_reason,
        message.content or "",
        [[call.function.name, call.function.arguments] for call in message.tool_calls or ()],
        getattr(message, "reasoning_content", None) or "",
    )


def _ask_anthropic(url, http, fields):
    client = anthropic.Anthropic(base_url=url, api_key="none", max_retries=0, http_client=http)
    if fields.pop("stream"):
        with client.messages.stream(**fields) as stream:
            reply = stream.get_final_message()
    else:
        reply = client.messages.create(**fields)
    blocks = reply.content
    return Answer(
        _ANTHROPIC_ENDINGS.get(reply.stop_reason, reply.stop_reason),
        "".join(block.text for block in blocks if block.type == "text"),
        [[block.name, json.dumps(block.input)] for block in blocks if block.type == "tool_use"],
        "".join(block.thinking for block in blocks if block.type == "thinking"),
    )


def _ask_infill(url, http, fields):
    """No SDK has this route: editors post to it themselves."""
    response = http.post("/infill", json=fields)
    if response.is_success and fields["stream"]:
        lines = response.text.split("\n")
        parts = [json.loads(line[5:]) for line in lines if line.startswith("data:")]
    else:
        parts = [response.json()]
    if "error" in parts[-1]:
        return Answer("error", json.dumps(parts[-1]))
    text = "".join(part["content"] for part in parts)
    return Answer(_INFILL_ENDINGS[parts[-1]["stop_type"]], text)
