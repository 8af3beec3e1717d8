"""/v1/models."""

from typing import Any

from aiohttp import web

from hostler.catalog.catalog import Entry
from hostler.rest.exchange import SUPERVISOR, reply

routes = web.RouteTableDef()


def _describe(entry: Entry) -> dict[str, Any]:
    created = max((stamp[2] for stamp in entry.stamp if stamp), default=0) // 10**9
    return {"id": entry.name, "object": "model", "created": created, "owned_by": "hostler"}


@routes.get("/v1/models")
async def list_models(request: web.Request) -> web.Response:
    return reply({"object": "list", "data": [_describe(entry) for entry in request.app[SUPERVISOR].entries()]})


@routes.get("/v1/models/{name:.+}")
async def get_model(request: web.Request) -> web.Response:
    return reply(_describe(request.app[SUPERVISOR].catalog.get(request.match_info["name"])))
