"""Talks to a running server over HTTP."""

import contextlib
import json
import os
from collections.abc import Generator, Iterable, Iterator
from typing import IO, TYPE_CHECKING, Any

from hostler.common.settings import DEFAULT_HTTP
from hostler_sdk import HostlerError

if TYPE_CHECKING:
    import httpx2

    from hostler_sdk.v1.manager_pb2 import LoadReport


class UnreachableError(HostlerError):
    def __init__(self, message: str) -> None:
        super().__init__("internal", message)


class Client:
    def __init__(self, server: str | None, api_key: str | None) -> None:
        self.url = _base_url(server)
        first_api_key = (api_key or "").split(",")[0]
        self._key = (os.environ.get("HOSTLER_ADMIN_KEY") or first_api_key).strip()
        self._has_answered = False

    def call(self, path: str, body: Any = None, timeout: float | None = None) -> Any:
        with self._open(path, body, timeout) as response:
            return self._parse(response.read())

    def download(self, path: str, body: Any) -> Generator[bytes, None, None]:
        with self._open(path, body, timeout=None) as response:
            yield from response.iter_bytes()

    def lines(
        self, path: str, body: Any = None, request_id: str = "", file: IO[bytes] | None = None
    ) -> Generator[dict[str, Any], None, None]:
        """The objects in a stream of JSON lines or server-sent events.

        Closing the generator closes the connection, which tells the server to stop the work.
        With a `file`, the body is sent as a form.
        """
        with self._open(path, body, timeout=None, request_id=request_id, file=file) as response:
            for line in _split_lines(response.iter_bytes()):
                data = line.removeprefix(b"data:").strip()
                if data in (b"", b"[DONE]") or line.startswith(b"event:"):
                    continue
                event = self._parse(data)
                if "error" in event:
                    raise self._reported_error(event)
                yield event

    @contextlib.contextmanager
    def _open(
        self,
        path: str,
        body: Any,
        timeout: float | None,
        request_id: str = "",
        file: IO[bytes] | None = None,
    ) -> Iterator["httpx2.Response"]:
        """A successful response whose body is unread. Failures in reading it are translated too."""
        import ssl

        import httpx2

        headers = self._headers(request_id)
        sent: dict[str, Any] = {}
        if file is not None:
            sent = {"data": body, "files": {"file": ("recording", file)}}
        elif body is not None:
            sent = {"content": json.dumps(body).encode()}
            headers[b"Content-Type"] = b"application/json"
        try:
            with httpx2.stream(
                "GET" if body is None else "POST",
                self.url + path,
                **sent,
                headers=headers,
                timeout=timeout,
                follow_redirects=True,
                # A proxy from the environment could not reach a server on loopback. This also
                # makes httpx2 ignore SSL_CERT_FILE, so the certificates come from ssl's defaults.
                trust_env=False,
                verify=ssl.create_default_context(),
            ) as response:
                if not response.is_success:
                    raise self._reported_error(self._parse(response.read()))
                self._has_answered = True
                yield response
        except (httpx2.RemoteProtocolError, httpx2.ReadError, httpx2.WriteError):
            if not self._has_answered:  # as on the gRPC port
                raise UnreachableError(
                    f"The server at {self.url} gave no HTTP reply. It has stopped, "
                    "or it is not hostler: give the HTTP address with --server."
                ) from None
            raise self._cut_off() from None
        except (httpx2.TooManyRedirects, httpx2.DecodingError):
            raise self._not_hostler() from None
        except (httpx2.HTTPError, httpx2.InvalidURL, OSError, ValueError) as error:
            raise self._unreachable(error) from None

    def _headers(self, request_id: str) -> dict[bytes, bytes]:
        headers = {b"Accept-Encoding": b"identity"}
        if not self._key.isprintable():  # httpx2's own complaint would quote the key
            raise UnreachableError("The key has a line break or another unprintable character.")
        if request_id:
            headers[b"X-Request-Id"] = request_id.encode()
        if self._key:
            headers[b"Authorization"] = f"Bearer {self._key}".encode()
        return headers

    def _parse(self, data: bytes) -> dict[str, Any]:
        try:
            value = json.loads(data)
        except ValueError:
            raise self._not_hostler() from None
        if not isinstance(value, dict):
            raise self._not_hostler()
        return value

    def _reported_error(self, reply: dict[str, Any]) -> HostlerError:
        try:
            error = reply["error"]
            code, message = error["code"], error["message"]
            if code == "unauthenticated":
                message += " This command takes it as --api-key, or from HOSTLER_API_KEY."
            report = _report_in(error["attempts"]) if "attempts" in error else None
            return HostlerError(code, message, param=error.get("param") or "", report=report)
        except (ValueError, LookupError, TypeError):
            return self._not_hostler()

    def _cut_off(self) -> HostlerError:
        message = (
            f"The connection to {self.url} broke before the reply was complete. "
            "The server or the model's backend may have stopped: see the server's log."
        )
        return HostlerError("backend_failed", message)

    def _not_hostler(self) -> UnreachableError:
        return UnreachableError(
            f"The server at {self.url} is not hostler. Give its HTTP address with --server."
        )

    def _unreachable(self, reason: Exception | str) -> UnreachableError:
        return UnreachableError(
            f"Cannot reach a server at {self.url}: {str(reason).rstrip('.')}. "
            "Start one with hostler serve, or give its address with --server."
        )


def _report_in(attempts: list[dict[str, Any]]) -> "LoadReport":
    """As much of it as a command acts on."""
    from hostler_sdk.v1.manager_pb2 import AttemptRecord, LoadReport

    installs = [AttemptRecord(install=each.get("install", "")) for each in attempts]
    return LoadReport(model="The model", attempts=installs)


def _base_url(server: str | None) -> str:
    # A server told to listen on all addresses is also on loopback.
    local = os.environ.get("HOSTLER_HTTP", DEFAULT_HTTP).replace("0.0.0.0", "127.0.0.1")
    address = server or local
    url = address if "://" in address else f"http://{address}"
    return url.rstrip("/").removesuffix("/v1")


def _split_lines(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Splits at newlines only. `iter_lines` also splits at U+2028, which a JSON string may hold."""
    unfinished = b""
    for chunk in chunks:
        *lines, unfinished = (unfinished + chunk).split(b"\n")
        yield from lines
    yield unfinished
