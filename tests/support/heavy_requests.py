"""Requests that cost the supervisor as much as the limits let them, and a way to weigh them.

They are for the model of bare_backend.py, which accepts whatever reaches it.
"""

import json
import re
from pathlib import Path

import grpc

from hostler_sdk.v1 import backend_pb2 as pb

MB = 10**6
CHAT, COMPLETIONS, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/messages"
RESPONSES = "/v1/responses"
GENERATE = "/hostler.v1.Manager/Generate"
HI = [{"role": "user", "content": "hi"}]
PART = {"type": "text"}


def body(**fields):
    compact = {"separators": (",", ":"), "ensure_ascii": False}
    return json.dumps({"model": "bare", **fields}, **compact).encode()


def wide(size):
    """One emoji makes Python keep all of it at four bytes a character."""
    return "😀" + "a" * size


def nested(depth):
    return {"": nested(depth - 1)} if depth else 0


def keys(count):
    return {f"{number:x}": 0 for number in range(count)}


def message(**fields):
    return pb.GenerateRequest(model="bare", **fields).SerializeToString()


def many_empty_messages():
    entries = b"\x0a\x00" * 15 * MB
    return message() + b"\x12" + bytes([0x80, 0x87, 0xA7, 0x0E]) + entries  # its length, 30 MB


# By name: the path, a function that makes the body, and the status that it gets.
REQUESTS = {
    "490,000 floats as a prompt": (COMPLETIONS, lambda: body(prompt=[1.5] * 490_000), 400),
    "30 MB of empty arrays": (COMPLETIONS, lambda: b'{"a":[' + b"[]," * 10 * MB + b"0]}", 413),
    "an 8 MB stop for 128 prompts": (COMPLETIONS, lambda: body(prompt=["a"] * 128, stop="s" * 8 * MB), 400),
    "30 MB to tokenize": ("/v1/tokenize", lambda: body(text="word " * 6 * MB), 413),
    "4 MB to tokenize": ("/v1/tokenize", lambda: body(text="a" * 4 * MB), 200),
    "490,000 ids to detokenize": ("/v1/detokenize", lambda: body(tokens=[1] * 490_000), 200),
    "490,000 ids as a prompt, n 128": (COMPLETIONS, lambda: body(prompt=[1] * 490_000, n=128), 200),
    "a 1 MB regex for 128 prompts": (COMPLETIONS, lambda: body(prompt=["a"] * 128, regex="a" * MB), 200),
    "a 30 MB prompt, n 16": (COMPLETIONS, lambda: body(prompt="a" * 30 * MB, n=16), 200),
    "a 30 MB message with an emoji": (CHAT, lambda: body(messages=[{"role": "user", "content": wide(30 * MB)}]), 200),
    "30 MB of parts with an emoji": (CHAT, lambda: body(messages=[{"role": "user", "content": [PART | {"text": wide(15 * MB)}] * 2}]), 200),
    "a 30 MB tool result with an emoji": (MESSAGES, lambda: body(max_tokens=1, messages=[{"role": "user", "content": [{"type": "tool_result", "is_error": True, "content": wide(30 * MB)}]}]), 200),
    "a 30 MB schema with an emoji": (CHAT, lambda: body(messages=HI, tools=[{"function": {"name": "f", "parameters": {"title": wide(30 * MB)}}}]), 400),
    "30 MB of template variables": (CHAT, lambda: body(messages=HI, chat_template_kwargs={"a": wide(30 * MB)}), 200),
    "30 MB of metadata to echo": (RESPONSES, lambda: body(input="hi", stream=True, metadata={"a": "😀" * 7 * MB}), 200),
    "30 MB with a lone surrogate": (COMPLETIONS, lambda: body(prompt=wide(30 * MB) + "LONE").replace(b"LONE", b"\\ud83d"), 400),
    "10,000 messages of two parts": (CHAT, lambda: body(messages=[{"role": "user", "content": [PART] * 2}] * 10_000), 200),
    "59,000 blocks": (MESSAGES, lambda: body(max_tokens=1, messages=[{"role": "user", "content": [PART] * 59_000}]), 200),
    "59,000 pieces of one answer": (RESPONSES, lambda: body(input=[{"role": "assistant", "content": "word"}] * 59_000), 200),
    "59,000 nested objects": (CHAT, lambda: body(messages=HI, chat_template_kwargs={"a": [nested(59)] * 1000}), 200),
    "240,000 template variables": (CHAT, lambda: body(messages=HI, chat_template_kwargs=keys(240_000)), 200),
    "240,000 unknown fields": (CHAT, lambda: body(messages=[HI[0] | keys(990)] * 240), 200),
    "240,000 biases": (CHAT, lambda: body(messages=HI, logit_bias=keys(240_000)), 400),
    "an answer of 8,000 chunks": (COMPLETIONS, lambda: body(prompt="8000"), 200),
    "16 answers of 1,000 tokens with 20 alternatives": (COMPLETIONS, lambda: body(prompt="100", n=16, logprobs=20), 200),
    "a prompt of 8,000 tokens with 20 alternatives": (COMPLETIONS, lambda: body(prompt="a" * 8000, echo=True, logprobs=20), 200),
    "2,048 vectors of 384": ("/v1/embeddings", lambda: body(input=["a"] * 2048, dimensions=384), 200),
    "2,048 vectors of 4,096": ("/v1/embeddings", lambda: body(input=["a"] * 2048), 200),
    "30 MB of documents to return": ("/v1/rerank", lambda: body(query="a", documents=[wide(15_000)] * 2000), 200),
    "gRPC: 30 MB of empty messages": (GENERATE, many_empty_messages, "RESOURCE_EXHAUSTED"),
    "gRPC: 30 million token ids": (GENERATE, lambda: message(prompt_tokens={"ids": b"\1" * 30 * MB}), "RESOURCE_EXHAUSTED"),
    "gRPC: a million token ids": (GENERATE, lambda: message(prompt_tokens={"ids": b"\1" * MB}), "OK"),
    "gRPC: 59,000 calls": (GENERATE, lambda: message(chat={"messages": [{"role": "assistant", "tool_calls": [{}] * 59_000}]}), "OK"),
    "gRPC: a 30 MB prompt, n 16": (GENERATE, lambda: message(prompt=wide(30 * MB), n=16), "OK"),
}  # fmt: skip


def allowance(data):
    return 20 * MB + 10 * len(data)


def send(server, path, data):
    """Returns the status. The reply is read and dropped."""
    if path != GENERATE:
        with server.http.stream("POST", path, content=data) as reply:
            for _ in reply.iter_raw():
                pass
        return reply.status_code
    try:
        list(server.channel.unary_stream(path)(data))
    except grpc.RpcError as error:
        return error.code().name
    return "OK"


def peak_growth(server, action):
    """The bytes by which the supervisor's peak exceeds its memory before. Linux only."""
    process = Path(f"/proc/{server.process.pid}")

    def peak():
        return 1024 * int(re.search(r"VmHWM:\s+(\d+)", (process / "status").read_text())[1])

    (process / "clear_refs").write_text("5")  # resets the peak
    before = peak()
    result = action()
    return result, peak() - before
