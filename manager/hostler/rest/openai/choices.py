"""What OpenAI's chat and completion routes share: their common fields, and replies made of choices."""

import secrets
import time
from abc import ABC, abstractmethod
from typing import Literal

from pydantic import Field

from hostler.rest.errors import openai_error
from hostler.rest.exchange import Body, Count, event
from hostler.rest.generating import Answers, Generating, Json, timings_of
from hostler.supervisor.requests import invalid
from hostler_sdk import HostlerError
from hostler_sdk.v1 import backend_pb2 as pb

FINISH_REASONS = {
    pb.FINISH_REASON_STOP: "stop",
    pb.FINISH_REASON_LENGTH: "length",
    pb.FINISH_REASON_TOOL_CALLS: "tool_calls",
}
ANY_OBJECT = {"type": "object"}


class _StreamOptions(Body):
    include_usage: bool = False


class _Schema(Body):
    body: Json | None = Field(None, alias="schema")
    name: str = ""
    description: str = ""
    strict: bool = True  # it is enforced either way


class _ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema = _Schema.model_validate({})


class WithChoices(Generating):
    stream_options: _StreamOptions = _StreamOptions()
    max_tokens: Count | None = None
    stop: str | list[str] = []
    n: Count = 1
    response_format: _ResponseFormat = _ResponseFormat(type="text")

    def common_request(self) -> pb.GenerateRequest:
        form = self.response_format
        if form.type == "json_schema" and form.json_schema.body is None:
            raise invalid("response_format.json_schema.schema", "is missing.")
        schema = {"text": None, "json_object": ANY_OBJECT, "json_schema": form.json_schema.body}[
            form.type
        ]
        request = self.request(self.max_tokens, schema, self.stop)
        request.n = self.n
        return request


class ChoicesDialect(ABC):
    def __init__(self, body: WithChoices, id_prefix: str, kind: str) -> None:
        self._body = body
        self._head = {
            "id": id_prefix + secrets.token_hex(12),
            "object": kind,
            "created": int(time.time()),
            "model": body.model,
        }

    @abstractmethod
    def content(self, chunk: pb.GenerateChunk) -> Json:
        """A choice's own fields, for a piece of it or for the whole."""

    def _choice(self, chunk: pb.GenerateChunk) -> Json:
        return {
            "index": chunk.index,
            **self.content(chunk),
            "finish_reason": FINISH_REASONS.get(chunk.finish.reason),
        }

    def events(self, chunk: pb.GenerateChunk) -> bytes:
        return event({**self._head, "choices": [self._choice(chunk)]})

    def last_events(self, answers: Answers) -> bytes:
        wanted = self._body.stream_options.include_usage
        return (
            event({**self._head, "choices": [], **self._totals(answers)}) if wanted else b""
        ) + b"data: [DONE]\n\n"

    def error_events(self, error: HostlerError) -> bytes:
        return event(openai_error(error))

    def whole(self, answers: Answers) -> Json:
        return {**self._head, "choices": list(map(self._choice, answers)), **self._totals(answers)}

    def _totals(self, answers: Answers) -> Json:
        usages, n = [each.finish.usage for each in answers], self._body.n
        # A prompt counts once, however many answers it gets.
        prompts = [
            min(usages[start : start + n], key=lambda each: each.cached_tokens)
            for start in range(0, len(usages), n)
        ]
        read, written = (
            sum(each.prompt_tokens for each in prompts),
            sum(each.completion_tokens for each in usages),
        )
        cached = {"cached_tokens": sum(each.cached_tokens for each in prompts)}
        usage = {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
        }
        return {"usage": usage | {"prompt_tokens_details": cached}, "timings": timings_of(answers)}
