"""The Manager service: it hands each call to the supervisor."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any

import grpc
import structlog

from hostler.backends.registry import describe_exception
from hostler.supervisor.supervisor import Supervisor, UnaryRequest
from hostler.supervisor.trace import CLIENT_GONE, Trace
from hostler_sdk import HostlerError
from hostler_sdk._shared.protocol import request_id_in
from hostler_sdk._shared.status import abort
from hostler_sdk.v1 import backend_pb2 as shared
from hostler_sdk.v1 import manager_pb2 as pb

Context = grpc.aio.ServicerContext[Any, Any]


@contextlib.asynccontextmanager
async def _errors_as_statuses(context: Context) -> AsyncIterator[None]:
    try:
        yield
    except HostlerError as error:
        await abort(context, error)
    except CLIENT_GONE:
        raise
    except Exception as error:
        structlog.get_logger().exception("unexpected error in a request")
        await abort(context, HostlerError("internal", describe_exception(error)))


def trace_of(metadata: Any) -> Trace:
    return Trace(request_id_in(metadata))


async def send_headers(context: Context, trace: Trace) -> None:
    await context.send_initial_metadata(
        [(key.lower(), value) for key, value in trace.headers().items()]
    )


@contextlib.asynccontextmanager
async def _until_first_reply(context: Context, trace: Trace) -> AsyncIterator[None]:
    """The headers go out once the backend is known, and before an error too."""
    try:
        yield
    except HostlerError:
        await send_headers(context, trace)
        raise
    await send_headers(context, trace)


class ManagerService:
    def __init__(self, supervisor: Supervisor, client_timeout: float) -> None:
        self._supervisor = supervisor
        self._client_timeout = client_timeout

    async def _write(self, context: Context, message: Any) -> None:
        try:
            async with asyncio.timeout(self._client_timeout):
                await context.write(message)
        except TimeoutError:
            structlog.get_logger().warning("dropped a client that stopped reading")
            # A status would queue up behind the unread messages. Cancelling the handler resets the stream.
            raise asyncio.CancelledError from None

    async def Generate(self, request: shared.GenerateRequest, context: Context) -> None:
        trace = trace_of(context.invocation_metadata())
        async with _errors_as_statuses(context):
            with contextlib.ExitStack() as working:
                async with _until_first_reply(context, trace):
                    answer = working.enter_context(self._supervisor.generate(trace, request))
                    first = await anext(answer)
                await self._write(context, first)
                async for chunk in answer:
                    await self._write(context, chunk)

    async def _infer(self, request: UnaryRequest, context: Context) -> Any:
        trace = trace_of(context.invocation_metadata())
        async with _errors_as_statuses(context), _until_first_reply(context, trace):
            return await self._supervisor.call(trace, request)

    Embed = Rerank = Tokenize = Detokenize = _infer

    async def ListModels(
        self, request: pb.ListModelsRequest, context: Context
    ) -> pb.ListModelsResponse:
        return self._supervisor.list_models()

    async def LoadModel(self, request: pb.LoadModelRequest, context: Context) -> pb.ModelStatus:
        async with _errors_as_statuses(context):
            return await self._supervisor.load(request.model)

    async def UnloadModel(self, request: pb.UnloadModelRequest, context: Context) -> pb.ModelStatus:
        async with _errors_as_statuses(context):
            return await self._supervisor.unload(request.model)

    async def Logs(self, request: pb.LogsRequest, context: Context) -> None:
        async with _errors_as_statuses(context):
            async for line in self._supervisor.logs(request.model, follow=request.follow):
                await self._write(context, line)

    async def ListBackends(
        self, request: pb.ListBackendsRequest, context: Context
    ) -> pb.ListBackendsResponse:
        return self._supervisor.list_backends()
