"""An answer as blocks (thinking, text, one for each call), as Responses and Messages send it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from hostler.rest.answers import Answers
from hostler.rest.replies import Event
from hostler.rest.shapes import Json
from hostler_sdk.v1 import backend_pb2 as pb


@dataclass
class Block:
    index: int
    kind: str  # "reasoning", "text" or "call"
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """For a call, its arguments."""
        return "".join(self.pieces)


class BlocksDialect(ABC):
    """Calls `opened`, `grew` and `closed` for each block in turn. Each gives events' data."""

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
    def waiting(self) -> Iterator[Json]: ...
    @abstractmethod
    def result(self, finish: pb.Finish) -> Json: ...

    def event(self, data: Json) -> Event:
        return Event(data, data["type"])

    def events(self, chunk: pb.GenerateChunk) -> Iterable[Event]:
        return map(self.event, self._follow(chunk))

    def keep_alive_events(self) -> Iterable[Event]:
        return map(self.event, self.waiting())

    def last_events(self, finishes: Sequence[pb.Finish]) -> Iterable[Event]:
        return map(self.event, self.ended(finishes[0]))

    def whole(self, answers: Answers, finishes: Sequence[pb.Finish]) -> Json:
        for _ in self._follow(answers.whole(0)):
            pass  # only the blocks that this builds are wanted
        return self.result(finishes[0])

    def begin_once(self, prompt: pb.Prompt) -> Iterator[Json]:
        if not self._begun:
            self._begun = True
            yield from self.begun(prompt)

    def grow_by_nothing(self) -> Iterator[Json]:
        """An empty piece of the open block. Without one, it opens a text block."""
        yield from self.begin_once(pb.Prompt())
        if not self.blocks:
            yield from self._open("text")
        yield from self.grew(self.blocks[-1], "")

    def _follow(self, chunk: pb.GenerateChunk) -> Iterator[Json]:
        yield from self.begin_once(chunk.prompt)
        calls = list(chunk.tool_calls)
        # Only a call's first piece has an id. The open call is ended before any text that follows.
        while calls and not calls[0].id:
            yield from self._add(calls.pop(0).arguments)
        for kind, text in (("reasoning", chunk.reasoning), ("text", chunk.text)):
            continues_a_block = self.blocks and self.blocks[-1].kind == kind
            if text and not continues_a_block:
                yield from self._open(kind)
            yield from self._add(text)
        for call in calls:
            if call.id:
                yield from self._open("call", call.id, call.name)
            yield from self._add(call.arguments)
        if chunk.HasField("finish"):
            if not self.blocks:  # clients expect an empty answer to have an empty text
                yield from self._open("text")
            yield from self.closed(self.blocks[-1], chunk.finish)

    def _open(self, kind: str, call_id: str = "", name: str = "") -> Iterator[Json]:
        if self.blocks:
            yield from self.closed(self.blocks[-1], pb.Finish())
        self.blocks.append(Block(len(self.blocks), kind, call_id, name))
        yield from self.opened(self.blocks[-1])

    def _add(self, text: str) -> Iterator[Json]:
        if text:
            self.blocks[-1].pieces.append(text)
            yield from self.grew(self.blocks[-1], text)
