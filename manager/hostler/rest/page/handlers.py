"""The page's files, and /page, which only the page calls. Those routes are no public API."""

from importlib import resources
from pathlib import PurePath

from aiohttp import web

from hostler.auth.access import Caller, allow
from hostler.auth.clients import without_folders
from hostler.common.concurrency import off_the_loop
from hostler.common.limits import MAX_MARKDOWN_CHARACTERS, check_total
from hostler.planning.reports import to_json
from hostler.rest.bodies import read_body
from hostler.rest.replies import reply
from hostler.rest.shapes import Body, Json
from hostler.rest.state import SUPERVISOR
from hostler_sdk.v1 import manager_pb2 as pb

_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src data:; media-src blob:; "
        "base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
    "Vary": "Accept",
}
_OLLAMAS_GREETING = "Ollama is running"  # its apps compare the whole line, to find the server
_FILES = {
    "/" if file.name == "index.html" else f"/static/{file.name}": file
    for file in (resources.files(__package__) / "static").iterdir()
}
routes = web.RouteTableDef()


@allow(Caller.ANYONE)
async def _send(request: web.Request) -> web.Response:
    if request.path == "/" and "text/html" not in request.headers.get("Accept", ""):
        return web.Response(text=_OLLAMAS_GREETING, headers=_HEADERS)
    file = _FILES[request.path]
    kind = _TYPES[PurePath(file.name).suffix]
    return web.Response(
        body=file.read_bytes(), content_type=kind, charset="utf-8", headers=_HEADERS
    )


for _path in _FILES:
    routes.get(_path)(_send)


class _Text(Body):
    text: str
    complete: bool = False


@routes.post("/page/markdown")
@allow(Caller.CLIENT)
async def markdown(request: web.Request) -> web.Response:
    text, complete = await read_body(request, _Text, lambda body: (body.text, body.complete))
    check_total("text", len(text), MAX_MARKDOWN_CHARACTERS, "characters")
    return reply(await off_the_loop(lambda: _blocks_of(text, complete), "markdown", len(text)))


def _blocks_of(text: str, complete: bool) -> Json:
    from hostler.rest.page.markdown import render

    rendered = render(text, complete=complete)
    settled = {"blocks": rendered.settled_blocks, "length": rendered.settled_length}
    return {"blocks": rendered.blocks, "settled": settled}


@routes.get("/page/progress")
@allow(Caller.CLIENT)
async def progress(request: web.Request) -> web.Response:
    """What a client without admin rights may know of why its request waits."""
    status = (
        request.app[SUPERVISOR]
        .listings.statuses()
        .get(request.query.get("model", ""), pb.ModelStatus())
    )
    own = (each for each in status.prefills if each.request_id == request.query.get("request"))
    return reply(
        {
            "loading": status.state == pb.MODEL_STATE_LOADING,
            **to_json(status.progress),
            "stage": without_folders(status.progress.stage),
            "prefill": next(map(to_json, own), None),
            "queued": status.queued_requests,
            "backend": status.backend,
            "crashes": status.crashes,
            "last_crash": without_folders(status.last_crash.reason),
        }
    )
