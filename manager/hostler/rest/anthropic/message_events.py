"""/v1/messages: its reply, whole or as events."""

import secrets
from collections.abc import Iterator, Sequence

import pydantic_core

from hostler.rest.blocks import Block, BlocksDialect
from hostler.rest.errors import anthropic_error
from hostler.rest.replies import Event
from hostler.rest.shapes import Json
from hostler_sdk import HostlerError
from hostler_sdk.v1 import backend_pb2 as pb

_DELTAS = {  # by the kind of block: the delta's type, and the key of its text
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_SIGNATURE = "hostler"  # it proves nothing, but clients send back only thinking that has one
_MOST_PINGS = 24  # four minutes of them
_STOP_REASONS = {pb.FINISH_REASON_LENGTH: "max_tokens", pb.FINISH_REASON_TOOL_CALLS: "tool_use"}


class MessagesDialect(BlocksDialect):
    def __init__(self, model: str, stop_sequences: Sequence[str]) -> None:
        super().__init__()
        self._stop_sequences = stop_sequences
        self._pings = 0
        self._head = {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": model,
        }

    def begun(self, prompt: pb.Prompt) -> Iterator[Json]:
        usage = _usage(pb.Usage(prompt_tokens=prompt.tokens, cached_tokens=prompt.cached_tokens))
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        yield {"type": "message_start", "message": self._head | empty}

    def opened(self, block: Block) -> Iterator[Json]:
        content = _content(block)
        yield {"type": "content_block_start", "index": block.index, "content_block": content}

    def grew(self, block: Block, text: str) -> Iterator[Json]:
        kind, key = _DELTAS[block.kind]
        delta = {"type": kind, key: text}
        yield {"type": "content_block_delta", "index": block.index, "delta": delta}

    def closed(self, block: Block, finish: pb.Finish) -> Iterator[Json]:
        if block.kind == "reasoning":
            delta = {"type": "signature_delta", "signature": _SIGNATURE}
            yield {"type": "content_block_delta", "index": block.index, "delta": delta}
        yield {"type": "content_block_stop", "index": block.index}

    def ended(self, finish: pb.Finish) -> Iterator[Json]:
        usage = _usage(finish.usage)
        yield {"type": "message_delta", "delta": self._ending(finish), "usage": usage}
        yield {"type": "message_stop"}

    def waiting(self) -> Iterator[Json]:
        # Claude Code gives up on a stream of only pings after ten minutes. They still come first,
        # since an answer that begins early has no counts at its start, and may gain an empty block.
        if self.blocks or self._pings == _MOST_PINGS:
            yield from self.grow_by_nothing()
        else:
            self._pings += 1
            yield {"type": "ping"}

    def result(self, finish: pb.Finish) -> Json:
        content, usage = [_content(block) for block in self.blocks], _usage(finish.usage)
        return {**self._head, "content": content, **self._ending(finish), "usage": usage}

    def error_events(self, error: HostlerError) -> Iterator[Event]:
        yield self.event(anthropic_error(error))

    def _ending(self, finish: pb.Finish) -> Json:
        # A stop string from the model's config is not one of the client's.
        stopped = finish.reason == pb.FINISH_REASON_STOP and finish.stop
        if stopped and finish.stop in self._stop_sequences:
            return {"stop_reason": "stop_sequence", "stop_sequence": finish.stop}
        return {"stop_reason": _STOP_REASONS.get(finish.reason, "end_turn"), "stop_sequence": None}


def _content(block: Block) -> Json:
    if block.kind == "call":
        # Partial, for a call that max_tokens cut.
        arguments = pydantic_core.from_json(block.text or "{}", allow_partial=True)
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}
    if block.kind == "reasoning":
        signature = _SIGNATURE if block.pieces else ""  # a stream signs a block at its end
        return {"type": "thinking", "thinking": block.text, "signature": signature}
    return {"type": "text", "text": block.text}


def _usage(usage: pb.Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,  # as Anthropic counts them
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    }
