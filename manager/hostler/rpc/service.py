"""The Manager service: it hands each call to the supervisor."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any

import grpc
import structlog

from hostler.supervisor.answers import Origin
from hostler.supervisor.supervisor import Supervisor
from hostler_sdk import HostlerError
from hostler_sdk._status import abort
from hostler_sdk.v1 import backend_pb2 as shared
from hostler_sdk.v1 import manager_pb2 as pb

Context = grpc.aio.ServicerContext[Any, Any]


@contextlib.asynccontextmanager
async def _errors_as_statuses(context: Context) -> AsyncIterator[None]:
    try:
        yield
    except HostlerError as error:
        await abort(context, error)


async def _name_backend(context: Context, origin: Origin) -> None:
    await context.send_initial_metadata([(key.lower(), value) for key, value in origin.headers().items()])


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
        async with _errors_as_statuses(context):
            with self._supervisor.generate(request) as answer:
                first = await anext(answer)
                await _name_backend(context, answer)
                await self._write(context, first)
                async for chunk in answer:
                    await self._write(context, chunk)

    async def _infer(self, method: Any, request: Any, context: Context) -> Any:
        async with _errors_as_statuses(context):
            reply = await method(request, origin := Origin())
        await _name_backend(context, origin)
        return reply

    async def Embed(self, request: shared.EmbedRequest, context: Context) -> Any:
        return await self._infer(self._supervisor.embed, request, context)

    async def Rerank(self, request: shared.RerankRequest, context: Context) -> Any:
        return await self._infer(self._supervisor.rerank, request, context)

    async def Tokenize(self, request: shared.TokenizeRequest, context: Context) -> Any:
        return await self._infer(self._supervisor.tokenize, request, context)

    async def Detokenize(self, request: shared.DetokenizeRequest, context: Context) -> Any:
        return await self._infer(self._supervisor.detokenize, request, context)

    async def ListModels(self, request: pb.ListModelsRequest, context: Context) -> pb.ListModelsResponse:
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

    async def ListBackends(self, request: pb.ListBackendsRequest, context: Context) -> pb.ListBackendsResponse:
        return self._supervisor.list_backends()
