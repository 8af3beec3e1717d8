"""Starts backend processes, and keeps one ahead of need: importing an engine takes longer than many a load."""

import contextlib
import os
import signal
import weakref
from collections.abc import Awaitable, Callable

import anyio

from hostler.backends.environments import command_for
from hostler.backends.registry import Plugins
from hostler.racing import first_of
from hostler.supervisor.process import Child, StartError
from hostler_sdk import Backend


class Launcher:
    def __init__(self, plugins: Plugins) -> None:
        self._plugins = plugins
        self.start_failures: dict[str, str] = {}  # by backend, until one of its processes starts
        self._children: weakref.WeakSet[Child] = weakref.WeakSet()
        self._likely: Backend | None = None
        self._spare: tuple[Backend, Child] | None = None
        self._restock = anyio.Event()

    async def launch(self, backend: Backend) -> Child:
        self.expect(backend)
        if (
            self._spare is not None
            and self._spare[0] is backend
            and self._spare[1].returncode is None
        ):
            child, self._spare = self._spare[1], None
            return child
        return await self._spawn(backend)

    def expect(self, backend: Backend) -> None:
        self._likely = backend
        self._restock.set()

    async def keep_spare(self, until_calm: Callable[[], Awaitable[None]]) -> None:
        """Have a process of the likeliest backend waiting. It starts only in calm, so as to slow no answer."""
        try:
            while True:
                await self._restock.wait()
                await until_calm()
                self._restock = anyio.Event()
                await self._discard_spare()
                if self._likely is not None and self._likely.name not in self.start_failures:
                    with contextlib.suppress(OSError):  # a load that needs one will report this
                        self._spare = self._likely, await self._spawn(self._likely)
        finally:
            await self._discard_spare()

    async def _discard_spare(self) -> None:
        spare, self._spare = self._spare, None
        if spare is not None:
            await spare[1].stop(0)

    async def _spawn(self, backend: Backend) -> Child:
        variables = {}
        if environment := self._plugins.environments.get(
            backend.name
        ):  # engines run their packages' programs
            variables["PATH"] = os.pathsep.join(
                [str(environment.python.parent), *os.get_exec_path()]
            )
        child = await Child.spawn(command_for(backend, environment), variables)
        self._children.add(child)
        return child

    async def try_starting(self, backend: Backend, timeout: float) -> None:
        """Start a process only to see whether it comes up."""
        try:
            child = await self.launch(backend)
        except OSError as error:
            self.start_failures[backend.name] = f"could not be started: {error}"
            return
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
