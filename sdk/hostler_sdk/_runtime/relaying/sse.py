"""Server-sent events, with what the standard would pass over: that is where servers put errors."""

import re
from collections.abc import AsyncGenerator, AsyncIterable
from typing import NamedTuple

_LINE_END = re.compile(rb"\r\n|\n|\r")
_PASSED_OVER = ("", "id", "retry")  # the first is a comment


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
