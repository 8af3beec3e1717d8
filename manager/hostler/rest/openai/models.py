"""/v1/models."""

from typing import Any

from aiohttp import web

from hostler.catalog.catalog import Entry
from hostler.reports import to_json
from hostler.rest.exchange import SUPERVISOR, reply

routes = web.RouteTableDef()


async def _describe(request: web.Request, entry: Entry) -> dict[str, Any]:
    offer = to_json(await request.app[SUPERVISOR].offer(entry))
    return {
        "id": entry.name,
        "object": "model",
        "created": entry.modified,
        "owned_by": "hostler",
        "context_length": offer["context_size"] or None,
        "capabilities": offer["capabilities"],
    }


@routes.get("/v1/models")
async def list_models(request: web.Request) -> web.Response:
    return reply(
        {
            "object": "list",
            "data": [await _describe(request, each) for each in request.app[SUPERVISOR].entries()],
        }
    )


@routes.get("/v1/models/{name:.+}")
async def get_model(request: web.Request) -> web.Response:
    return reply(
        await _describe(request, request.app[SUPERVISOR].catalog.get(request.match_info["name"]))
    )
