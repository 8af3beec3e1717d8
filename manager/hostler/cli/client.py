"""Talks to a running server over HTTP."""

import contextlib
import http.client
import json
import os
import urllib.error
import urllib.request
from collections.abc import Iterator
from typing import Any

from hostler.settings import DEFAULT_HTTP
from hostler_sdk import HostlerError


class UnreachableError(HostlerError):
    def __init__(self, message: str) -> None:
        super().__init__("internal", message)


class Client:
    def __init__(self, server: str | None, api_key: str | None) -> None:
        # A server told to listen on all addresses is also on loopback.
        address = server or os.environ.get("HOSTLER_HTTP", DEFAULT_HTTP).replace(
            "0.0.0.0", "127.0.0.1"
        )
        self.url = (
            (address if "://" in address else f"http://{address}").rstrip("/").removesuffix("/v1")
        )
        self._key = os.environ.get("HOSTLER_ADMIN_KEY") or (api_key or "").split(",")[0].strip()
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def call(self, path: str, body: Any = None, timeout: float | None = None) -> Any:
        with self._open(path, body, timeout) as response:
            return json.load(response)

    def lines(self, path: str, body: Any = None) -> Iterator[Any]:
        """The objects in a stream of JSON lines or server-sent events."""
        with self._open(path, body, None) as response:
            for line in response:
                if (data := line.removeprefix(b"data:").strip()) and data != b"[DONE]":
                    value = json.loads(data)
                    if "error" in value:
                        raise _error(value)
                    yield value

    @contextlib.contextmanager
    def _open(self, path: str, body: Any, timeout: float | None) -> Iterator[Any]:
        headers = {"Content-Type": "application/json"} | (
            {"Authorization": f"Bearer {self._key}"} if self._key else {}
        )
        stranger = UnreachableError(
            f"The server at {self.url} is not hostler. Give its HTTP address with --server."
        )
        try:
            request = urllib.request.Request(
                self.url + path, None if body is None else json.dumps(body).encode(), headers
            )
            with self._opener.open(request, timeout=timeout) as response:
                yield response
        except urllib.error.HTTPError as reply:
            try:
                raise _error(json.load(reply)) from None
            except (ValueError, LookupError, TypeError):
                raise stranger from None
        except (json.JSONDecodeError, http.client.BadStatusLine):
            raise stranger from None
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise UnreachableError(
                f"Cannot reach a server at {self.url}: {getattr(error, 'reason', error)}. "
                "Start one with hostler serve, or give its address with --server."
            ) from None


def _error(body: Any) -> HostlerError:
    error = body["error"]
    hint = " Here, use --api-key or HOSTLER_API_KEY." if error["code"] == "unauthenticated" else ""
    return HostlerError(error["code"], error["message"] + hint, param=error.get("param") or "")
