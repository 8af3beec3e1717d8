"""The Backend gRPC service over an engine. It runs on the event loop and never computes."""

import asyncio
import contextlib
import os
import tempfile
import time
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Any

import grpc
from google.protobuf.json_format import MessageToDict

from hostler_sdk._engine import (
    BatchEngine,
    EncoderEngine,
    Engine,
    LoadSpec,
    PromptCache,
    RequestEngine,
    TaskEngine,
    TextEngine,
)
from hostler_sdk._images import ImageEngine
from hostler_sdk._runtime.media.documents import DocumentReader
from hostler_sdk._runtime.prompting.pictures import leave_out_unreadable
from hostler_sdk._runtime.serving.drawing import ImageDriver
from hostler_sdk._runtime.serving.driver import Driver, EngineThread, TaskDriver, unsupported
from hostler_sdk._runtime.serving.encoding import EncoderDriver
from hostler_sdk._runtime.serving.generation import BatchDriver, TextDriver
from hostler_sdk._runtime.serving.outbox import Outbox, Replies, Stream
from hostler_sdk._runtime.serving.requests import RequestDriver
from hostler_sdk._runtime.serving.sound import SpeechDriver, TranscriptionDriver, Upload
from hostler_sdk._speech import SpeechEngine, TranscriptionEngine
from hostler_sdk.shared.errors import HostlerError, LoadError
from hostler_sdk.shared.protocol import RECEIPT, request_id_in
from hostler_sdk.shared.status import abort
from hostler_sdk.v1 import backend_pb2 as pb
from hostler_sdk.v1.backend_pb2_grpc import BackendServicer

Context = grpc.aio.ServicerContext[Any, Any]
_DRIVERS: dict[type[Engine], Callable[[Any, pb.LoadRequest], Driver]] = {
    BatchEngine: BatchDriver,
    TextEngine: TextDriver,
    EncoderEngine: lambda engine, _: EncoderDriver(engine),
    TranscriptionEngine: lambda engine, _: TranscriptionDriver(engine),
    SpeechEngine: lambda engine, _: SpeechDriver(engine),
    ImageEngine: lambda engine, _: ImageDriver(engine),
    TaskEngine: lambda engine, _: TaskDriver(engine),
}
_UPLOAD_IN_MEMORY_BYTES = 2**23
_PROGRESS_SECONDS = 0.1  # engines report each tensor, and every report wakes two processes


class BackendService(BackendServicer):
    def __init__(self, make_engine: Callable[[LoadSpec], Engine]) -> None:
        self._make_engine = make_engine
        self._engine_thread = EngineThread()
        self._outbox = Outbox()
        self._documents = DocumentReader()
        self._driver: Driver | None = None
        self._requests: RequestDriver | None = None  # in place of a driver

    async def close(self) -> None:
        if self._requests is not None:
            await self._requests.stop()
        self._engine_thread.stop()

    async def Load(self, request: pb.LoadRequest, context: Context) -> AsyncIterator[pb.LoadEvent]:
        loop = asyncio.get_running_loop()
        events: asyncio.Queue[pb.LoadProgress | BaseException | None] = asyncio.Queue()
        loaded = pb.Loaded()
        last_stage, last_time = "", 0.0

        def post(event: pb.LoadProgress | BaseException | None) -> None:
            # The load runs on the engine thread, and an asyncio queue is not thread-safe.
            loop.call_soon_threadsafe(events.put_nowait, event)

        def progress(stage: str, fraction: float | None = None) -> None:
            nonlocal last_stage, last_time
            if stage == last_stage and time.monotonic() - last_time < _PROGRESS_SECONDS:
                return
            last_stage, last_time = stage, time.monotonic()
            post(pb.LoadProgress(stage=stage, fraction=fraction))

        spec = LoadSpec(
            name=request.name,
            path=Path(request.path),
            context_size=request.context_size,
            max_context_size=request.max_context_size,
            threads=request.threads,
            settings=_restore_integers(MessageToDict(request.settings)),
            cache_dir=Path(request.cache_dir),
            chat_template=request.chat_template,
            prompt_cache=_prompt_cache(request.prompt_cache),
            progress=progress,
            note=loaded.notes.append,
            warn=loaded.warnings.append,
        )

        def load() -> Driver | None:
            driver = None
            try:
                engine = self._make_engine(spec)
                if isinstance(engine, RequestEngine):
                    self._requests = RequestDriver(engine)
                    asyncio.run_coroutine_threadsafe(self._requests.start(loaded), loop).result()
                else:
                    driver = _driver_for(engine, request)
                    driver.describe(loaded)
            except BaseException as error:
                if not isinstance(error, HostlerError):
                    traceback.print_exc()
                post(error)
                return None
            # Before the load is announced, since the first request may follow at once.
            self._driver = driver
            post(None)
            return driver

        self._engine_thread.start(load)
        while isinstance(event := await events.get(), pb.LoadProgress):
            yield pb.LoadEvent(progress=event)
        if event is not None:
            await abort(context, _load_failure(event))
        if pb.CAPABILITY_CHAT in loaded.capabilities:
            loaded.capabilities.append(pb.CAPABILITY_DOCUMENTS)
        yield pb.LoadEvent(loaded=loaded)

    async def Generate(self, request: pb.BackendGenerateRequest, context: Context) -> None:  # type: ignore[override]
        async with _serving(context):
            stream, chat = self._outbox.open(), request.request.chat
            salt = request.request.cache_salt
            stream.note_ignored(await self._documents.expand(chat, salt))
            if self._requests is None:
                await self._run(request, stream, context.write)
                return
            if any(message.images for message in chat.messages):
                stream.note_ignored(await asyncio.to_thread(leave_out_unreadable, chat, salt))
            async with self._requests.answering(request.request, stream):
                async for chunk in stream.chunks():
                    await context.write(chunk)

    async def Transcribe(  # type: ignore[override]
        self, parts: AsyncIterator[pb.TranscribeRequest], context: Context
    ) -> None:
        async with _serving(context):
            with tempfile.SpooledTemporaryFile(_UPLOAD_IN_MEMORY_BYTES) as file:
                request = await anext(parts, pb.TranscribeRequest())
                file.write(request.audio)
                async for part in parts:
                    file.write(part.audio)
                file.seek(0)
                await self._run(Upload(request, file), Replies(), context.write)

    async def _stream_replies(self, request: Any, context: Context) -> None:
        async with _serving(context):
            await self._run(request, Replies(), context.write)

    async def _reply_once(self, request: Any, context: Context) -> Any:
        replies = []

        async def keep(reply: Any) -> None:
            replies.append(reply)

        async with _serving(context):
            await self._run(request, Replies(), keep)
        return replies[0]

    Speak = Draw = _stream_replies  # type: ignore[assignment]
    Embed = Rerank = RunTask = _reply_once

    async def _run(
        self, request: Any, stream: Stream | Replies, send: Callable[[Any], Awaitable[None]]
    ) -> None:
        """Has the engine thread do a request of any task."""
        driver = self._loaded()
        if not isinstance(request, driver.request_type):
            raise unsupported("that task")
        try:
            # Templates, tokenizing and grammars can take seconds. On the loop they would hold up
            # Status and every stream; on the engine thread, every other answer.
            self._engine_thread.submit(await asyncio.to_thread(driver.prepare, request, stream))
            async for reply in stream.chunks():
                await send(reply)
        finally:
            # However the call ends. A cancelled call cannot wait for the engine thread, so it
            # leaves this flag, and the thread drops the job after its current step.
            stream.abandoned = True

    async def Tokenize(self, request: pb.TokenizeRequest, context: Context) -> pb.TokenizeResponse:
        async with _serving(context):
            driver = self._loaded()
            if not request.HasField("chat"):
                return await asyncio.to_thread(_tokenize_text, driver.engine, request)
            ignored = await self._documents.expand(request.chat, request.cache_salt)
            ignored += await asyncio.to_thread(
                leave_out_unreadable, request.chat, request.cache_salt
            )
            tokens = await asyncio.to_thread(driver.tokenize, request)
            return pb.TokenizeResponse(tokens=tokens, ignored=ignored)

    async def Detokenize(
        self, request: pb.DetokenizeRequest, context: Context
    ) -> pb.DetokenizeResponse:
        async with _serving(context):
            text = await asyncio.to_thread(self._loaded().detokenize, list(request.tokens))
            return pb.DetokenizeResponse(text=text)

    async def Status(self, request: pb.StatusRequest, context: Context) -> pb.StatusResponse:
        worker = self._requests or self._engine_thread
        return pb.StatusResponse(
            progress=worker.steps + (self._driver.beats if self._driver else 0),
            active_requests=len(worker.active),
            prompt_cache_bytes=self._driver.engine.prompt_cache_bytes if self._driver else 0,
        )

    async def ResizePromptCache(
        self, request: pb.ResizePromptCacheRequest, context: Context
    ) -> pb.ResizePromptCacheResponse:
        async with _serving(context):
            await asyncio.to_thread(self._loaded().engine.resize_prompt_cache, request.ram_bytes)
            return pb.ResizePromptCacheResponse()

    def _loaded(self) -> Driver:
        if self._requests is not None:
            raise unsupported("anything but generating text")
        if self._driver is None:
            raise HostlerError("invalid_request", "No model is loaded. Call Load first.")
        return self._driver


@contextlib.asynccontextmanager
async def _serving(context: Context) -> AsyncIterator[None]:
    """Names the request in this process's output, and turns its errors into statuses."""
    request_id = request_id_in(context.invocation_metadata())
    if request_id:
        # Before any work, so that the output names the request even if that crashes the process.
        _say(f"{RECEIPT}{request_id}")
    try:
        yield
    except HostlerError as error:
        if error.code == "internal":
            _say(f"request {request_id} failed")
        await abort(context, error)


def _tokenize_text(engine: Engine, request: pb.TokenizeRequest) -> pb.TokenizeResponse:
    if not isinstance(engine, BatchEngine):
        raise unsupported("token ids")
    tokenizer = engine.tokenizer
    tokens = tokenizer.encode(request.text, control=not request.plain_text)
    start = list(tokenizer.start_tokens)
    if request.add_start_token and tokens[: len(start)] != start:
        tokens = start + tokens
    pieces = map(tokenizer.piece, tokens) if request.with_pieces else ()
    return pb.TokenizeResponse(tokens=tokens, pieces=pieces)


def _say(line: str) -> None:
    os.write(2, f"{line}\n".encode())  # in one piece, since the engine's thread writes here too


def _prompt_cache(cache: pb.PromptCache) -> PromptCache:
    folder = Path(cache.folder) if cache.folder else None
    return PromptCache(ram_bytes=cache.ram_bytes, folder=folder, disk_bytes=cache.disk_bytes)


def _driver_for(engine: Engine, request: pb.LoadRequest) -> Driver:
    for kind, make_driver in _DRIVERS.items():
        if isinstance(engine, kind):
            return make_driver(engine, request)
    kinds = ", ".join(kind.__name__ for kind in _DRIVERS)
    raise LoadError(f"{type(engine).__name__} must extend {kinds} or RequestEngine of hostler_sdk.")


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
