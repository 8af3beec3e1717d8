"""The RAM that a backend's prompt cache may hold, which changes as other models come and go."""

from collections.abc import Awaitable, Callable
from typing import NoReturn

import anyio


class Allowance:
    def __init__(self) -> None:
        self.used = 0  # as the backend last said
        self.ram_bytes = 0
        self._known_to_backend = 0
        self._changed = anyio.Event()

    def allow(self, ram_bytes: int) -> None:
        self.ram_bytes = ram_bytes
        self._changed.set()

    def announce(self) -> int:
        """The figure to send to the backend now."""
        self._known_to_backend = self.ram_bytes
        self.used = min(self.used, self.ram_bytes)
        return self.ram_bytes

    async def keep_announcing(self, send: Callable[[int], Awaitable[None]]) -> NoReturn:
        while True:
            self._changed = anyio.Event()
            if self.ram_bytes != self._known_to_backend:
                await send(self.announce())
            else:
                await self._changed.wait()
