"""One backend process with its channel: loading it, calling it, and watching its health."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

import anyio
import anyio.lowlevel
import grpc
import psutil
from grpc_health.v1 import health_pb2, health_pb2_grpc

from hostler.racing import first_of
from hostler.supervisor.process import STOP_GRACE_SECONDS, Child, StartError
from hostler_sdk import HostlerError
from hostler_sdk._shared.protocol import REQUEST_ID_KEY, UNLIMITED_MESSAGES
from hostler_sdk._shared.status import error_from
from hostler_sdk.v1 import backend_pb2 as pb
from hostler_sdk.v1.backend_pb2_grpc import BackendStub

CHANNEL_OPTIONS = (
    *UNLIMITED_MESSAGES,
    ("grpc.enable_http_proxy", 0),  # or http_proxy would capture this local channel
    ("grpc.enable_retries", 0),
    ("grpc.default_authority", "localhost"),
)
# A dying process drops its connections just before it can be reaped, and its exit says more.
_EXIT_WAIT_SECONDS = 0.5


class ConnectionLostError(Exception):
    pass


class LoadFailedError(Exception):
    def __init__(
        self, reason: str, *, lacked_resources: bool = False, interrupted: bool = False
    ) -> None:
        super().__init__(reason)
        self.lacked_resources = lacked_resources
        self.interrupted = (
            interrupted  # killed or frozen, which may be no fault of the model or the settings
        )


@contextlib.asynccontextmanager
async def _guarded() -> AsyncIterator[None]:
    """Around every call. grpc.aio reports a call that was cut as CancelledError, which ends a task silently."""
    try:
        yield
    except grpc.aio.AioRpcError as error:
        if error.code() in (grpc.StatusCode.CANCELLED, grpc.StatusCode.DEADLINE_EXCEEDED):
            raise ConnectionLostError(error.code().name) from None
        failure = error_from(error)
        if failure.code == "backend_failed":
            raise ConnectionLostError(failure.message) from None
        if failure.code == "internal" and error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED:
            failure.code = "overloaded"
        raise failure from None
    except grpc.aio.UsageError:
        raise ConnectionLostError("the channel is closed") from None
    except asyncio.CancelledError:
        await anyio.lowlevel.checkpoint_if_cancelled()  # raises the cancel scope's own exception
        task = asyncio.current_task()
        if task is not None and task.cancelling():
            raise
        raise ConnectionLostError("the call was cancelled") from None


class Instance:
    def __init__(self, backend: str, child: Child, stall_timeout: float) -> None:
        self.backend = backend
        self.child = child
        self.loaded = pb.Loaded()
        self.listening = False
        self.spoke = False
        self.answered = False
        self.failure = ""  # how it died or stalled
        self.suspect = anyio.Event()  # set once it must get no more requests
        self.stopped = anyio.Event()
        self._stall_timeout = stall_timeout
        self._channel: grpc.aio.Channel | None = None
        self._calls = 0
        self._events = 0

    async def load(
        self, request: pb.LoadRequest, on_progress: Callable[[pb.LoadProgress], None]
    ) -> None:
        """Raises LoadFailedError as soon as the process exits, refuses or falls silent."""
        heard = anyio.current_time()

        async def converse() -> str:
            nonlocal heard
            await self.child.announced()
            self.listening, heard = True, anyio.current_time()
            # Opened only now: a channel that fails to connect backs off for a second.
            self._channel = grpc.aio.insecure_channel(f"unix:{self.child.socket}", CHANNEL_OPTIONS)
            self._stub: Any = BackendStub(self._channel)
            self._health: Any = health_pb2_grpc.HealthStub(self._channel)
            try:
                if unhealthy := await self._check_health():
                    return unhealthy
                async with self._streaming(self._stub.Load, request) as events:
                    async for event in events:
                        heard = anyio.current_time()
                        if event.HasField("loaded"):
                            self.loaded = event.loaded
                            return ""
                        on_progress(event.progress)
            except ConnectionLostError as error:
                await anyio.sleep(_EXIT_WAIT_SECONDS)
                return f"lost its connection: {error}"
            return "Load ended without a `loaded` event"

        async def silence() -> str:
            while (
                due := max(heard, self.child.last_output) + self._stall_timeout
            ) > anyio.current_time():
                await anyio.sleep_until(due)
            doing = "loading" if self.listening else "starting"
            return (
                f"no sign of life for {self._stall_timeout:g} s while {doing} (see --stall-timeout)"
            )

        try:
            if reason := await first_of(converse, self.child.exited, silence):
                raise LoadFailedError(reason, interrupted=(self.child.returncode or -1) < 0)
        except StartError as error:
            raise LoadFailedError(str(error)) from None
        except HostlerError as error:
            raise LoadFailedError(
                error.message, lacked_resources=error.code == "overloaded"
            ) from None

    @contextlib.asynccontextmanager
    async def _streaming(
        self, method: Any, request: Any, request_id: str = ""
    ) -> AsyncIterator[Any]:
        async with _guarded():
            call = method(request, metadata=((REQUEST_ID_KEY, request_id),))
            try:
                yield call
            finally:
                call.cancel()  # leaving the loop does not end the call

    async def generate(
        self,
        request: pb.BackendGenerateRequest,
        request_id: str,
        deliver: Callable[[pb.BackendGenerateChunk], None],
    ) -> None:
        with self._working():
            async with self._streaming(self._stub.Generate, request, request_id) as chunks:
                async for chunk in chunks:
                    self._events += 1
                    self.spoke = True
                    deliver(chunk)
                    if chunk.chunk.HasField("finish"):
                        self.answered = True
                        await asyncio.sleep(
                            0
                        )  # lets the front reply before the call is tidied away
                        return
        raise HostlerError(
            "backend_failed", f"{self.backend} ended an answer without saying why it finished."
        )

    async def call(self, method: str, request: Any, request_id: str) -> Any:
        with self._working():
            async with _guarded():
                reply = await getattr(self._stub, method)(
                    request, metadata=((REQUEST_ID_KEY, request_id),)
                )
        self.answered = True
        return reply

    @contextlib.contextmanager
    def _working(self) -> Iterator[None]:
        self._calls += 1
        try:
            yield
        except ConnectionLostError:
            self.suspect.set()
            raise
        finally:
            self._calls -= 1

    async def _check_health(self) -> str:
        async with _guarded():
            reply = await self._health.Check(
                health_pb2.HealthCheckRequest(), timeout=self._stall_timeout
            )
        return (
            ""
            if reply.status == health_pb2.HealthCheckResponse.SERVING
            else "it reports itself unhealthy"
        )

    async def watch(self) -> None:
        """Return, with `failure` set, once the process has exited, is unhealthy or has stalled."""

        async def disconnected() -> str:
            await self.suspect.wait()
            await anyio.sleep(_EXIT_WAIT_SECONDS)
            return "it dropped its connection"

        self.failure = await first_of(self.child.exited, self._stalled, disconnected)
        self.suspect.set()

    async def _stalled(self) -> str:
        mark, since = None, anyio.current_time()
        while True:
            await anyio.sleep(min(2.0, self._stall_timeout / 4))
            try:
                if unhealthy := await self._check_health():
                    return unhealthy
                async with _guarded():
                    status = await self._stub.Status(
                        pb.StatusRequest(), timeout=self._stall_timeout
                    )
            except ConnectionLostError as error:
                if str(error) == "DEADLINE_EXCEEDED":
                    return f"no answer to a health check for {self._stall_timeout:g} s"
                self.suspect.set()
                await anyio.sleep_forever()
            except HostlerError as error:
                return f"its health check failed: {error.message}"
            # The backend's own count covers a request whose client left while the engine is stuck on it.
            now, current = anyio.current_time(), (status.progress, self._events)
            if not (self._calls or status.active_requests):
                mark = None
            elif current != mark:
                mark, since = current, now
            elif now - since >= self._stall_timeout:
                return f"no progress for {self._stall_timeout:g} s (see --stall-timeout)"

    def memory(self) -> tuple[int, int]:
        """Resident bytes, and those of them that are not file cache."""
        try:
            info = psutil.Process(self.child.pid).memory_info()
        except psutil.Error:
            return 0, 0
        return info.rss, info.rss - getattr(info, "shared", 0)

    async def stop(self, *, gently: bool) -> None:
        self.suspect.set()
        with anyio.CancelScope(shield=True):
            await self.child.stop(STOP_GRACE_SECONDS if gently else 0)
            if self._channel is not None:
                await self._channel.close()
        self.stopped.set()
