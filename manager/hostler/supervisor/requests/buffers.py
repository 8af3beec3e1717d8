"""What waits between a front and a backend: replies and uploads. Large ones wait on disk."""

import asyncio
import hashlib
import tempfile
from array import array
from collections.abc import Iterable, Iterator
from typing import Any, Self

from hostler.common.limits import MAX_UPLOAD_BYTES
from hostler.supervisor.requests.trace import Trace
from hostler_sdk import HostlerError
from hostler_sdk.shared.sound import UPLOAD_PART_BYTES

_IN_MEMORY_BYTES = 2**20


class ReplyQueue:
    """Iterate for the replies to all of a request's calls, in the order in which they came."""

    def __init__(self, trace: Trace) -> None:
        self.has_ended = False
        self._trace = trace
        self._unfinished: set[int] = set()
        self._news = asyncio.Event()
        # A front that keeps up finds each reply in `_next`, and never needs a backlog.
        self._next: Any = None
        self._backlog: Backlog | None = None
        self._read_from_backlog = 0
        self._error: HostlerError | None = None

    def expect(self, calls: Iterable[int]) -> None:
        self._unfinished.update(calls)

    def put(self, reply: Any) -> None:
        if self.has_ended:  # a call may run one more step before its cancellation arrives
            return
        if self._next is None and self._backlog is None:
            self._next = reply
        else:
            if self._backlog is None:
                self._backlog = Backlog(type(reply))
            self._backlog.append(reply)
        self._news.set()

    def finish(self, call: int) -> None:
        self._unfinished.discard(call)
        if not self._unfinished and not self.has_ended:
            self._end("ok")

    def cut_short(self, error: HostlerError | None) -> None:
        """The reader gets the error after the replies that came before it."""
        self._error = error and self._trace.client.view_of(error)
        self._end(error.code if error else "cancelled")

    def _end(self, outcome: str) -> None:
        self.has_ended, self._trace.outcome = True, outcome
        self._news.set()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        while self._next is None and self._backlog is None:
            if self._error is not None:
                raise self._error
            if self.has_ended:
                raise StopAsyncIteration
            self._news.clear()
            await self._news.wait()
        if self._next is not None:
            reply, self._next = self._next, None
            return reply
        await asyncio.sleep(0)  # a long backlog must not keep the loop from others
        assert self._backlog is not None
        reply = self._backlog[self._read_from_backlog]
        self._read_from_backlog += 1
        if self._read_from_backlog == len(self._backlog):
            self._drop_backlog()
        return reply

    def _drop_backlog(self) -> None:
        if self._backlog is not None:
            self._backlog.close()
        self._backlog, self._read_from_backlog = None, 0

    def close(self) -> None:
        self._drop_backlog()
        self._error = None  # its traceback would keep a large request until the next collection


class Backlog:
    """A list of messages of one type, which keeps them serialised."""

    def __init__(self, message_type: Any) -> None:
        self._message_type = message_type
        # On disk it has no name, so nothing is left behind however the server ends.
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES)  # noqa: SIM115
        self._offsets = array("Q", [0])

    def __len__(self) -> int:
        return len(self._offsets) - 1

    @property
    def size(self) -> int:
        return self._offsets[-1]

    def append(self, message: Any) -> None:
        self._file.seek(self.size)
        self._offsets.append(self.size + self._file.write(message.SerializeToString()))

    def __getitem__(self, position: int) -> Any:
        start, end = self._offsets[position], self._offsets[position + 1]
        self._file.seek(start)
        return self._message_type.FromString(self._file.read(end - start))

    def close(self) -> None:
        self._file.close()


class Upload:
    """A file that comes with a request. It is kept, so that a retry can send it again."""

    def __init__(self) -> None:
        self.size = 0
        self._hash = hashlib.sha256()
        # On disk it has no name, so nothing is left behind however the server ends.
        self._file = tempfile.SpooledTemporaryFile(UPLOAD_PART_BYTES)  # noqa: SIM115

    def add(self, data: bytes) -> None:
        self.size += len(data)
        if self.size > MAX_UPLOAD_BYTES:
            raise upload_too_large()
        self._hash.update(data)
        try:
            self._file.write(data)
        except OSError as error:
            message = (
                f"The server cannot keep the file: {error.strerror}. Free space in its TMPDIR."
            )
            raise HostlerError("overloaded", message) from None

    def digest(self) -> bytes:
        return self._hash.digest()

    def parts(self) -> Iterator[bytes]:
        for start in range(0, self.size, UPLOAD_PART_BYTES):
            if self._file.closed:  # the request has ended, and gRPC does not know yet
                return
            self._file.seek(start)
            yield self._file.read(UPLOAD_PART_BYTES)

    def close(self) -> None:
        self._file.close()


def upload_too_large(limit: int = MAX_UPLOAD_BYTES) -> HostlerError:
    size = f"{limit >> 30} GiB" if limit >> 30 else f"{limit >> 20} MiB"
    message = f"The file is larger than {size}. Split it, or compress it."
    return HostlerError("request_too_large", message, param="file")
