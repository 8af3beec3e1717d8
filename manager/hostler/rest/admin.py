"""/admin: what the Manager service offers, as JSON."""

from aiohttp import web

from hostler.reports import to_json
from hostler.rest.exchange import SUPERVISOR, Body, Stream, dumps, read_body, reply

routes = web.RouteTableDef()


class _Named(Body):
    model: str


@routes.get("/admin/models")
async def models(request: web.Request) -> web.Response:
    return reply(to_json(request.app[SUPERVISOR].list_models()))


@routes.get("/admin/backends")
async def backends(request: web.Request) -> web.Response:
    return reply(to_json(request.app[SUPERVISOR].list_backends()))


@routes.post("/admin/load")
async def load(request: web.Request) -> web.Response:
    body = await read_body(request, _Named)
    return reply(to_json(await request.app[SUPERVISOR].load(body.model)))


@routes.post("/admin/unload")
async def unload(request: web.Request) -> web.Response:
    body = await read_body(request, _Named)
    return reply(to_json(await request.app[SUPERVISOR].unload(body.model)))


@routes.get("/admin/logs")
async def logs(request: web.Request) -> web.StreamResponse:
    follow = request.query.get("follow") in ("true", "1")
    lines = request.app[SUPERVISOR].logs(request.query.get("model", ""), follow=follow)
    stream = Stream(request, "application/x-ndjson")
    await stream.write(b"")
    async for line in lines:
        await stream.write(dumps(to_json(line)) + b"\n")
    return stream.response
