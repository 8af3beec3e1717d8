"""What backends write: cut into lines, kept in a bounded ring, and passed to the log."""

import asyncio
import codecs
import itertools
import re
import time
from collections import deque
from collections.abc import AsyncIterator

import structlog

from hostler_sdk._shared.protocol import RECEIPT
from hostler_sdk.v1.manager_pb2 import LogLine

_MAX_LINE = 2000
_RING_LINES = 2000
_LOGGED_LINES_PER_SECOND = 200
_TERMINAL_CODES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")

log = structlog.get_logger()


class LineSplitter:
    """Reads bytes as a terminal shows them: a carriage return lets a line overwrite itself."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._pending = ""

    def feed(self, data: bytes) -> list[str]:
        *lines, rest = (self._pending + self._decoder.decode(data)).split("\n")
        self._pending = _visible(rest) + ("\r" if rest.endswith("\r") else "")
        return [text for line in lines if (text := _clean(line))]

    def flush(self) -> list[str]:
        return self.feed(b"\n")


def _visible(line: str) -> str:
    return line.rstrip("\r").rpartition("\r")[2][:_MAX_LINE]


def _clean(line: str) -> str:
    return _TERMINAL_CODES.sub("", _visible(line)).rstrip()


class ModelLog:
    """The output of all of one model's processes."""

    def __init__(self, model: str) -> None:
        self._model = model
        self._ring: deque[LogLine] = deque(maxlen=_RING_LINES)
        self._written = 0
        self._grew = asyncio.Event()
        self._second = 0
        self._logged_this_second = 0

    def add(self, backend: str, lines: list[str]) -> None:
        now = time.time()
        if int(now) != self._second:
            self._second, self._logged_this_second = int(now), 0
        for text in lines[-_RING_LINES:]:
            self._ring.append(LogLine(time=now, backend=backend, text=text))
            self._written += 1
            if text.startswith(RECEIPT):
                continue
            self._logged_this_second += 1
            if self._logged_this_second <= _LOGGED_LINES_PER_SECOND:
                log.info("backend output", model=self._model, backend=backend, line=text)
            elif self._logged_this_second == _LOGGED_LINES_PER_SECOND + 1:
                log.warning(
                    "too much backend output; see hostler logs", model=self._model, backend=backend
                )
        self._grew.set()
        self._grew = asyncio.Event()

    async def lines(self, *, follow: bool) -> AsyncIterator[LogLine]:
        seen = 0
        while True:
            grew, unseen, seen = self._grew, self._written - seen, self._written
            for line in list(itertools.islice(self._ring, max(0, len(self._ring) - unseen), None)):
                yield line
            if not follow:
                return
            await grew.wait()
