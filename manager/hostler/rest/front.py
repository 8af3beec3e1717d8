"""The HTTP server: routes, access checks and errors."""

import os
import ssl
from collections.abc import Iterable
from typing import Any

import structlog
from aiohttp import web
from aiohttp.typedefs import Handler

from hostler.auth import access
from hostler.auth.access import Caller, Keyring
from hostler.auth.clients import Client
from hostler.backends.registry import describe_exception
from hostler.common.concurrency import current_key
from hostler.common.settings import Address, FrontSettings
from hostler.rest import admin, tasks
from hostler.rest.anthropic import messages
from hostler.rest.errors import error_body
from hostler.rest.llama_server import completion, infill, queries
from hostler.rest.ollama import embedding, generation, inventory
from hostler.rest.openai import (
    chat,
    completions,
    encoding,
    images,
    models,
    responses,
    speech,
    transcriptions,
)
from hostler.rest.openai.response_store import RESPONSES, ResponseStore
from hostler.rest.page import admin as page_admin
from hostler.rest.page import handlers as page
from hostler.rest.replies import reply
from hostler.rest.state import HEADERS, KEYRING, SETTINGS, SUPERVISOR, TRACE
from hostler.supervisor.requests.trace import Trace
from hostler.supervisor.supervisor import Supervisor
from hostler_sdk import HostlerError
from hostler_sdk.shared.errors import STATUSES

_OPENAI = (chat, completions, encoding, images, models, responses, speech, transcriptions)
_OLLAMA = (embedding, generation, inventory)
_LLAMA_SERVER = (completion, infill, queries)
_MODULES = (*_OPENAI, *_OLLAMA, *_LLAMA_SERVER, admin, messages, tasks, page, page_admin)
ROUTES = [route for module in _MODULES for route in module.routes]

log = structlog.get_logger()


def _admit(request: web.Request) -> web.Response | None:
    """Raises if the caller is not allowed. Returns the reply to a browser's preflight."""
    settings, headers = request.app[SETTINGS], request[HEADERS]
    if request.match_info.http_exception is None:
        caller = access.allowed_caller(request.match_info.handler)
    else:
        caller = Caller.CLIENT  # a stranger does not learn which routes exist
    if caller is not Caller.PROBE or access.is_loopback(settings.http.host):
        access.check_host(settings, request.host)
    if origin := request.headers.get("Origin"):
        access.check_origin(settings, origin, request.host)
        headers["Access-Control-Allow-Origin"] = origin
        headers["Access-Control-Expose-Headers"] = "*"
        headers["Vary"] = "Origin"
        if request.method == "OPTIONS":  # browsers send these without the key
            asked = request.headers.get("Access-Control-Request-Headers", "")
            headers["Access-Control-Allow-Methods"] = "GET, POST, DELETE"
            headers["Access-Control-Allow-Headers"] = asked
            return web.Response(status=204)
    keys = request.headers.get("Authorization", ""), request.headers.get("X-Api-Key", "")
    request[TRACE].client = request.app[KEYRING].admit(caller, *keys)
    current_key.set(request[TRACE].client.name)
    return None


@web.middleware
async def _guard(request: web.Request, handler: Handler) -> web.StreamResponse:
    request[HEADERS], request[TRACE] = {}, Trace(request.headers.get("X-Request-Id", ""), Client())
    try:
        preflight = _admit(request)
        return await handler(request) if preflight is None else preflight
    except HostlerError as error:
        return _error_reply(request, error, STATUSES[error.code].http)
    except web.HTTPClientError as error:
        asked = f"{request.method} {request.path[:200]}"
        message = f"{asked}: {error.reason}. The routes are under /v1, /api and /admin."
        return _error_reply(request, HostlerError("invalid_request", message), error.status)
    except ConnectionError:
        return web.Response(status=499)  # the client has gone, so this is never sent
    except Exception as error:
        log.exception("unexpected error in a request", id=request[TRACE].id, path=request.path)
        return _error_reply(request, HostlerError("internal", describe_exception(error)), 500)


def _error_reply(request: web.Request, error: HostlerError, status: int) -> web.Response:
    if request.method == "POST" and request.path.startswith(("/v1/", "/v2/")):
        request[TRACE].record(request.app[SUPERVISOR].metrics, "", error.code)
    response = reply(error_body(request.path, request[TRACE].client.view_of(error)), status)
    if error.retry_after:
        response.headers["Retry-After"] = str(error.retry_after)
    if status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    if TRACE in request:  # not if aiohttp itself refuses the request
        headers = request[HEADERS].copy()
        for name, value in request[TRACE].headers().items():
            headers[name] = f"{headers[name]}, {value}" if name in headers else value
        response.headers.update(headers)


def make_app(
    supervisor: Supervisor,
    settings: FrontSettings,
    keyring: Keyring,
    routes: Iterable[Any] = ROUTES,
) -> web.Application:
    app = web.Application(middlewares=[_guard])
    app[SUPERVISOR], app[SETTINGS], app[KEYRING] = supervisor, settings, keyring
    app[RESPONSES] = ResponseStore()
    app.on_response_prepare.append(_add_headers)
    app.add_routes(routes)
    for route in app.router.routes():
        access.allowed_caller(route.handler)  # raises now, and not at the route's first request
    return app


class HttpFront:
    def __init__(
        self, supervisor: Supervisor, settings: FrontSettings, keyring: Keyring, stop_grace: float
    ) -> None:
        self._settings = settings
        self._runner = web.AppRunner(
            make_app(supervisor, settings, keyring),
            handler_cancellation=True,  # or work would go on for a client that has left
            # This also runs from a connection's start until its first request's headers are in.
            keepalive_timeout=settings.client_timeout,
            access_log=None,
            shutdown_timeout=stop_grace,
        )

    async def start(self) -> Address:
        address, tls = self._settings.http, self._tls()
        await self._runner.setup()
        try:
            await web.TCPSite(
                self._runner, address.host, address.port, ssl_context=tls, backlog=1024
            ).start()
        except OSError as error:
            why = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
            raise HostlerError(
                "invalid_request", f"Cannot listen on {address}: {why}. Choose another with --http."
            ) from None
        return address._replace(port=self._runner.addresses[0][1])

    def _tls(self) -> ssl.SSLContext | None:
        certificate, key = self._settings.tls_cert, self._settings.tls_key
        if certificate is None:
            return None
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        try:
            context.load_cert_chain(certificate, key, password="")
        except OSError as error:
            message = (
                f"Cannot use {certificate} and {key} for TLS: {error}. "
                "Both must be PEM, the key unencrypted."
            )
            raise HostlerError("invalid_request", message) from None
        return context

    async def stop(self) -> None:
        await self._runner.cleanup()
