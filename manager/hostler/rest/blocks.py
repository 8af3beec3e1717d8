"""An answer as a row of blocks (thinking, text, one for each call), as Responses and Messages stream it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

from hostler.rest.generating import Answers, Json
from hostler_sdk.v1 import backend_pb2 as pb


@dataclass
class Block:
    index: int
    kind: str  # "reasoning", "text" or "call"
    call_id: str = ""
    name: str = ""
    text: str = ""  # for a call, its arguments


class BlocksDialect(ABC):
    """Calls `opened`, `grew` and `closed` for each block in turn. Each gives events."""

    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self._begun = False

    @abstractmethod
    def begun(self, prompt: pb.Prompt) -> Iterator[Json]: ...
    @abstractmethod
    def opened(self, block: Block) -> Iterator[Json]: ...
    @abstractmethod
    def grew(self, block: Block, text: str) -> Iterator[Json]: ...
    @abstractmethod
    def closed(self, block: Block, finish: pb.Finish) -> Iterator[Json]: ...
    @abstractmethod
    def ended(self, finish: pb.Finish) -> Iterator[Json]: ...
    @abstractmethod
    def result(self, finish: pb.Finish) -> Json: ...
    @abstractmethod
    def encode(self, events: Iterator[Json]) -> bytes: ...

    def events(self, chunk: pb.GenerateChunk) -> bytes:
        return self.encode(self._follow(chunk))

    def last_events(self, answers: Answers) -> bytes:
        return self.encode(self.ended(answers[0].finish))

    def whole(self, answers: Answers) -> Json:
        self.events(answers[0])
        return self.result(answers[0].finish)

    def _follow(self, chunk: pb.GenerateChunk) -> Iterator[Json]:
        if not self._begun:
            self._begun = True
            yield from self.begun(chunk.prompt)
        pieces = [("reasoning", "", "", chunk.reasoning), ("text", "", "", chunk.text)]
        pieces += [("call", call.id, call.name, call.arguments) for call in chunk.tool_calls]
        for kind, call_id, name, text in pieces:
            if call_id or (text and (not self.blocks or self.blocks[-1].kind != kind)):
                yield from self._open(Block(len(self.blocks), kind, call_id, name))
            if text:
                self.blocks[-1].text += text
                yield from self.grew(self.blocks[-1], text)
        if chunk.HasField("finish"):
            if not self.blocks:  # clients expect an empty answer to have an empty text
                yield from self._open(Block(0, "text"))
            yield from self.closed(self.blocks[-1], chunk.finish)

    def _open(self, block: Block) -> Iterator[Json]:
        if self.blocks:
            yield from self.closed(self.blocks[-1], pb.Finish())
        self.blocks.append(block)
        yield from self.opened(block)
