"""Who may call: API keys, and the checks that keep a web page from using a local server."""

import functools
import hmac
import ipaddress
from urllib.parse import urlsplit

from hostler.settings import FrontSettings
from hostler_sdk import HostlerError


@functools.lru_cache(maxsize=16)
def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")


def check_key(settings: FrontSettings, authorization: str, api_key: str, *, admin: bool) -> None:
    """Takes the values of the Authorization and X-Api-Key headers."""
    if not settings.api_keys and not (admin and settings.admin_key):
        return
    scheme, _, bearer = authorization.partition(" ")
    offered = [
        key.strip()
        for key in (bearer if scheme.lower() == "bearer" else "", api_key)
        if key.strip()
    ]

    def matches(*keys: str) -> bool:
        return any(
            hmac.compare_digest(_bytes(given), _bytes(key)) for given in offered for key in keys
        )

    if matches(settings.admin_key):
        return
    if not matches(*settings.api_keys):
        problem = "The API key is wrong." if offered else "This server needs an API key."
        raise HostlerError("unauthenticated", f"{problem} Send it as: Authorization: Bearer KEY")
    if admin and settings.admin_key:
        raise HostlerError("forbidden", "This call needs the admin key.")


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def check_host(settings: FrontSettings, host: str) -> None:
    """A page can point its own name at 127.0.0.1, and then only the Host header gives it away."""
    if "*" in settings.allowed_hosts or not (
        is_loopback(settings.http.host) or settings.allowed_hosts
    ):
        return
    try:
        name = urlsplit(f"//{host}").hostname or ""
    except ValueError:
        name = host
    if not is_loopback(name) and name not in (settings.http.host, *settings.allowed_hosts):
        message = f"The host {name[:100]!r} is not allowed. Behind a proxy, start the server with --allowed-host."
        raise HostlerError("forbidden", message)


def check_origin(settings: FrontSettings, origin: str, host: str) -> None:
    own = origin.lower() in (f"http://{host.lower()}", f"https://{host.lower()}")
    if not own and not {"*", origin.lower()} & set(settings.cors_origins):
        message = (
            f"Pages from {origin[:100]!r} may not call this server. Allow them with --cors-origin."
        )
        raise HostlerError("forbidden", message)
