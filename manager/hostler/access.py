"""Who may call: API keys, and the checks that keep a web page from using a local server."""

import enum
import functools
import hmac
import ipaddress
from collections.abc import Callable
from typing import Any, TypeVar
from urllib.parse import urlsplit

from hostler.settings import FrontSettings
from hostler_sdk import HostlerError

Handler = TypeVar("Handler", bound=Callable[..., Any])


class Caller(enum.Enum):
    """Who may call a route or a gRPC method."""

    ANYONE = enum.auto()  # needs no key, so it must show no data
    PROBE = enum.auto()  # needs no key, and may name the server by its address
    CLIENT = enum.auto()  # needs an API key, if the server has any
    ADMIN = enum.auto()  # needs the admin key; or an API key, if the server has no admin key


def allow(caller: Caller) -> Callable[[Handler], Handler]:
    """Every handler must have this, or the server does not start."""

    def declare(handler: Handler) -> Handler:
        handler.allowed_caller = caller  # type: ignore[attr-defined]
        return handler

    return declare


def allowed_caller(handler: Callable[..., Any]) -> Caller:
    caller = getattr(handler, "allowed_caller", None)
    if not isinstance(caller, Caller):
        raise TypeError(f"{handler!r} does not say who may call it. Add @allow.")
    return caller


@functools.lru_cache(maxsize=16)
def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")


def check_key(settings: FrontSettings, caller: Caller, authorization: str, api_key: str) -> None:
    """Takes the values of the Authorization and X-Api-Key headers."""
    needs_admin_key = caller is Caller.ADMIN and bool(settings.admin_key)
    if caller in (Caller.ANYONE, Caller.PROBE) or not (settings.api_keys or needs_admin_key):
        return
    scheme, _, credentials = authorization.partition(" ")
    bearer = credentials if scheme.lower() == "bearer" else ""
    offered = [key for key in (bearer.strip(), api_key.strip()) if key]

    def matches(*keys: str) -> bool:
        pairs = ((_bytes(given), _bytes(key)) for given in offered for key in keys)
        return any(hmac.compare_digest(*pair) for pair in pairs)

    if matches(settings.admin_key):
        return
    if not matches(*settings.api_keys):
        problem = "The API key is wrong." if offered else "This server needs an API key."
        raise HostlerError("unauthenticated", f"{problem} Send it as: Authorization: Bearer KEY")
    if needs_admin_key:
        raise HostlerError("forbidden", "This call needs the admin key.")


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def check_host(settings: FrontSettings, host: str) -> None:
    """A page can point its own name at 127.0.0.1. Then only the Host header gives it away."""
    is_checked = is_loopback(settings.http.host) or bool(settings.allowed_hosts)
    if not is_checked or "*" in settings.allowed_hosts:
        return
    try:
        name = urlsplit(f"//{host}").hostname or ""
    except ValueError:
        name = host
    if not is_loopback(name) and name not in (settings.http.host, *settings.allowed_hosts):
        message = (
            f"The host {name[:100]!r} is not allowed. "
            "Behind a proxy, start the server with --allowed-host."
        )
        raise HostlerError("forbidden", message)


def check_origin(settings: FrontSettings, origin: str, host: str) -> None:
    own = origin.lower() in (f"http://{host.lower()}", f"https://{host.lower()}")
    if not own and not {"*", origin.lower()} & set(settings.cors_origins):
        message = (
            f"Pages from {origin[:100]!r} may not call this server. Allow them with --cors-origin."
        )
        raise HostlerError("forbidden", message)
