"""A file that comes with a request. It waits on disk, so a retry can send it again."""

import hashlib
import tempfile
from collections.abc import Iterator

from hostler.limits import MAX_UPLOAD_BYTES
from hostler_sdk import HostlerError
from hostler_sdk._shared.sound import UPLOAD_PART_BYTES


class Upload:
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


def upload_too_large() -> HostlerError:
    message = (
        f"The file is larger than {MAX_UPLOAD_BYTES // 2**30} GiB. "
        "Split it, or compress it as mp3 or flac."
    )
    return HostlerError("request_too_large", message, param="file")
