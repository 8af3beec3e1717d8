"""A server program as a child of the backend's process.

It stays in that process's group and writes to its output. So the supervisor has its log, and
whatever ends the backend ends the program too, even when the supervisor itself is killed.
"""

import asyncio
import contextlib
import os
import signal
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NoReturn

import httpx2
import psutil

from hostler_sdk._shared.errors import LoadError

_START_POLL_SECONDS = 0.02
_HEALTH_SECONDS = 2.0
_FAILED_CHECKS = 3  # in a row
_BUSY_SHARE = 0.05  # of a core; less is only the answering of health checks


class Program:
    _process: asyncio.subprocess.Process

    def __init__(self, name: str, client: httpx2.AsyncClient, health_path: str) -> None:
        self._name, self._client, self._health_path = name, client, health_path
        self._watchers: list[asyncio.Task[None]] = []

    async def start(
        self,
        command: Sequence[str],
        variables: Mapping[str, str],
        folder: Path,
        show_life: Callable[[], None],
    ) -> None:
        """Returns once it is healthy."""
        try:
            self._process = await asyncio.create_subprocess_exec(
                *command, env=os.environ | dict(variables), cwd=folder
            )
        except OSError as error:
            raise LoadError(f"{command[0]} could not be started: {error.strerror}") from None
        showing_life = asyncio.create_task(self._while_busy(show_life))
        try:
            while await self._sickness():
                if self._process.returncode is not None:
                    raise LoadError(f"{self._name} {self._ending()}")
                await asyncio.sleep(_START_POLL_SECONDS)
        finally:
            showing_life.cancel()
        self._watchers = [asyncio.create_task(each) for each in (self._mourn(), self._examine())]

    async def _while_busy(self, show_life: Callable[[], None]) -> None:
        """A program may load for minutes in silence. One that is idle as well has hung."""
        used, since = 0.0, time.monotonic()
        while True:
            await asyncio.sleep(1)
            earlier, used = used, self._cpu_seconds()
            began, since = since, time.monotonic()
            if abs(used - earlier) > _BUSY_SHARE * (since - began):
                show_life()

    def _cpu_seconds(self) -> float:
        total = 0.0
        with contextlib.suppress(psutil.Error):
            for process in psutil.Process().children(recursive=True):
                total += sum(process.cpu_times()[:2])
        return total

    async def _sickness(self) -> str:
        """Empty if it is healthy. A slow reply is waited for: the supervisor times the work."""
        try:
            response = await self._client.get(self._health_path)
        except httpx2.TransportError as error:
            return f"cannot be reached: {error}"
        return "" if response.is_success else f"answers {response.status_code} to a health check"

    async def _examine(self) -> None:
        failures = 0
        while True:
            await asyncio.sleep(_HEALTH_SECONDS)
            sickness = await self._sickness()
            failures = failures + 1 if sickness else 0
            if failures == _FAILED_CHECKS:
                _exit(f"{self._name} {sickness}", 1)

    async def _mourn(self) -> None:
        code = await self._process.wait()
        _exit(f"{self._name} {self._ending()}", code)

    def _ending(self) -> str:
        code = self._process.returncode or 0
        if -code in set(signal.Signals):
            return f"was killed by {signal.Signals(-code).name}"
        return f"exited with code {code}"

    async def await_death(self) -> None:
        """For a call that has lost its connection. If the program is dying, this never returns.

        The backend then ends with it, and the supervisor can try the request again.
        """
        await asyncio.sleep(_HEALTH_SECONDS / 2)
        while await self._sickness():
            await asyncio.sleep(_HEALTH_SECONDS)

    async def stop(self) -> None:
        """It has had the same SIGTERM as this process, and a second would cut its exit short."""
        for watcher in self._watchers:
            watcher.cancel()
        if self._watchers:
            await self._process.wait()


def _exit(reason: str, code: int) -> NoReturn:
    """As the program did, since the supervisor tells a fault from a kill by that."""
    print(reason, file=sys.stderr, flush=True)
    if code < 0:
        with contextlib.suppress(OSError):  # SIGKILL has no handler to take away
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    os._exit(abs(code))
