"""Starts backend processes."""

import signal
import sys
import weakref

import anyio

from hostler.racing import first_of
from hostler.supervisor.process import Child, StartError
from hostler_sdk import Backend


class Launcher:
    def __init__(self) -> None:
        self.start_failures: dict[str, str] = {}  # by backend, until one of its processes starts
        self._children: weakref.WeakSet[Child] = weakref.WeakSet()

    async def launch(self, backend: Backend) -> Child:
        # -P keeps the working folder off sys.path, where a stray file could shadow an engine.
        child = await Child.spawn([sys.executable, "-P", "-u", "-m", "hostler_sdk._runtime", backend.engine])
        self._children.add(child)
        return child

    async def try_starting(self, backend: Backend, timeout: float) -> None:
        """Start a process only to see whether it comes up."""
        child = await self.launch(backend)
        reason: str | None = f"no sign of life for {timeout:g} s while starting"
        try:
            with anyio.move_on_after(timeout):
                reason = await first_of(child.announced, child.exited)
        except StartError as error:
            reason = str(error)
        finally:
            await child.stop(0)
        if reason:
            self.note_start_failure(backend.name, reason, child)

    def note_start_failure(self, backend: str, reason: str, child: Child) -> None:
        self.start_failures[backend] = ": ".join([reason, *child.tail.splitlines()[-1:]])

    def kill_all(self) -> None:
        for child in self._children:
            if child.returncode is None:
                child.signal_group(signal.SIGKILL)
