"""Replies that wait to be sent. A short request can ask for very many, so they may go to disk."""

import tempfile
from array import array
from typing import Any

_IN_MEMORY_BYTES = 2**20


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
