"""The size bound of the disk tier, which all models and all servers on a cache folder share."""

import contextlib
import errno
import fcntl
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from hostler_sdk._runtime.scheduling.tiers import files

_LEFT_FREE = 2**29  # a cache must not take the last of a disk


class Budget:
    """The entries of every model under `root`. Valid while `locked` holds the lock."""

    def __init__(self, root: Path, capacity: int) -> None:
        self._root, self._capacity = root, capacity
        found = []
        for path in root.glob("*/*"):
            with contextlib.suppress(FileNotFoundError):
                if path.suffix == files.UNFINISHED:  # writers hold the lock, so this one has died
                    path.unlink()
                elif path.suffix == files.SUFFIX and path.is_file():
                    status = path.stat()
                    found.append((status.st_mtime_ns, status.st_size, path))
        self._newest_first = sorted(found, reverse=True)
        self._used = sum(size for _, size, _ in found)

    def reserve(self, size: int) -> None:
        """Make room for a new entry, by deleting the least recently used."""
        free = shutil.disk_usage(self._root).free - _LEFT_FREE
        if size > free + self._used:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        allowed = min(self._capacity, self._used + free)
        while self._newest_first and self._used + size > allowed:
            _, freed, path = self._newest_first.pop()
            path.unlink(missing_ok=True)
            self._used -= freed
        if self._used + size > allowed:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        self._used += size


@contextlib.contextmanager
def locked(root: Path, capacity: int) -> Iterator[Budget]:
    """Only writers take the lock. The kernel frees that of a killed one."""
    with open(root / "lock", "ab", opener=files.open_privately) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield Budget(root, capacity)
