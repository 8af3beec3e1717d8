"""/v1/embeddings, /v1/rerank, /v1/tokenize and /v1/detokenize."""

import base64
import struct
from typing import Annotated, Any, Literal

from aiohttp import web
from pydantic import AliasChoices, Field

from hostler.rest.exchange import SUPERVISOR, TRACE, Body, Count, read_body, reply
from hostler.rest.openai.chat import Message
from hostler.supervisor.requests import invalid
from hostler.supervisor.supervisor import UnaryRequest
from hostler_sdk.v1 import backend_pb2 as pb

routes = web.RouteTableDef()


async def infer(request: web.Request, message: UnaryRequest) -> Any:
    return await request.app[SUPERVISOR].call(request[TRACE], message)


def _usage(usage: pb.Usage) -> dict[str, int]:
    return {"prompt_tokens": usage.prompt_tokens, "total_tokens": usage.prompt_tokens}


class _Embeddings(Body):
    model: str
    input: str | list[str] | list[int] | list[list[int]]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Count | None = None
    truncate: bool = False
    user: Any = None


@routes.post("/v1/embeddings")
async def embeddings(request: web.Request) -> web.Response:
    body = await read_body(request, _Embeddings)
    inputs: list[Any] = [body.input] if isinstance(body.input, str) else body.input
    if inputs and not isinstance(inputs[0], str):
        raise invalid(
            "input",
            "holds token ids, which may be another tokenizer's and would give wrong vectors. Send text. "
            "In LangChain, set check_embedding_ctx_length=False.",
        )
    message = pb.EmbedRequest(
        model=body.model, inputs=inputs, dimensions=body.dimensions, truncate=body.truncate
    )
    result = await infer(request, message)

    def encoded(values: list[float]) -> str | list[float]:
        if body.encoding_format == "float":
            return values
        return base64.b64encode(struct.pack(f"<{len(values)}f", *values)).decode()

    data = [
        {"object": "embedding", "index": n, "embedding": encoded(list(each.values))}
        for n, each in enumerate(result.embeddings)
    ]
    return reply(
        {"object": "list", "model": body.model, "data": data, "usage": _usage(result.usage)}
    )


class _Document(Body):
    text: str


class _Rerank(Body):
    model: str
    query: str
    documents: list[str | _Document]
    top_n: Annotated[int, Field(ge=1)] | None = None
    return_documents: bool = True
    truncate: bool = False


@routes.post("/v1/rerank")
async def rerank(request: web.Request) -> web.Response:
    body = await read_body(request, _Rerank)
    texts = [each if isinstance(each, str) else each.text for each in body.documents]
    message = pb.RerankRequest(
        model=body.model, query=body.query, documents=texts, truncate=body.truncate
    )
    result = await infer(request, message)
    results = [
        {"index": n, "relevance_score": score}
        | ({"document": {"text": texts[n]}} if body.return_documents else {})
        for n, score in sorted(enumerate(result.scores), key=lambda pair: -pair[1])[: body.top_n]
    ]
    return reply({"model": body.model, "results": results, "usage": _usage(result.usage)})


class _Tokenize(Body):
    model: str
    text: Annotated[
        str | None, Field(validation_alias=AliasChoices("text", "content", "prompt", "input"))
    ] = None
    messages: list[Message] | None = None


@routes.post("/v1/tokenize")
async def tokenize(request: web.Request) -> web.Response:
    body = await read_body(request, _Tokenize)
    if (body.text is None) == (body.messages is None):
        raise invalid("text", "or messages must be given, and not both.")
    chat = None if body.messages is None else pb.Chat(messages=map(Message.to_proto, body.messages))
    message = pb.TokenizeRequest(model=body.model, text=body.text or "", chat=chat)
    result = await infer(request, message)
    return reply({"tokens": list(result.tokens), "count": len(result.tokens)})


class _Detokenize(Body):
    model: str
    tokens: list[Count]


@routes.post("/v1/detokenize")
async def detokenize(request: web.Request) -> web.Response:
    body = await read_body(request, _Detokenize)
    message = pb.DetokenizeRequest(model=body.model, tokens=body.tokens)
    return reply({"text": (await infer(request, message)).text})
