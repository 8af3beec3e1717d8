"""/v1/responses: its reply, whole or as events."""

import itertools
import secrets
import time
from collections.abc import Iterator
from typing import Any

from hostler.rest.blocks import Block, BlocksDialect
from hostler.rest.errors import openai_error
from hostler.rest.replies import Event
from hostler.rest.shapes import Json
from hostler_sdk import HostlerError
from hostler_sdk.v1 import backend_pb2 as pb

# Both by the kind of block.
_CONTENT_TYPES = {
    "reasoning": "reasoning_text",
    "text": "output_text",
    "call": "function_call_arguments",
}
_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}


class ResponsesDialect(BlocksDialect):
    def __init__(self, echo: Json, *, echo_is_large: bool) -> None:
        super().__init__()
        self._token = secrets.token_hex(12)
        self._numbers = itertools.count()
        self._done: list[Json] = []
        self._echo_is_large = echo_is_large
        self._head = {
            "id": f"resp_{self._token}",
            "object": "response",
            "created_at": int(time.time()),
            **echo,
            "store": False,
            "error": None,
            "incomplete_details": None,
        }

    def event(self, data: Json) -> Event:
        numbered = {**data, "sequence_number": next(self._numbers)}
        return Event(numbered, data["type"], large=self._echo_is_large and "response" in data)

    def begun(self, prompt: pb.Prompt) -> Iterator[Json]:
        response = {**self._head, "status": "in_progress", "output": []}
        yield {"type": "response.created", "response": response}
        yield {"type": "response.in_progress", "response": response}

    def opened(self, block: Block) -> Iterator[Json]:
        yield _item_event("added", block, self._item(block, "in_progress"))
        yield from self._part_events(block, "added")

    def grew(self, block: Block, text: str) -> Iterator[Json]:
        yield self._content_event(block, "delta", delta=text)

    def closed(self, block: Block, finish: pb.Finish) -> Iterator[Json]:
        if block.kind == "call":
            yield self._content_event(block, "done", arguments=block.text, name=block.name)
        else:
            yield self._content_event(block, "done", text=block.text)
        yield from self._part_events(block, "done")
        self._done.append(self._item(block, _status(finish)))
        yield _item_event("done", block, self._done[-1])

    def ended(self, finish: pb.Finish) -> Iterator[Json]:
        yield {"type": f"response.{_status(finish)}", "response": self.result(finish)}

    def result(self, finish: pb.Finish) -> Json:
        used, status = finish.usage, _status(finish)
        usage = {
            "input_tokens": used.prompt_tokens,
            "input_tokens_details": {"cached_tokens": used.cached_tokens},
            "output_tokens": used.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": used.reasoning_tokens},
            "total_tokens": used.prompt_tokens + used.completion_tokens,
        }
        cut = {"reason": "max_output_tokens"} if status == "incomplete" else None
        ending = {"status": status, "incomplete_details": cut, "output": self._done, "usage": usage}
        return self._head | ending

    def error_events(self, error: HostlerError) -> Iterator[Event]:
        # The SDKs raise on an event with an `error` member, and not on response.failed.
        details = openai_error(error)["error"]
        yield self.event({**details, "type": "error", "error": details})
        failure = {"code": "server_error", "message": error.message}
        response = {**self._head, "status": "failed", "output": self._done, "error": failure}
        yield self.event({"type": "response.failed", "response": response})

    def _id_of(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self._token}{block.index}"

    def _item(self, block: Block, status: str) -> Json:
        item: Json = {"id": self._id_of(block), "status": status}
        if block.kind == "call":
            call = {"call_id": block.call_id, "name": block.name, "arguments": block.text}
            return item | {"type": "function_call", **call}
        item["content"] = [] if status == "in_progress" else [_part(block)]
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": []}
        return item | {"type": "message", "role": "assistant"}

    def _place(self, block: Block) -> Json:
        place = {"item_id": self._id_of(block), "output_index": block.index}
        return place if block.kind == "call" else place | {"content_index": 0}

    def _content_event(self, block: Block, stage: str, **fields: Any) -> Json:
        if block.kind == "text":
            fields["logprobs"] = []
        kind = f"response.{_CONTENT_TYPES[block.kind]}.{stage}"
        return {"type": kind, **self._place(block), **fields}

    def _part_events(self, block: Block, stage: str) -> Iterator[Json]:
        if block.kind != "call":
            kind = f"response.content_part.{stage}"
            yield {"type": kind, **self._place(block), "part": _part(block)}


def _item_event(stage: str, block: Block, item: Json) -> Json:
    return {"type": f"response.output_item.{stage}", "output_index": block.index, "item": item}


def _part(block: Block) -> Json:
    part: Json = {"type": _CONTENT_TYPES[block.kind], "text": block.text}
    if block.kind == "text":
        part["annotations"] = []
    return part


def _status(finish: pb.Finish) -> str:
    return "incomplete" if finish.reason == pb.FINISH_REASON_LENGTH else "completed"
