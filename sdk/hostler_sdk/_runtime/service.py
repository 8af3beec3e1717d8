"""The Backend gRPC service over an engine. It runs on the event loop and never computes."""

import asyncio
import traceback
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import grpc
from google.protobuf.json_format import MessageToDict

from hostler_sdk._engine import Engine, LoadSpec
from hostler_sdk._errors import HostlerError, LoadError
from hostler_sdk._runtime.drivers import Driver, driver_for
from hostler_sdk._runtime.outbox import Outbox
from hostler_sdk._runtime.worker import Worker
from hostler_sdk._status import abort
from hostler_sdk.v1 import backend_pb2 as pb
from hostler_sdk.v1.backend_pb2_grpc import BackendServicer

Context = grpc.aio.ServicerContext[Any, Any]


class BackendService(BackendServicer):
    def __init__(self, engine_class: type[Engine]) -> None:
        self._engine_class = engine_class
        self._worker = Worker()
        self._outbox = Outbox()
        self._driver: Driver | None = None

    def close(self) -> None:
        self._worker.stop()

    async def Load(self, request: pb.LoadRequest, context: Context) -> AsyncIterator[pb.LoadEvent]:
        loop = asyncio.get_running_loop()
        events: asyncio.Queue[pb.LoadProgress | BaseException | None] = asyncio.Queue()
        loaded = pb.Loaded()

        def progress(stage: str, fraction: float | None = None) -> None:
            loop.call_soon_threadsafe(events.put_nowait, pb.LoadProgress(stage=stage, fraction=fraction))

        spec = LoadSpec(
            name=request.name,
            path=Path(request.path),
            context_size=request.context_size,
            threads=request.threads,
            settings=_restore_integers(MessageToDict(request.settings)),
            cache_dir=Path(request.cache_dir),
            progress=progress,
            note=loaded.notes.append,
            warn=loaded.warnings.append,
        )

        def load() -> Driver | None:
            try:
                driver = driver_for(self._engine_class(spec), request.chat_template)
                driver.describe(loaded)
            except BaseException as error:
                if not isinstance(error, HostlerError):
                    traceback.print_exc()
                loop.call_soon_threadsafe(events.put_nowait, error)
                return None
            self._driver = driver
            loop.call_soon_threadsafe(events.put_nowait, None)
            return driver

        self._worker.start(load)
        while isinstance(event := await events.get(), pb.LoadProgress):
            yield pb.LoadEvent(progress=event)
        if event is not None:
            await abort(context, _load_failure(event))
        yield pb.LoadEvent(loaded=loaded)

    async def Generate(
        self, request: pb.BackendGenerateRequest, context: Context
    ) -> AsyncIterator[pb.BackendGenerateChunk]:
        stream = self._outbox.open()
        try:
            job = await asyncio.to_thread(self._loaded().prepare, request, stream)
            self._worker.submit(job)
            async for chunk in stream.chunks():
                yield chunk
        except HostlerError as error:
            await abort(context, error)
        finally:
            stream.abandoned = True

    async def Tokenize(self, request: pb.TokenizeRequest, context: Context) -> pb.TokenizeResponse:
        try:
            return pb.TokenizeResponse(tokens=await asyncio.to_thread(self._loaded().tokenize, request.text))
        except HostlerError as error:
            await abort(context, error)

    async def Detokenize(self, request: pb.DetokenizeRequest, context: Context) -> pb.DetokenizeResponse:
        try:
            text = await asyncio.to_thread(self._loaded().detokenize, list(request.tokens))
        except HostlerError as error:
            await abort(context, error)
        return pb.DetokenizeResponse(text=text)

    async def Status(self, request: pb.StatusRequest, context: Context) -> pb.StatusResponse:
        return pb.StatusResponse(progress=self._worker.steps, active_requests=len(self._worker.active))

    def _loaded(self) -> Driver:
        if self._driver is None:
            raise HostlerError("invalid_request", "No model is loaded. Call Load first.")
        return self._driver


def _load_failure(error: BaseException) -> HostlerError:
    if isinstance(error, HostlerError):
        return error
    if isinstance(error, MemoryError):
        # This code travels as RESOURCE_EXHAUSTED, which asks for smaller settings.
        return HostlerError("overloaded", f"out of memory: {error}")
    return LoadError(f"{type(error).__name__}: {error}")


def _restore_integers(value: Any) -> Any:
    """A protobuf Struct holds every number as a double."""
    if isinstance(value, dict):
        return {key: _restore_integers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_restore_integers(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value
