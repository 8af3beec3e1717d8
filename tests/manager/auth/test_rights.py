"""Every route and gRPC method, with each kind of key."""

import grpc
import pytest
from aiohttp import web
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from hostler.common.settings import Address, FrontSettings
from hostler.rest.front import ROUTES, make_app
from hostler.rpc.front import GrpcFront
from hostler.rpc.service import ManagerService

KEYS = ("", "user-key", "admin-key")
# Written out, and not read from the handlers: whatever is missing here must need the admin key.
OPEN = ("/health", "/v1/health", "/readyz", "/static/", "/grpc.health.")
FOR_CLIENTS = (
    "/v1/",
    "/v2/",
    *(f"/{name}" for name in "infill completion props tokenize detokenize".split()),
    "/page/markdown",
    "/page/progress",
    *(
        f"/api/{name}"
        for name in "chat generate embed tags show ps version create copy push blobs".split()
    ),
    "/metrics",
    "/grpc.reflection.",
    *(
        f"/hostler.v1.Manager/{name}"
        for name in "Generate Embed Rerank Transcribe Speak Draw Tokenize Detokenize ListModels RunTask ListTasks".split()
    ),
)
SETTINGS = FrontSettings(http=Address("127.0.0.1", 0), grpc=Address("127.0.0.1", 0))


def expected_refusals(path):
    if path == "/" or path.startswith(OPEN):
        return ["", "", ""]
    return ["no key", "" if path.startswith(FOR_CLIENTS) else "forbidden", ""]


def test_each_route_and_method_admits_only_its_callers(start):
    server = start("--api-key", KEYS[1], "--admin-key", KEYS[2])

    def over_http(route, key):
        path = route.path.replace("{name:.+}", "x")
        status = server.http.request(route.method, path, headers={"x-api-key": key}).status_code
        return {401: "no key", 403: "forbidden"}.get(status, "")

    def over_grpc(path, key):
        call = server.channel.stream_stream(path)(iter([b""]), metadata=[("x-api-key", key)])
        code = "OK"
        try:
            next(call, None)
        except grpc.RpcError as error:
            code = error.code().name
        call.cancel()
        assert code != "UNIMPLEMENTED" or path.endswith(".Health/List")  # the library lacks it
        return {"UNAUTHENTICATED": "no key", "PERMISSION_DENIED": "forbidden"}.get(code, "")

    found = {route.path: [over_http(route, key) for key in KEYS] for route in ROUTES}
    found |= {path: [over_grpc(path, key) for key in KEYS] for path in served_methods(start())}
    assert {
        "/admin/logs",
        "/hostler.v1.Manager/Logs",
        "/grpc.health.v1.Health/Check",
    } <= found.keys()
    assert found == {path: expected_refusals(path) for path in found}


def served_methods(server):
    reflection = ProtoReflectionDescriptorDatabase(server.channel)
    for name in reflection.get_services():
        for service in reflection.FindFileContainingSymbol(name).service:
            yield from (f"/{name}/{method.name}" for method in service.method)


async def undeclared(*_):
    raise AssertionError("it was served")


def test_a_route_that_declares_nothing_cannot_be_served():
    with pytest.raises(TypeError, match="does not say who may call it"):
        make_app(None, SETTINGS, None, [*ROUTES, web.get("/v1/new", undeclared)])


def test_a_method_that_declares_nothing_cannot_be_served(monkeypatch):
    monkeypatch.setattr(ManagerService, "Logs", undeclared)
    with pytest.raises(TypeError, match="does not say who may call it"):
        GrpcFront(None, SETTINGS, None)
