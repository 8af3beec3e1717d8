"""The disk tier. A thread of its own writes, and no failure of the disk fails a request."""

import contextlib
import functools
import os
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

from hostler_sdk._runtime.scheduling.tiers import budget, files
from hostler_sdk._runtime.scheduling.tiers.entries import Chain, Entry, Key

_parse_name = functools.lru_cache(maxsize=2**14)(files.parse_name)
_TICK_NS = 1000  # between the times that order the entries of one sequence


class DiskTier:
    def __init__(
        self,
        folder: Path,
        capacity: int,
        *,
        backlog_limit: Callable[[], int],
        is_current: Callable[[], bool],
    ) -> None:
        """`capacity` bounds `folder` and the folders beside it together.

        `backlog_limit` gives the bytes that may wait in RAM to be written.
        `is_current` says whether the weights are still there as they were loaded.
        """
        self.capacity = capacity
        self._folder = folder
        self._backlog_limit, self._is_current = backlog_limit, is_current
        self._heads: dict[str, tuple[Key, int]] = {}  # by file name
        self._complaint = ""
        # What the writer is yet to finish. The condition guards both.
        self._unwritten: dict[Key, memoryview] = {}
        self._untouched: list[list[Key]] = []
        self._changed = threading.Condition()
        threading.Thread(target=self._keep_writing, name="prompt cache", daemon=True).start()

    # On the engine's thread.

    def find(self, chain: Chain) -> list[Entry]:
        # Before the listing, so that an entry which is being renamed into place is in one of them.
        with self._changed:
            waiting = {key: len(state) for key, state in self._unwritten.items()}
        try:
            names = os.listdir(self._folder)  # noqa: PTH208 - paths would take ten times as long
        except OSError:
            names = []
        listed = {name: key for name in names if (key := _parse_name(name))}
        self._heads = {name: head for name, head in self._heads.items() if name in listed}
        digests = chain.digests(key.start for key in (*waiting, *listed.values()))
        sizes = {key: size for key, size in waiting.items() if digests.get(key.start) == key.prefix}
        for name, key in listed.items():
            if digests.get(key.start) == key.prefix and (head := self._head_of(name)):
                sizes[head[0]] = head[1]
        return [Entry(self, key, size) for key, size in sizes.items()]

    def _head_of(self, name: str) -> tuple[Key, int] | None:
        if name not in self._heads:
            try:
                self._heads[name] = files.read_key(self._folder / name)
            except (OSError, files.DamagedError):
                self._drop(name)
        return self._heads.get(name)

    def read(self, key: Key) -> memoryview | None:
        with self._changed:
            if (state := self._unwritten.get(key)) is not None:
                return state
        name = files.name_of(key)
        try:
            return files.read_state(self._folder / name)
        except (OSError, files.DamagedError):
            self._drop(name)
            return None

    def _drop(self, name: str) -> None:
        """So that a good entry can take a bad one's place."""
        self._heads.pop(name, None)
        with contextlib.suppress(OSError):
            (self._folder / name).unlink()

    def put(self, key: Key, state: memoryview) -> bool:
        with self._changed:
            backlog = sum(map(len, self._unwritten.values()))
            if backlog and backlog + len(state) > self._backlog_limit():
                return False
            self._unwritten[key] = state
            self._changed.notify_all()
        return True

    def touch(self, keys: list[Key]) -> None:
        if keys:
            with self._changed:
                self._untouched.append(keys)
                self._changed.notify_all()

    def flush(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._unwritten and not self._untouched)

    # On the writer's thread.

    def _keep_writing(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._unwritten or self._untouched)
                keys, used = list(self._unwritten), list(self._untouched)
            self._mark_used(used)  # first, or making room could delete what these go on from
            try:
                if keys and self._is_current():
                    self._write(keys)
            except OSError as error:
                self._complain(error)
            self._mark_used(used)
            with self._changed:
                for key in keys:
                    self._unwritten.pop(key, None)
                del self._untouched[: len(used)]
                self._changed.notify_all()

    def _write(self, keys: list[Key]) -> None:
        root = self._folder.parent
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._folder.mkdir(mode=0o700, exist_ok=True)
        with budget.locked(root, self.capacity) as room:
            for key in keys:
                state = self._unwritten[key]
                room.reserve(files.size_of(key, state))
                files.write(self._folder, key, state)
                with self._changed:
                    del self._unwritten[key]
        self._complaint = ""

    def _mark_used(self, sequences: list[list[Key]]) -> None:
        for keys in sequences:
            now = time.time_ns()
            for position, key in enumerate(keys):
                used = now - position * _TICK_NS
                with contextlib.suppress(OSError):
                    os.utime(self._folder / files.name_of(key), ns=(used, used))

    def _complain(self, error: OSError) -> None:
        if self._complaint != (reason := error.strerror or str(error)):
            self._complaint = reason
            message = f"Prompts cannot be kept in {self._folder}: {reason}. Answers go on without."
            print(message, file=sys.stderr, flush=True)
