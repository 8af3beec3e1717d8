"""Stands in for `vllm serve` 0.36, whose flags, fields, events and errors it follows.

It is stricter than vLLM: a flag or a field that vLLM does not have is an error. Its tokens are
words, and each follows from the one before.
"""

import argparse
import asyncio
import json
import os
import zlib

from aiohttp import web

WORDS = "rail yard train coal steam signal wagon driver bridge night lamp crew".split()
COMMON = {
    *"model max_tokens stream stream_options seed temperature top_p top_k min_p".split(),
    *"repetition_penalty frequency_penalty presence_penalty logit_bias".split(),
    *"response_format structured_outputs cache_salt".split(),
}
RENDERED = {
    *"messages tools reasoning_effort".split(),
    *"chat_template_kwargs continue_final_message add_generation_prompt".split(),
}
CHAT = {*RENDERED, "tool_choice", "parallel_tool_calls", "thinking_token_budget"}


def parse_arguments():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("command", choices=["serve"])
    parser.add_argument("model")
    for flag in ("uds", "served-model-name", "chat-template", "dtype"):
        parser.add_argument(f"--{flag}")
    for flag in ("max-model-len", "max-num-seqs", "tensor-parallel-size"):
        parser.add_argument(f"--{flag}", type=int)
    parser.add_argument("--gpu-memory-utilization", type=float)
    parser.add_argument("--tool-call-parser", choices=["hermes", "qwen3_xml"])
    parser.add_argument("--reasoning-parser", choices=["qwen3", "deepseek_r1"])
    for flag in (
        "disable-uvicorn-access-log enable-prompt-tokens-details enable-auto-tool-choice "
        "enforce-eager trust-remote-code"
    ).split():
        parser.add_argument(f"--{flag}", action="store_true")
    return parser.parse_args()


def refusal(message, status=400):
    error = {"message": message, "type": "BadRequestError", "param": None, "code": status}
    return web.json_response({"error": error}, status=status)


def deltas(body, prompt):
    """Each token's delta, and the reason to finish with if they run out."""
    # With "auto", a schema for the answer rules out every call.
    choice = body.get("tool_choice", "none")
    if choice != "none" and not (choice == "auto" and "response_format" in body):
        tool = body["tools"][0]["function"]
        values = {key: each["enum"][0] for key, each in tool["parameters"]["properties"].items()}
        head = {"index": 0, "id": "chatcmpl-tool-1", "function": {"name": tool["name"]}}
        rest = {"index": 0, "function": {"arguments": json.dumps(values)}}
        thought = [{"reasoning": each} for each in "Hm."] if OPTIONS.reasoning_parser else []
        thought = thought[: body.get("thinking_token_budget")]
        # A named choice ends with "stop".
        reason = "stop" if isinstance(choice, dict) else "tool_calls"
        return [*thought, {"tool_calls": [head]}, {"tool_calls": [rest]}], reason
    if shape := body.get("response_format"):
        return [{"content": json.dumps(shape["json_schema"]["schema"]["enum"][0])}], "stop"
    if body.get("structured_outputs") == {"regex": "(left|right) [0-9]{2}"}:
        return [{"content": "left 12"}], "stop"
    state, words = zlib.crc32(prompt.encode()), []
    for _ in range(OPTIONS.max_model_len):
        state = zlib.crc32(str(state).encode())
        words.append({"content": f" {WORDS[state % len(WORDS)]}"})
    return words, "length"


def prompt_of(body):
    return json.dumps(body["messages"]) if "messages" in body else body["prompt"]


async def tokenize(request):
    body = await request.json()
    if unknown := body.keys() - {"model"} - (RENDERED if "messages" in body else {"prompt"}):
        return refusal(f"unknown fields {unknown}", 500)
    return web.json_response({"count": len(prompt_of(body).split())})


async def complete(request):
    if request.headers.get("Authorization") != f"Bearer {os.environ['VLLM_API_KEY']}":
        return web.json_response({"error": "Unauthorized"}, status=401)
    body, is_chat = await request.json(), "chat" in request.path
    if unknown := body.keys() - COMMON - (CHAT if is_chat else {"prompt"}):
        return refusal(f"unknown fields {unknown}", 500)
    if body["model"] != OPTIONS.served_model_name:
        return refusal(f"The model `{body['model']}` does not exist.", 404)
    if body.get("tool_choice") and not OPTIONS.tool_call_parser:
        return refusal("tool choice requires --tool-call-parser to be set")
    if "thinking_token_budget" in body and not OPTIONS.reasoning_parser:
        return refusal("thinking_token_budget is set but reasoning_config is not configured.")
    prompt = prompt_of(body)
    if not (length := len(prompt.split())):
        return refusal("The decoder prompt cannot be empty")
    if (room := OPTIONS.max_model_len - length) < 1:
        return refusal(f"This model's maximum context length is {OPTIONS.max_model_len} tokens.")
    limit = min(room, body.get("max_tokens") or (room if is_chat else 16))
    tokens, reason = deltas(body, prompt)
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)

    async def send(choices, count, has_usage):
        usage = {"prompt_tokens": length, "completion_tokens": count} if has_usage else None
        await response.write(
            f"data: {json.dumps({'choices': choices, 'usage': usage})}\n\n".encode()
        )

    options, sent = body["stream_options"], tokens[:limit]
    for count, delta in enumerate(sent, 1):
        await asyncio.sleep(0.005)
        choice = {"delta": delta} if is_chat else {"text": delta["content"]}
        if count == len(sent):
            choice["finish_reason"] = reason if count == len(tokens) else "length"
        await send([choice], count, options.get("continuous_usage_stats"))
    await send([], len(sent), options["include_usage"])
    await response.write(b"data: [DONE]\n\n")
    return response


async def health(_):
    return web.Response()


OPTIONS = parse_arguments()
print(json.dumps(vars(OPTIONS)), flush=True)
if OPTIONS.max_model_len > int(os.environ.get("PRETEND_CACHE_TOKENS", 2**30)):
    raise SystemExit("ValueError: No available memory for the cache blocks.")
app = web.Application(client_max_size=2**26)
app.add_routes([web.get("/health", health), web.post("/tokenize", tokenize)])
app.add_routes(web.post(path, complete) for path in ("/v1/completions", "/v1/chat/completions"))
web.run_app(app, path=OPTIONS.uds, print=None, handler_cancellation=True)
