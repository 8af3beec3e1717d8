"""/infill, as llama-server has it for llama.vim and llama.vscode."""

import time
from typing import Annotated, Any

import anyio
from aiohttp import web

from hostler.access import Caller, allow
from hostler.catalog.models.traits import traits_of
from hostler.limits import MAX_INPUTS, invalid
from hostler.rest.bodies import read_body
from hostler.rest.errors import openai_error
from hostler.rest.generating import Generating, MaxTokens
from hostler.rest.keys import SUPERVISOR, TRACE
from hostler.rest.replies import EVENT_STREAM, Event, Stream, reply
from hostler.rest.shapes import Body, Count, Items, Json, Strings, at_most
from hostler.supervisor.supervisor import Supervisor
from hostler_sdk import HostlerError, ModelFacts
from hostler_sdk.v1 import backend_pb2 as pb

routes = web.RouteTableDef()


class _Extra(Body):
    text: str = ""
    filename: str = ""
    time: Any = None


class _Infill(Generating):
    model: str = ""
    truncate: bool = True
    input_prefix: str = ""
    input_suffix: str = ""
    prompt: str = ""  # the cursor's line, up to the cursor
    input_extra: Annotated[Items[_Extra], at_most(MAX_INPUTS)] = Items()
    n_predict: MaxTokens | None = None  # 0 only has the prompt computed, for later
    n_indent: Count = 0
    t_max_predict_ms: float = 0
    stop: Strings = []
    response_fields: Strings = []
    id_slot: Any = None
    cache_prompt: Any = None

    def translate(self) -> tuple["_Infill", pb.GenerateRequest]:
        request = self.request(1 if self.n_predict == 0 else self.n_predict, stop=self.stop)
        request.prompt, request.suffix = self.input_prefix + self.prompt, self.input_suffix
        for each in self.input_extra:
            request.files.add(name=each.filename, text=each.text)
        return self, request


class Suggestion:
    """Ends at a line indented less than the cursor's, or at a line's end once it is late."""

    def __init__(self, indent: int, patience: float) -> None:
        self.text, self.ended = "", False
        self._indent, self._patience = indent, patience
        self._deadline: float | None = None
        self._blanks: str | None = None  # at a line's start: they wait for its first character

    def add(self, piece: str, now: float) -> str:
        """Returns what can be sent."""
        self._deadline = self._deadline or now + self._patience
        sendable = ""
        for character in piece:
            if self._blanks is not None and character in " \t":
                self._blanks += character
                continue
            is_outdented = (
                self._blanks is not None
                and character not in "\r\n"
                and len(self._blanks) < self._indent
            )
            is_late = character == "\n" and self._patience > 0 and now > self._deadline
            if is_outdented or is_late:
                self.ended = True
                break
            sendable += (self._blanks or "") + character
            self._blanks = "" if character == "\n" else None
        self.text += sendable
        return sendable


@routes.post("/infill")
@allow(Caller.CLIENT)
async def infill(request: web.Request) -> web.StreamResponse:
    body, message = await read_body(request, _Infill, _Infill.translate)
    supervisor, stream = request.app[SUPERVISOR], Stream(request, EVENT_STREAM)
    message.model = message.model or await _default_model(supervisor)
    suggestion = Suggestion(body.n_indent, body.t_max_predict_ms / 1000)
    prompt, finish = pb.Prompt(), pb.Finish()
    try:
        async with supervisor.run(request[TRACE], message) as work:
            async for chunk in work:
                prompt.MergeFrom(chunk.prompt)
                finish = chunk.finish
                piece = suggestion.add(chunk.text if body.n_predict != 0 else "", time.monotonic())
                if body.stream and piece:
                    await stream.send([Event({"content": piece, "stop": False})])
                if suggestion.ended:
                    break
    except HostlerError as error:
        if not stream.started:
            raise
        await stream.send([Event(openai_error(error))])
        return stream.response
    whole = _whole(message.model, "" if body.stream else suggestion.text, prompt, finish)
    if body.stream:
        await stream.send([Event(whole)])
        return stream.response
    return reply(_only(whole, body.response_fields) if body.response_fields else whole)


async def _default_model(supervisor: Supervisor) -> str:
    """Editors name none, since llama-server has only one."""
    if entry := (await supervisor.catalog.refresh()).find_exactly("infill"):
        return entry.name
    for name, status in supervisor.statuses().items():
        if pb.CAPABILITY_INFILL in status.loaded.capabilities:
            return name
    entries = await supervisor.entries()
    for entry, facts in zip(entries, await supervisor.findings(entries), strict=True):
        if (
            isinstance(facts, ModelFacts)
            and (await anyio.to_thread.run_sync(traits_of, facts)).fills_gaps
        ):
            return entry.name
    raise invalid("model", "is missing, and no model here has tokens for filling in the middle.")


def _whole(model: str, content: str, prompt: pb.Prompt, finish: pb.Finish) -> Json:
    whole: Json = {
        "content": content,
        "model": model,
        "stop": True,
        "stop_type": "limit"
        if finish.reason == pb.FINISH_REASON_LENGTH
        else "word"
        if finish.stop
        else "eos",
        "tokens_evaluated": prompt.tokens,
        "tokens_cached": prompt.cached_tokens,
    }
    if finish.reason:  # a suggestion that was ended here has no counts
        whole["timings"] = {
            **_pace("prompt", prompt.tokens - prompt.cached_tokens, finish.timings.prompt_seconds),
            **_pace("predicted", finish.usage.completion_tokens, finish.timings.generation_seconds),
        }
    return whole


def _pace(name: str, tokens: int, seconds: float) -> Json:
    return {
        f"{name}_n": tokens,
        f"{name}_ms": 1000 * seconds,
        f"{name}_per_token_ms": 1000 * seconds / max(1, tokens),
        f"{name}_per_second": tokens / seconds if seconds else 0.0,
    }


def _only(whole: Json, paths: list[str]) -> Json:
    flat = whole | {f"timings/{key}": value for key, value in whole.get("timings", {}).items()}
    return {path: flat[path] for path in paths if path in flat}
