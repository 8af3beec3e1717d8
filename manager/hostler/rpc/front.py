"""The gRPC server: Manager, health and reflection, behind the API key."""

from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from hostler.access import check_key
from hostler.rpc.service import Context, ManagerService, send_headers, trace_of
from hostler.settings import Address, FrontSettings
from hostler.supervisor.metrics import Metrics
from hostler.supervisor.requests import MAX_REQUEST_BYTES
from hostler.supervisor.supervisor import Supervisor
from hostler_sdk import HostlerError
from hostler_sdk._shared.status import abort
from hostler_sdk.v1.manager_pb2_grpc import add_ManagerServicer_to_server

_MANAGER = "hostler.v1.Manager"
_ADMIN_METHODS = {
    f"/{_MANAGER}/{name}"
    for name in ("ListModels", "LoadModel", "UnloadModel", "Logs", "ListBackends")
}
_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
    ("grpc.so_reuseport", 0),  # or a second server would silently share the port
)


class _KeyCheck(grpc.aio.ServerInterceptor):
    def __init__(self, settings: FrontSettings, metrics: Metrics) -> None:
        self._metrics = metrics
        self._settings = settings

    async def intercept_service(self, continuation: Any, details: Any) -> Any:
        if details.method.startswith(f"/{health.SERVICE_NAME}/"):
            return await continuation(details)
        metadata = dict(details.invocation_metadata or ())
        try:
            keys = metadata.get("authorization", ""), metadata.get("x-api-key", "")
            check_key(self._settings, *keys, admin=details.method in _ADMIN_METHODS)
        except HostlerError as error:
            refusal, trace = error, trace_of(details.invocation_metadata)
            if details.method.startswith(f"/{_MANAGER}/") and details.method not in _ADMIN_METHODS:
                trace.record(self._metrics, "", error.code)

            async def refuse(_: Any, context: Context) -> None:
                await send_headers(context, trace)
                await abort(context, refusal)

            # On the wire this shape fits every kind of call, and it does not wait for the request.
            return grpc.stream_stream_rpc_method_handler(refuse)
        return await continuation(details)


class GrpcFront:
    def __init__(self, supervisor: Supervisor, settings: FrontSettings) -> None:
        self._settings = settings
        guarded = settings.api_keys or settings.admin_key
        self._server = grpc.aio.server(
            options=_OPTIONS,
            interceptors=[_KeyCheck(settings, supervisor.metrics)] if guarded else [],
        )
        self._health: Any = health.aio.HealthServicer()
        add_ManagerServicer_to_server(
            ManagerService(supervisor, settings.client_timeout), self._server
        )  # type: ignore[arg-type]
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        reflection.enable_server_reflection(
            [_MANAGER, health.SERVICE_NAME, reflection.SERVICE_NAME], self._server
        )

    async def start(self) -> Address:
        settings, address = self._settings, self._settings.grpc
        try:
            if settings.tls_cert and settings.tls_key:
                pair = settings.tls_key.read_bytes(), settings.tls_cert.read_bytes()
                port = self._server.add_secure_port(
                    str(address), grpc.ssl_server_credentials([pair])
                )
            else:
                port = self._server.add_insecure_port(str(address))
        except RuntimeError:
            message = f"Cannot listen on {address}: it is in use, or not this machine's. Choose another with --grpc."
            raise HostlerError("invalid_request", message) from None
        await self.set_ready(False)
        await self._server.start()
        return address._replace(port=port)

    async def set_ready(self, ready: bool) -> None:
        reply = health_pb2.HealthCheckResponse
        for service in ("", _MANAGER):
            await self._health.set(service, reply.SERVING if ready else reply.NOT_SERVING)

    async def stop(self, grace: float) -> None:
        await self._server.stop(grace)
