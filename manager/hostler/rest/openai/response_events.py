"""/v1/responses: its reply, whole or as events."""

import itertools
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from pydantic_core import to_json

from hostler.rest.blocks import Block, BlocksDialect
from hostler.rest.errors import openai_error
from hostler.rest.openai.response_store import item_id, new_response_id
from hostler.rest.openai.response_tools import SEARCH, Callee, custom_input, parsed_arguments
from hostler.rest.replies import Event
from hostler.rest.shapes import Json
from hostler_sdk import HostlerError
from hostler_sdk.v1 import backend_pb2 as pb

# Both by the kind of block, or for a call by the kind of tool.
_CONTENT_TYPES = {
    "reasoning": "reasoning_text",
    "text": "output_text",
    "function": "function_call_arguments",
    "custom": "custom_tool_call_input",
}
_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "function": "fc", "custom": "ctc", SEARCH: "tsc"}
# Clients send the request again after any failure that has no code of these.
_FAILURE_CODES = {
    "context_length_exceeded": "context_length_exceeded",
    "invalid_request": "invalid_prompt",
    "unsupported": "invalid_prompt",
    "overloaded": "rate_limit_exceeded",
}

# Takes a finished response's id, its output, and JSON objects with its other members.
Keep = Callable[[str, list[Json], list[bytes]], None]


class ResponsesDialect(BlocksDialect):
    def __init__(
        self, echo: Json, callees: Mapping[str, Callee], keep: Keep | None, *, echo_is_large: bool
    ) -> None:
        super().__init__()
        self._id = new_response_id()
        self._callees = callees
        self._keep = keep
        self._numbers = itertools.count()
        self._done: list[Json] = []
        self._echo_is_large = echo_is_large
        self._head = {
            "id": self._id,
            "object": "response",
            "created_at": int(time.time()),
            **echo,
            "store": keep is not None,
            "error": None,
        }
        # Now, since a large request is translated off the event loop.
        self._head_json = to_json(self._head) if keep else b""
        self._head["incomplete_details"] = None

    def event(self, data: Json) -> Event:
        numbered = {**data, "sequence_number": next(self._numbers)}
        return Event(numbered, data["type"], large=self._echo_is_large and "response" in data)

    def begun(self, prompt: pb.Prompt) -> Iterator[Json]:
        yield self._progress("created")
        yield self._progress("in_progress")

    def waiting(self) -> Iterator[Json]:
        yield from self.begin_once(pb.Prompt())
        yield self._progress("in_progress")

    def opened(self, block: Block) -> Iterator[Json]:
        yield _item_event("added", block, self._item(block, "in_progress"))
        yield from self._part_events(block, "added")

    def grew(self, block: Block, text: str) -> Iterator[Json]:
        if self._kind(block) not in ("custom", SEARCH):  # these need their JSON parsed
            yield self._content_event(block, "delta", delta=text)

    def closed(self, block: Block, finish: pb.Finish) -> Iterator[Json]:
        kind = self._kind(block)
        if kind == "custom":
            text = custom_input(block.text)
            yield self._content_event(block, "delta", delta=text)
            yield self._content_event(block, "done", input=text)
        elif kind == "function":
            name = self._callee(block).name
            yield self._content_event(block, "done", arguments=block.text, name=name)
        elif kind != SEARCH:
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
        ending = {"status": status, "incomplete_details": cut, "usage": usage}
        if self._keep is not None:  # before the client can know that the response is complete
            self._keep(self._id, self._done, [self._head_json, to_json(ending)])
        return self._head | ending | {"output": self._done}

    def error_events(self, error: HostlerError) -> Iterator[Event]:
        yield from map(self.event, self.begin_once(pb.Prompt()))
        # The SDKs raise on an event with an `error` member, and not on response.failed.
        details = openai_error(error)["error"]
        yield self.event({**details, "type": "error", "error": details})
        code = _FAILURE_CODES.get(error.code, "server_error")
        failure = {"code": code, "message": details["message"]}
        response = {**self._head, "status": "failed", "output": self._done, "error": failure}
        yield self.event({"type": "response.failed", "response": response})

    def _progress(self, stage: str) -> Json:
        response = {**self._head, "status": "in_progress", "output": list(self._done)}
        return {"type": f"response.{stage}", "response": response}

    def _callee(self, block: Block) -> Callee:
        return self._callees.get(block.name) or Callee(block.name)

    def _kind(self, block: Block) -> str:
        return self._callee(block).kind if block.kind == "call" else block.kind

    def _id_of(self, block: Block) -> str:
        return item_id(_ID_PREFIXES[self._kind(block)], self._id, block.index)

    def _item(self, block: Block, status: str) -> Json:
        item: Json = {"id": self._id_of(block), "status": status}
        if block.kind == "call":
            return item | self._call(block)
        item["content"] = [] if status == "in_progress" else [_part(block)]
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": []}
        return item | {"type": "message", "role": "assistant"}

    def _call(self, block: Block) -> Json:
        callee = self._callee(block)
        if callee.kind == SEARCH:
            search = {"call_id": block.call_id, "arguments": parsed_arguments(block.text)}
            return {"type": "tool_search_call", "execution": "client", **search}
        call = {"call_id": block.call_id, "name": callee.name}
        if callee.namespace:
            call["namespace"] = callee.namespace
        if callee.kind == "custom":
            return {"type": "custom_tool_call", **call, "input": custom_input(block.text)}
        return {"type": "function_call", **call, "arguments": block.text}

    def _place(self, block: Block) -> Json:
        place = {"item_id": self._id_of(block), "output_index": block.index}
        return place if block.kind == "call" else place | {"content_index": 0}

    def _content_event(self, block: Block, stage: str, **fields: Any) -> Json:
        if block.kind == "text":
            fields["logprobs"] = []
        content = _CONTENT_TYPES[self._kind(block)]
        return {"type": f"response.{content}.{stage}", **self._place(block), **fields}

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
