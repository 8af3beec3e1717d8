"""Reading JSON requests and writing replies and event streams, within limits."""

import asyncio
import json
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, TypeVar
from urllib.parse import quote

import pydantic
import pydantic_core
import structlog
from aiohttp import web

from hostler.settings import FrontSettings
from hostler.supervisor.requests import (
    MAX_MESSAGES,
    MAX_REQUEST_BYTES,
    check_count,
    check_json_size,
    too_deep,
)
from hostler.supervisor.supervisor import Supervisor
from hostler.supervisor.trace import Trace
from hostler_sdk import HostlerError

SUPERVISOR = web.AppKey("supervisor", Supervisor)
SETTINGS = web.AppKey("settings", FrontSettings)
TRACE = web.RequestKey("trace", Trace)
HEADERS = web.RequestKey("headers", dict[str, str])  # added to whatever reply the request gets

_MAX_IGNORED_HEADER = 1000
_ENCODER = json.JSONEncoder(separators=(",", ":"))

log = structlog.get_logger()


class Body(pydantic.BaseModel):
    """A JSON object. Unknown fields are kept, to be named in X-Hostler-Ignored; null reads as absent."""

    # Frozen, so that pydantic need not copy defaults that are Bodies for every request.
    model_config = pydantic.ConfigDict(strict=True, extra="allow", frozen=True)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, value: Any) -> Any:
        return (
            {key: item for key, item in value.items() if item is not None}
            if isinstance(value, dict)
            else value
        )


Count = Annotated[int, pydantic.Field(ge=0, lt=2**31)]
B = TypeVar("B", bound=Body)


async def read_body(request: web.Request, shape: type[B]) -> B:
    data = await _read_bytes(request)
    try:
        value = pydantic_core.from_json(data.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False)
    except ValueError as error:
        if "recursion limit" in str(error):
            raise too_deep("The body") from None
        raise HostlerError("invalid_request", f"The body is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise HostlerError("invalid_request", "The body must be a JSON object.")
    check_json_size("The body", value)
    if isinstance(value.get("messages"), list):
        check_count("messages", len(value["messages"]), MAX_MESSAGES)
    try:
        body = shape.model_validate(value)
    except pydantic.ValidationError as error:
        raise _field_error(error, value) from None
    if ignored := ", ".join(quote(name, safe="") for name in dict.fromkeys(_ignored(body))):
        request[HEADERS]["X-Hostler-Ignored"] = ignored[:_MAX_IGNORED_HEADER]
    return body


def too_large() -> HostlerError:
    return HostlerError(
        "request_too_large", f"The body is larger than {MAX_REQUEST_BYTES // 2**20} MiB."
    )


def unfinished_body() -> HostlerError:
    return HostlerError("invalid_request", "The body stopped arriving before its end.")


async def _read_bytes(request: web.Request) -> bytes:
    if (request.content_length or 0) > MAX_REQUEST_BYTES:
        raise too_large()
    chunks, size = [], 0
    try:
        while not request.content.at_eof():
            if (
                request.content.is_eof()
            ):  # a small body comes with its headers, and needs no deadline
                chunks.append(request.content.read_nowait())
            else:
                async with asyncio.timeout(request.app[SETTINGS].client_timeout):
                    chunks.append(await request.content.readany())
            if (size := size + len(chunks[-1])) > MAX_REQUEST_BYTES:
                raise too_large()
        return b"".join(chunks)
    except TimeoutError:
        raise unfinished_body() from None
    except web.RequestPayloadError:
        raise HostlerError(
            "invalid_request", "The body does not match its Content-Encoding or length."
        ) from None
    finally:
        chunks.clear()  # an exception would keep them alive through its traceback


def _field_error(error: pydantic.ValidationError, body: Any) -> HostlerError:
    """Of a union's complaints, the one about the branch that got furthest into the value."""

    def path(problem: Mapping[str, Any]) -> list[str | int]:
        # pydantic mixes the names of a union's branches into the location.
        steps, value = [], body
        for step in problem["loc"]:
            if (isinstance(value, dict) and step in value) or (
                isinstance(value, list) and isinstance(step, int)
            ):
                steps.append(step)
                value = value[step]
        return [*steps, problem["loc"][-1]] if problem["type"] == "missing" else steps

    problem = max(error.errors(include_input=False)[:20], key=lambda each: len(path(each)))
    param = "".join(
        f"[{step}]" if isinstance(step, int) else f".{step}" for step in path(problem)
    ).lstrip(".")[:200]
    return HostlerError("invalid_request", f"{param}: {problem['msg'][:300]}.", param=param)


def _ignored(value: Any) -> Iterator[str]:
    if isinstance(value, Body):
        yield from value.model_extra or ()
        for name in value.model_fields_set - (value.model_extra or {}).keys():
            yield from (f"{name}.{inner}" for inner in _ignored(getattr(value, name)))
    elif isinstance(value, list) and value and isinstance(value[0], Body):
        for item in value:
            yield from _ignored(item)


def dumps(value: Any) -> bytes:
    return _ENCODER.encode(value).encode()


def reply(value: Any, status: int = 200) -> web.Response:
    return web.Response(body=dumps(value), status=status, content_type="application/json")


class Stream:
    """A streamed reply. Its headers go with the first write, so until then an error can still be a status."""

    def __init__(self, request: web.Request, content_type: str = "text/event-stream") -> None:
        self._request = request
        headers = {
            "Content-Type": f"{content_type}; charset=utf-8",
            "Cache-Control": "no-cache",
            "X-Accel-Buffering": "no",
        }
        self.response = web.StreamResponse(headers=headers)

    @property
    def started(self) -> bool:
        return self.response.prepared

    async def write(self, data: bytes) -> None:
        if not self.started:
            await self.response.prepare(self._request)
        try:
            async with asyncio.timeout(self._request.app[SETTINGS].client_timeout):
                await self.response.write(data)
        except TimeoutError:
            log.warning("dropped a client that stopped reading")
            if self._request.transport is not None:
                self._request.transport.abort()
            raise ConnectionResetError("the client stopped reading") from None


def event(data: Any, name: str = "") -> bytes:
    return (f"event: {name}\n".encode() if name else b"") + b"data: " + dumps(data) + b"\n\n"


def refuse(param: str, why: str) -> HostlerError:
    return HostlerError("unsupported", f"{param} is not supported: {why}", param=param)
