"""Reads a multipart form whose files may be far larger than any JSON body."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Collection, Mapping
from typing import Any, TypeVar

from aiohttp import BodyPartReader, web
from aiohttp.http_exceptions import HttpProcessingError

from hostler.common.limits import check_count, invalid
from hostler.rest.bodies import unfinished_body
from hostler.rest.state import SETTINGS
from hostler.supervisor.requests.buffers import Upload, upload_too_large
from hostler_sdk import HostlerError

_MAX_FIELDS = 100
_MAX_FIELD_BYTES = 2**16
_READ_BYTES = 2**18
_INDEX = re.compile(r"\[\d*\]$")
T = TypeVar("T")


async def read_form(
    request: web.Request, files: Mapping[str, Upload], largest: int, lists: Collection[str] = ()
) -> dict[str, Any]:
    """The other fields. One that is in `lists`, or is named like `a[]` or `a[0]`, is a list.

    The first of `files` is required, and together they may have `largest` bytes.
    """
    first = next(iter(files))
    if request.content_type != "multipart/form-data":
        raise invalid(first, f"must be sent in a multipart form, as with curl -F {first}=@FILE.")
    if (request.content_length or 0) > largest + _MAX_FIELDS * _MAX_FIELD_BYTES:
        raise upload_too_large(largest)
    try:
        return await _Form(request.app[SETTINGS].client_timeout, files, largest).read(
            request, lists
        )
    except TimeoutError:
        raise unfinished_body() from None
    except (ValueError, AssertionError, RuntimeError, HttpProcessingError, web.RequestPayloadError):
        message = (
            "The body is not a valid multipart form with fields in UTF-8. It may be cut short."
        )
        raise HostlerError("invalid_request", message) from None


def _add(fields: dict[str, Any], written: str, text: str, lists: Collection[str]) -> None:
    name = _INDEX.sub("", written)
    is_item = name != written or name in lists
    known = fields.setdefault(name, [] if is_item else text)
    if isinstance(known, list):
        known.append(text)
    elif known != text:
        raise invalid(name[:80], "is given twice, with different values. Send one.")


class _Form:
    def __init__(self, patience: float, files: Mapping[str, Upload], largest: int) -> None:
        self._patience, self._files, self._largest = patience, files, largest

    async def read(self, request: web.Request, lists: Collection[str]) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        reader, count = await request.multipart(), 0
        while (part := await self._soon(reader.next())) is not None:
            check_count("The form", count := count + 1, _MAX_FIELDS)
            if not isinstance(part, BodyPartReader):
                raise ValueError("a form inside the form")
            name = part.name or ""
            if (file := _INDEX.sub("", name)) in self._files:
                await self._keep(part, file)
            elif text := await self._text(part):
                _add(fields, name, text, lists)
        if not self._files[first := next(iter(self._files))].size:
            raise invalid(first, "is missing or empty. Send a file in it.")
        return fields

    async def _keep(self, part: BodyPartReader, name: str) -> None:
        def add(data: bytes) -> None:
            if sum(each.size for each in self._files.values()) + len(data) > self._largest:
                raise upload_too_large(self._largest)
            self._files[name].add(data)

        if self._files[name].size:
            raise invalid(name, "is given twice. Send one in a request.")
        await self._copy(part, add)

    async def _text(self, part: BodyPartReader) -> str:
        data = bytearray()

        def add(more: bytes) -> None:
            data.extend(more)
            if len(data) > _MAX_FIELD_BYTES:
                raise invalid((part.name or "")[:80], f"is longer than {_MAX_FIELD_BYTES} bytes.")

        await self._copy(part, add)
        return data.decode()

    async def _copy(self, part: BodyPartReader, add: Callable[[bytes], None]) -> None:
        while not part.at_eof():
            add(await self._soon(part.read_chunk(_READ_BYTES)))

    async def _soon(self, reading: Awaitable[T]) -> T:
        async with asyncio.timeout(self._patience):
            return await reading
