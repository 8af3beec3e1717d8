"""An engine that works at the level of requests."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator
from typing import TYPE_CHECKING

from hostler_sdk._engine import Engine

if TYPE_CHECKING:
    from hostler_sdk.v1 import backend_pb2 as pb


class RequestEngine(Engine, ABC):
    """It is given each request as backend.proto has it, and keeps that contract by itself.

    Unlike those of the other engines, its async methods run on the process's event loop. So they
    must not block, and up to `concurrency` answers run at once.
    """

    async def start(self) -> None:
        """Finish the load, or raise LoadError."""

    @abstractmethod
    def describe(self, loaded: pb.Loaded) -> None:
        """Declare capabilities and sampling fields. Called after `start`."""

    @abstractmethod
    def generate(
        self, request: pb.GenerateRequest
    ) -> AsyncGenerator[pb.GenerateChunk | pb.Prefill, None]:
        """Yield one answer, of which the last chunk has `finish`. Raise HostlerError to refuse it.

        The generator is closed when the client leaves. A `Prefill` shows that a prompt advances.
        """

    async def stop(self) -> None:
        """Called before the process exits. It has four seconds."""
