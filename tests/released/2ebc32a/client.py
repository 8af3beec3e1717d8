"""A program written against this release. Change only its layout, and what CHANGELOG.md says to.

python client.py HTTP_URL GRPC_ADDRESS RELEASED_BINPB
"""

import asyncio
import json
import sys
import urllib.error
import urllib.request
from pathlib import Path

import grpc
from google.protobuf import descriptor_pb2, message_factory

from hostler_sdk import AsyncClient, Client, HostlerError

URL, ADDRESS, PROTOS = sys.argv[1:]
MODEL, ANSWER = "org/tiny", "좋은 날씨"
CHAT = [{"role": "user", "content": "the dog"}]
METRICS = """requests_total prompt_tokens_total cached_tokens_total completion_tokens_total
draft_tokens_total accepted_draft_tokens_total first_token_seconds between_tokens_seconds
queued_requests active_requests model_ready backend_memory_bytes loads_total load_seconds
fallbacks_total restarts_total""".split()


def fetch(path, **body):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    opener.addheaders += [("Accept", "text/html")] if path == "/" else []
    try:
        reply = opener.open(
            URL + path, json.dumps({"model": MODEL, **body}).encode() if body else None
        )
    except urllib.error.HTTPError as refusal:
        reply = refusal
    return reply.read().decode()


def ask(path, **body):
    return json.loads(fetch(path, **body))


def over_http():
    reply = ask("/v1/chat/completions", messages=CHAT, temperature=0)
    assert reply["choices"][0]["message"]["content"] == ANSWER, reply
    assert {"queue_seconds", "prompt_seconds", "generation_seconds", "tokens_per_second"} <= set(
        reply["timings"]
    )
    events = fetch("/v1/completions", prompt="[/INST]", temperature=0, stream=True).split("data: ")
    assert events[-1] == "[DONE]\n\n"
    assert "".join(json.loads(each)["choices"][0]["text"] for each in events[1:-1]) == f" {ANSWER}"
    assert (
        ask("/v1/responses", input=CHAT, temperature=0)["output"][0]["content"][0]["text"] == ANSWER
    )
    assert (
        ask("/v1/messages", messages=CHAT, temperature=0, max_tokens=40)["content"][0]["text"]
        == ANSWER
    )

    counted = ask("/v1/messages/count_tokens", messages=CHAT)["input_tokens"]
    assert counted == ask("/v1/tokenize", messages=CHAT)["count"] == reply["usage"]["prompt_tokens"]
    assert ask("/v1/detokenize", tokens=ask("/v1/tokenize", text="fox")["tokens"]) == {
        "text": "fox"
    }
    assert ask("/v1/embeddings", input="fox")["error"]["code"] == "unsupported"
    assert ask("/v1/rerank", query="fox", documents=["dog"])["error"]["code"] == "unsupported"

    assert MODEL in [each["id"] for each in ask("/v1/models")["data"]]
    assert "chat" in ask(f"/v1/models/{MODEL}")["capabilities"]
    assert (ask("/healthz"), ask("/readyz")) == ({"status": "ok"}, {"status": "ready"})
    assert "<title>" in fetch("/")
    metrics = fetch("/metrics")
    assert not [name for name in METRICS if f"# TYPE hostler_{name} " not in metrics]

    assert ask("/admin/unload", model=MODEL)["state"] == "stopped"
    assert ask("/admin/load", model=MODEL)["report"]["attempts"][0]["outcome"] == "loaded"
    assert MODEL in [each["name"] for each in ask("/admin/models")["models"]]
    assert "llama-cpp" in [each["name"] for each in ask("/admin/backends")["backends"]]
    assert json.loads(fetch(f"/admin/logs?model={MODEL}").splitlines()[0])["backend"] == "llama-cpp"


def with_the_sdk():
    with Client(ADDRESS, timeout=120) as client:
        assert "".join(each.text for each in client.chat(MODEL, CHAT, temperature=0)) == ANSWER
        assert client.detokenize(MODEL, client.tokenize(MODEL, "fox")) == "fox"
        try:
            client.load("nothing")
        except HostlerError as error:
            refusal = error.code, error.param
        assert refusal == ("model_not_found", "model")


async def with_the_asyncio_sdk():
    async with AsyncClient(ADDRESS) as client:
        assert (
            "".join([each.text async for each in client.chat(MODEL, "the dog", temperature=0)])
            == ANSWER
        )


def with_the_protos_alone():
    files = descriptor_pb2.FileDescriptorSet.FromString(Path(PROTOS).read_bytes()).file
    messages = message_factory.GetMessages(files)
    request, chunk = messages["hostler.v1.GenerateRequest"], messages["hostler.v1.GenerateChunk"]
    with grpc.insecure_channel(ADDRESS, [("grpc.enable_http_proxy", 0)]) as channel:
        generate = channel.unary_stream(
            "/hostler.v1.Manager/Generate", request.SerializeToString, chunk.FromString
        )
        chunks = list(
            generate(request(model=MODEL, chat={"messages": CHAT}, sampling={"temperature": 0}))
        )
    assert ("".join(each.text for each in chunks), chunks[-1].finish.reason) == (ANSWER, 1)


over_http()
with_the_sdk()
asyncio.run(with_the_asyncio_sdk())
with_the_protos_alone()
print("all worked")
