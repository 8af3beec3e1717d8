"""The page's files. They hold no data, so they need no key; the page asks for one."""

from importlib import resources
from pathlib import PurePath

from aiohttp import web

from hostler.access import Caller, allow

_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'"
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


@allow(Caller.ANYONE)
async def _send(request: web.Request) -> web.Response:
    if request.path == "/" and "text/html" not in request.headers.get("Accept", ""):
        return web.Response(text=_OLLAMAS_GREETING, headers=_HEADERS)
    file = _FILES[request.path]
    kind = _TYPES[PurePath(file.name).suffix]
    return web.Response(
        body=file.read_bytes(), content_type=kind, charset="utf-8", headers=_HEADERS
    )


routes = [web.get(path, _send) for path in _FILES]
