"""The events and errors of OpenAI's API, with those that its usual servers add, as ours."""

import secrets
import time
from typing import Any

from hostler_sdk._runtime.parsing.text import StopFilter
from hostler_sdk._runtime.prompting.messages import must_call
from hostler_sdk._runtime.prompting.prompts import too_long
from hostler_sdk._shared.errors import HostlerError
from hostler_sdk.v1 import backend_pb2 as pb

_TOO_LONG = ("exceed_context_size_error", "context_length_exceeded", "maximum context length")
_BLAMES_THE_REQUEST = (400, 413, 422, 501)
_NATURAL_ENDS = ("stop", "tool_calls", "eos", "eos_token", "stop_sequence")
_LONGEST_MESSAGE = 1000


class Answer:
    """Reads one stream."""

    def __init__(self, server: str, request: pb.GenerateRequest) -> None:
        self._server = server
        self._must_call = must_call(request.chat)
        self._stops = StopFilter(request.stop)
        self._reason = ""
        self._usage = pb.Usage()
        self._pieces = self._thoughts = 0  # a token each, where the server gives no count
        self._calls: dict[int, int] = {}  # ours, which start from 0, by the server's index
        self._arrived = time.monotonic()
        self._first_token: float | None = None

    @property
    def met_a_stop(self) -> bool:
        return self._stops.matched is not None

    @property
    def has_ended(self) -> bool:
        return self.met_a_stop or bool(self._reason)

    def end(self) -> None:
        """The server says that the answer is whole, though it may have given no reason."""
        self._reason = self._reason or "stop"

    def read(self, event: dict[str, Any]) -> pb.GenerateChunk | pb.Prefill | None:
        self._note_usage(event)
        if progress := event.get("prompt_progress"):
            self._usage.prompt_tokens = progress["total"]
            self._usage.cached_tokens = progress["cache"]
            return pb.Prefill(done=progress["processed"], tokens=progress["total"])
        choice = (event.get("choices") or [{}])[0]
        self._reason = choice.get("finish_reason") or self._reason
        delta = choice.get("delta") or {}
        text = delta.get("content") or choice.get("text") or ""
        thought = delta.get("reasoning_content") or delta.get("reasoning") or ""
        calls = [self._call(each) for each in delta.get("tool_calls") or ()]
        if not (text or thought or calls):
            return None
        self._pieces += 1
        self._thoughts += bool(thought)
        chunk = pb.GenerateChunk(text=self._stops.feed(text), reasoning=thought, tool_calls=calls)
        if self._first_token is None:
            self._first_token = time.monotonic()
            chunk.prompt.tokens = self._usage.prompt_tokens
            chunk.prompt.cached_tokens = self._usage.cached_tokens
        return chunk

    def _call(self, piece: dict[str, Any]) -> pb.ToolCall:
        function = piece.get("function") or {}
        index = piece.get("index")
        if index is None:  # a server that sends each call whole
            index = len(self._calls)
        call = pb.ToolCall(arguments=function.get("arguments") or "")
        if index not in self._calls:
            self._calls[index] = len(self._calls)
            call.id = piece.get("id") or f"call_{secrets.token_hex(12)}"
            call.name = function.get("name") or ""
        call.index = self._calls[index]
        return call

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
        chunk = pb.GenerateChunk(text=self._stops.flush())
        finish, now = chunk.finish, time.monotonic()
        finish.reason, finish.stop = self._finish_reason(), self._stops.matched or ""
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
        if self._reason == "length":
            return pb.FINISH_REASON_LENGTH
        if self._reason not in _NATURAL_ENDS:
            how = f"with the reason {self._reason!r}" if self._reason else "without a reason"
            raise HostlerError("internal", f"{self._server} ended the answer {how}.")
        if self._calls:
            return pb.FINISH_REASON_TOOL_CALLS
        if self._must_call:
            message = f"{self._server} did not make the model call a tool. Use tool_choice auto."
            raise HostlerError("unsupported", message, param="tool_choice")
        return pb.FINISH_REASON_STOP


def error_of(server: str, status: int, reply: Any, context_size: int) -> HostlerError:
    """`reply` is the parsed body of a refusal, or an event that has an error."""
    error = reply.get("error") or reply.get("detail") or reply if isinstance(reply, dict) else reply
    details = error if isinstance(error, dict) else {"message": error}
    if any(sign in str(details.get(key)) for sign in _TOO_LONG for key in details):
        tokens = details.get("n_prompt_tokens")
        return too_long(f"{tokens} tokens" if tokens else "it fills the context", context_size)
    message = str(details.get("message") or error)[:_LONGEST_MESSAGE]
    if status in _BLAMES_THE_REQUEST or details.get("code") in _BLAMES_THE_REQUEST:
        return HostlerError("invalid_request", f"{server} refused the request: {message}")
    return HostlerError("internal", f"{server} failed: {message}")
