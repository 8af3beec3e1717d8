"""The events and errors of OpenAI's API, with those that its usual servers add, as ours."""

import json
import re
import time
from collections.abc import AsyncGenerator, AsyncIterable
from typing import Any, NamedTuple

from hostler_sdk._runtime.parsing.text import StopFilter
from hostler_sdk._runtime.prompting.messages import must_call
from hostler_sdk._runtime.prompting.prompts import too_long
from hostler_sdk._runtime.relaying.calls import Calls
from hostler_sdk._runtime.relaying.escaping import Escaper
from hostler_sdk.shared.errors import HostlerError
from hostler_sdk.v1 import backend_pb2 as pb

_LINE_END = re.compile(rb"\r\n|\n|\r")
_PASSED_OVER = ("", "id", "retry")  # the first is a comment
_TOO_LONG = ("exceed_context_size_error", "context_length_exceeded", "maximum context length")
# As vLLM and OpenAI word it. A count after "at least" is only where the counting stopped.
_PROMPT_TOKENS = re.compile(r"(?:contains|has|resulted in) (\d+) (?:input )?tokens")
_BLAMES_THE_REQUEST = (400, 413, 422, 501)
_NATURAL_ENDS = ("stop", "tool_calls", "eos", "eos_token", "stop_sequence")
_LONGEST_MESSAGE = 1000


class Event(NamedTuple):
    name: str  # "error" for an `error:` field too, and "stray" for lines that are no fields
    data: str


async def events_in(body: AsyncIterable[bytes]) -> AsyncGenerator[Event, None]:
    name, data = "", list[str]()
    async for line in _lines_in(body):
        field, _, value = line.partition(":")
        value = value.removeprefix(" ")
        if not line:
            if name or data:
                yield Event(name, "\n".join(data))
            name, data = "", []
        elif field == "event":
            name = value
        elif field == "data":
            data.append(value)
        elif field == "error":  # llama-server's, in older builds
            name, data = "error", [value]
        elif field not in _PASSED_OVER:  # such as a JSON body in place of the stream
            name = "stray"
            data.append(line)


async def _lines_in(body: AsyncIterable[bytes]) -> AsyncGenerator[str, None]:
    """Ends with an empty one, since a server that fails may not end its last event."""
    begun, after_return = bytearray(), False
    async for block in body:
        *ended, rest = _LINE_END.split(block.removeprefix(b"\n") if after_return else block)
        after_return = block.endswith(b"\r")
        for part in ended:
            yield (begun + part).decode("utf-8-sig", "replace")
            begun.clear()
        begun += rest
    yield begun.decode("utf-8-sig", "replace")
    yield ""


class TooLongError(HostlerError):
    def __init__(self, tokens: int | None, context_size: int) -> None:
        error = too_long(tokens or "it fills the context", context_size)
        super().__init__(error.code, error.message, needed_context=error.needed_context)
        self.tokens = tokens


class Answer:
    """Reads one stream."""

    def __init__(
        self, server: str, request: pb.GenerateRequest, escaper: Escaper, context_size: int
    ) -> None:
        self._server = server
        self._escaper = escaper
        self._context_size = context_size
        self._max_tokens = request.max_tokens or context_size
        self._must_call = must_call(request.chat)
        self._stops = StopFilter(request.stop)
        self._calls = Calls(server, request.chat, escaper)
        self._reason = ""
        self._is_done = False
        self._usage = pb.Usage()
        self._pieces = self._thoughts = 0  # a token each, where the server gives no count
        self._arrived = time.monotonic()
        self._first_token: float | None = None

    @property
    def met_a_stop(self) -> bool:
        return self._stops.matched is not None

    @property
    def has_ended(self) -> bool:
        return self.met_a_stop or self._is_done or bool(self._reason)

    def read(self, sent: Event) -> pb.GenerateChunk | pb.Prefill | None:
        data = sent.data.strip()
        if data == "[DONE]" and sent.name != "error":
            self._is_done = True
            return None
        event = parsed(data)
        if sent.name == "error" or _is_error(event):
            raise error_of(self._server, 500, event or "no reason", self._context_size)
        if not data or sent.name == "ping":
            return None
        if sent.name == "stray" or not isinstance(event, dict):
            message = f"{self._server} did not stream its answer as OpenAI's API does"
            raise HostlerError("internal", f"{message}: {data[:_LONGEST_MESSAGE]}")
        self._note_usage(event)
        if progress := event.get("prompt_progress"):
            self._usage.prompt_tokens = progress["total"]
            self._usage.cached_tokens = progress["cache"]
            return pb.Prefill(done=progress["processed"], tokens=progress["total"])
        return self._read_choice(event["choices"][0]) if event.get("choices") else None

    def _read_choice(self, choice: dict[str, Any]) -> pb.GenerateChunk | None:
        if choice.get("error"):
            raise error_of(self._server, 500, choice, self._context_size)
        self._reason = choice.get("finish_reason") or self._reason
        # A whole message counts only in place of deltas: some servers sum those up in one.
        delta = choice.get("delta") or (not self._pieces and choice.get("message")) or {}
        text = delta.get("content") or choice.get("text") or ""
        thought = delta.get("reasoning_content") or delta.get("reasoning") or ""
        calls = delta.get("tool_calls") or ()
        if not (text or thought or calls):
            return None
        self._pieces += 1
        self._thoughts += bool(thought)
        chunk = pb.GenerateChunk(
            # Some servers let a model write before a call that is required.
            text="" if self._must_call else self._stops.feed(self._escaper.unescape(text)),
            reasoning=self._escaper.unescape(thought),
            tool_calls=[piece for each in calls for piece in self._calls.read(each)],
        )
        if self._first_token is None:
            self._first_token = time.monotonic()
            chunk.prompt.tokens = self._usage.prompt_tokens
            chunk.prompt.cached_tokens = self._usage.cached_tokens
        return chunk

    def _note_usage(self, event: dict[str, Any]) -> None:
        usage = self._usage
        if (timings := event.get("timings")) and "cache_n" in timings:  # llama-server's
            usage.cached_tokens = timings["cache_n"]
            usage.prompt_tokens = timings["cache_n"] + timings["prompt_n"]
            usage.completion_tokens = timings["predicted_n"]
        if counts := event.get("usage"):
            usage.prompt_tokens = counts.get("prompt_tokens") or 0
            usage.completion_tokens = counts.get("completion_tokens") or 0
            cached = (counts.get("prompt_tokens_details") or {}).get("cached_tokens")
            usage.cached_tokens = cached or usage.cached_tokens
            thought = (counts.get("completion_tokens_details") or {}).get("reasoning_tokens")
            usage.reasoning_tokens = thought or 0

    def finish(self) -> pb.GenerateChunk:
        reason = self._finish_reason()
        calls = self._calls.finish(is_cut=reason == pb.FINISH_REASON_LENGTH)
        chunk = pb.GenerateChunk(text=self._stops.flush(), tool_calls=calls)
        finish, now = chunk.finish, time.monotonic()
        finish.reason, finish.stop = reason, self._stops.matched or ""
        finish.usage.CopyFrom(self._usage)
        finish.usage.completion_tokens = self._usage.completion_tokens or self._pieces
        finish.usage.reasoning_tokens = self._usage.reasoning_tokens or self._thoughts
        first_token = self._first_token or now
        finish.timings.prompt_seconds = first_token - self._arrived
        finish.timings.generation_seconds = now - first_token
        return chunk

    def _finish_reason(self) -> pb.FinishReason.ValueType:
        if self.met_a_stop:
            return pb.FINISH_REASON_STOP
        if self._reason == "length" or self._is_cut_unsaid():
            return pb.FINISH_REASON_LENGTH
        is_whole = self._is_done and self._pieces and not self._reason
        if self._reason not in _NATURAL_ENDS and not is_whole:
            how = f"with the reason {self._reason!r}" if self._reason else "without a reason"
            raise HostlerError("internal", f"{self._server} ended the answer {how}.")
        if self._calls:
            return pb.FINISH_REASON_TOOL_CALLS
        if self._reason == "tool_calls":
            raise HostlerError("internal", f"{self._server} ended with calls, but sent none.")
        if self._must_call:
            message = f"{self._server} did not make the model call a tool. Use tool_choice auto."
            raise HostlerError("unsupported", message, param="tool_choice")
        return pb.FINISH_REASON_STOP

    def _is_cut_unsaid(self) -> bool:
        """Some servers give no reason, or say "tool_calls" for a call that met the limit."""
        room = min(self._max_tokens, self._context_size - self._usage.prompt_tokens)
        if (self._usage.completion_tokens or self._pieces) < room:
            return False
        if self._reason in _NATURAL_ENDS:
            return not self._calls.are_whole
        return self._is_done and not self._reason


def parsed(text: str) -> Any:
    """The text itself, if it is not JSON."""
    try:
        return json.loads(text)
    except ValueError:
        return text


def _is_error(event: Any) -> bool:
    if not isinstance(event, dict):
        return False
    is_typed = "error" in (event.get("object"), event.get("type"))
    return is_typed or bool(event.get("error") or event.get("detail"))


def error_of(server: str, status: int, reply: Any, context_size: int) -> HostlerError:
    """`reply` is the parsed body of a refusal, or an event that has an error."""
    error = reply.get("error") or reply.get("detail") or reply if isinstance(reply, dict) else reply
    details = error if isinstance(error, dict) else {"message": error}
    message = str(details.get("message") or error)[:_LONGEST_MESSAGE]
    if any(sign in str(details.get(key)) for sign in _TOO_LONG for key in details):
        worded = _PROMPT_TOKENS.search(message)
        tokens = int(worded[1]) if worded else details.get("n_prompt_tokens")
        return TooLongError(tokens, context_size)
    if status in _BLAMES_THE_REQUEST or details.get("code") in _BLAMES_THE_REQUEST:
        return HostlerError("invalid_request", f"{server} refused the request: {message}")
    return HostlerError("internal", f"{server} failed: {message}")
