"""/v1/completions."""

from collections import Counter
from typing import Any

from aiohttp import web

from hostler.rest.exchange import Count, read_body, refuse
from hostler.rest.generating import Json, respond
from hostler.rest.openai.choices import ChoicesDialect, WithChoices
from hostler.supervisor.requests import MAX_ANSWERS, check_count, invalid
from hostler_sdk.v1 import backend_pb2 as pb

routes = web.RouteTableDef()


class _Completion(WithChoices):
    prompt: str | list[str] | list[Count] | list[list[Count]]
    logprobs: Count | None = None
    echo: bool = False
    suffix: str = ""
    best_of: Count | None = None

    def to_protos(self) -> list[pb.GenerateRequest]:
        if self.suffix:
            raise refuse(
                "suffix", "write the model's fill-in-the-middle tokens into the prompt instead."
            )
        if self.best_of not in (None, self.n):
            raise refuse("best_of", "ask for n answers with logprobs, and choose among them.")
        if self.prompt == []:
            raise invalid("prompt", "is an empty list.")
        prompts: Any = (
            [self.prompt]
            if isinstance(self.prompt, str) or isinstance(self.prompt[0], int)
            else self.prompt
        )
        check_count("prompt", len(prompts), MAX_ANSWERS)
        return list(map(self._one, prompts))

    def _one(self, prompt: str | list[int]) -> pb.GenerateRequest:
        request = self.common_request()
        request.MergeFrom(pb.GenerateRequest(echo=self.echo, logprobs=self.logprobs))
        if isinstance(prompt, str):
            request.prompt = prompt
        else:
            request.prompt_tokens.CopyFrom(pb.Tokens(ids=prompt))
        return request


def _spelling(entry: pb.TokenLogprob) -> str:
    try:
        return entry.text.decode()
    except UnicodeDecodeError:  # OpenAI's way, which keeps two parts of characters distinct
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in entry.text)


class _Dialect(ChoicesDialect):
    def __init__(self, body: _Completion) -> None:
        super().__init__(body, "cmpl-", "text_completion")
        self._scored = body.logprobs is not None
        self._offsets = Counter[int]()

    def content(self, chunk: pb.GenerateChunk) -> Json:
        return {
            "text": chunk.prompt.text + chunk.text,
            "logprobs": self._logprobs(chunk) if self._scored else None,
        }

    def _logprobs(self, chunk: pb.GenerateChunk) -> Json:
        columns: dict[str, list[Any]] = {
            "tokens": [],
            "token_logprobs": [],
            "top_logprobs": [],
            "text_offset": [],
        }
        for entry in (*chunk.prompt.logprobs, *chunk.logprobs):
            known = entry.HasField("logprob")
            columns["tokens"].append(_spelling(entry))
            columns["token_logprobs"].append(entry.logprob if known else None)
            columns["top_logprobs"].append(
                {_spelling(each): each.logprob for each in (*entry.top, entry)} if known else None
            )
            columns["text_offset"].append(self._offsets[chunk.index])
            self._offsets[chunk.index] += sum(
                byte & 0xC0 != 0x80 for byte in entry.text
            )  # characters begun
        return columns


@routes.post("/v1/completions")
async def completions(request: web.Request) -> web.StreamResponse:
    body = await read_body(request, _Completion)
    return await respond(request, _Dialect(body), *body.to_protos(), streamed=body.stream)
