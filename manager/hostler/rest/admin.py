"""/admin: what the Manager service offers, as JSON."""

from aiohttp import web

from hostler.access import Caller, allow
from hostler.reports import to_json
from hostler.rest.bodies import read_body
from hostler.rest.json_output import Rows, dumps
from hostler.rest.keys import SUPERVISOR
from hostler.rest.replies import MANY_MODELS, Stream, reply, reply_of_any_size
from hostler.rest.shapes import Body

routes = web.RouteTableDef()


class _Named(Body):
    model: str


@routes.get("/admin/models")
@allow(Caller.ADMIN)
async def models(request: web.Request) -> web.StreamResponse:
    statuses = (await request.app[SUPERVISOR].list_models()).models
    listing = {"models": Rows(map(to_json, statuses))}
    return await reply_of_any_size(request, listing, large=len(statuses) > MANY_MODELS)


@routes.get("/admin/backends")
@allow(Caller.ADMIN)
async def backends(request: web.Request) -> web.Response:
    return reply(to_json(await request.app[SUPERVISOR].list_backends()))


@routes.post("/admin/load")
@allow(Caller.ADMIN)
async def load(request: web.Request) -> web.Response:
    name = await read_body(request, _Named, lambda body: body.model)
    return reply(to_json(await request.app[SUPERVISOR].load(name)))


@routes.post("/admin/unload")
@allow(Caller.ADMIN)
async def unload(request: web.Request) -> web.Response:
    name = await read_body(request, _Named, lambda body: body.model)
    return reply(to_json(await request.app[SUPERVISOR].unload(name)))


@routes.get("/admin/logs")
@allow(Caller.ADMIN)
async def logs(request: web.Request) -> web.StreamResponse:
    follow = request.query.get("follow") in ("true", "1")
    lines = await request.app[SUPERVISOR].logs(request.query.get("model", ""), follow=follow)
    stream = Stream(request, "application/x-ndjson; charset=utf-8")
    await stream.write(b"")  # sends the headers, though no line may come for a long time
    async for line in lines:
        await stream.write(dumps(to_json(line)) + b"\n")
    return stream.response
