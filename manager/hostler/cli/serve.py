"""serve: the flags of the server, and starting it."""

import os
from pathlib import Path
from typing import Annotated, Literal

import typer

from hostler.cli import options
from hostler.cli.options import duration_option, option, parse_address, split_commas
from hostler.common.settings import (
    DEFAULT_GRPC,
    DEFAULT_HTTP,
    Address,
    FrontSettings,
    SupervisorSettings,
    default_cache,
    default_keys,
)


def serve(
    preload: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[MODEL]...",
            help="Names, paths or Hugging Face ids to load at the start and keep.",
        ),
    ] = None,
    yes: options.Yes = False,
    models: options.Models = None,
    cache: options.Cache = None,
    prompt_cache: options.PromptCache = SupervisorSettings.prompt_cache,
    http: Annotated[
        str, option("--http", "Where to listen for HTTP.", metavar="HOST:PORT")
    ] = DEFAULT_HTTP,
    # These two have no variables: Kubernetes sets HOSTLER_PORT for a service of that name.
    host: Annotated[str | None, typer.Option(help="Replaces the host of --http.")] = None,
    port: Annotated[
        int | None, typer.Option(min=0, max=65535, help="Replaces the port of --http.")
    ] = None,
    grpc: Annotated[
        str, option("--grpc", "Where to listen for gRPC.", metavar="HOST:PORT")
    ] = DEFAULT_GRPC,
    max_loaded: Annotated[
        int, option("--max-loaded", "The most models loaded at once; 0 leaves it to memory.", min=0)
    ] = SupervisorSettings.max_loaded,
    max_queue: Annotated[
        int, option("--max-queue", "The most requests that may wait for one model.", min=1)
    ] = SupervisorSettings.max_queue,
    idle_timeout: Annotated[
        float,
        duration_option(
            "--idle-timeout", "Unload a model unused for this long; 0 never does.", may_be_zero=True
        ),
    ] = SupervisorSettings.idle_timeout,
    spare: Annotated[
        bool, option("--spare/--no-spare", "Keep one backend process started ahead of need.")
    ] = True,
    stall_timeout: options.StallTimeout = SupervisorSettings.stall_timeout,
    client_timeout: Annotated[
        float,
        duration_option(
            "--client-timeout", "Drop a client that stops sending or reading for this long."
        ),
    ] = FrontSettings.client_timeout,
    shutdown_grace: Annotated[
        float,
        duration_option(
            "--shutdown-grace", "How long answers may go on after SIGTERM.", may_be_zero=True
        ),
    ] = FrontSettings.shutdown_grace,
    keys: options.Keys = None,
    api_key: Annotated[
        list[str] | None, option("--api-key", "A key that clients must send. Repeatable.")
    ] = None,
    admin_key: Annotated[
        str, option("--admin-key", "A separate key for /admin and its gRPC calls.")
    ] = "",
    allow_unauthenticated: Annotated[
        bool, option("--allow-unauthenticated", "Listen beyond loopback with no API key.")
    ] = False,
    allowed_host: Annotated[
        list[str] | None, option("--allowed-host", "A Host header to accept, or *. Repeatable.")
    ] = None,
    cors_origin: Annotated[
        list[str] | None,
        option("--cors-origin", "An origin whose pages may call the server, or *. Repeatable."),
    ] = None,
    tls_cert: Annotated[
        Path | None, option("--tls-cert", "A PEM certificate chain, for both ports.")
    ] = None,
    tls_key: Annotated[Path | None, option("--tls-key", "Its PEM private key.")] = None,
    log_level: Annotated[
        Literal["debug", "info", "warning", "error"], option("--log-level", "What to log.")
    ] = "info",
    log_format: Annotated[
        Literal["console", "json"], option("--log-format", "How to log.")
    ] = "console",
) -> None:
    """Serve the models folder over HTTP and gRPC. Durations are seconds, or like 90s and 5m."""
    import anyio

    from hostler import server
    from hostler.auth.access import Keyring
    from hostler.cli import logs
    from hostler.cli.consent import Consent
    from hostler.cli.local import obtain, open_catalog

    _check_keys(api_key or [], admin_key)
    fronts = FrontSettings(
        http=_http_address(http, host, port),
        grpc=parse_address(grpc, "--grpc"),
        api_keys=split_commas(api_key),
        admin_key=admin_key.strip(),
        keys_file=(keys or default_keys()).absolute(),
        allow_unauthenticated=allow_unauthenticated,
        allowed_hosts=tuple(name.lower() for name in split_commas(allowed_host)),
        cors_origins=tuple(origin.lower().rstrip("/") for origin in split_commas(cors_origin)),
        tls_cert=tls_cert,
        tls_key=tls_key,
        client_timeout=client_timeout,
        shutdown_grace=shutdown_grace,
    )
    settings = SupervisorSettings(
        cache=(cache or default_cache()).absolute(),
        prompt_cache=prompt_cache,
        max_loaded=max_loaded,
        max_queue=max_queue,
        spare=spare,
        idle_timeout=idle_timeout,
        stall_timeout=stall_timeout,
    )
    keyring = Keyring(fronts)
    server.check_exposure(fronts, keyring)
    logs.configure(log_level, as_json=log_format == "json")
    catalog, plugins = open_catalog(models, must_exist=not preload)
    consent = Consent(plugins, yes=yes)
    consent.offer_gpu()
    names = [name for model in preload or () for name in obtain(catalog, model, consent)]
    # It ends if one of those does not load, and starts again once another backend is installed.
    consent.retrying(
        lambda: anyio.run(server.serve, catalog, plugins, settings, fronts, keyring, names)
    )


def _http_address(http: str, host: str | None, port: int | None) -> Address:
    address = parse_address(http, "--http")
    if host is not None and (not host or host.count(":") == 1 or "/" in host):
        problem = f"{host!r} is not a host, as in 0.0.0.0 or ::1. A port goes in --port."
        raise typer.BadParameter(problem, param_hint="--host")
    return Address(
        host.strip("[]") if host else address.host, address.port if port is None else port
    )


def _check_keys(api_keys: list[str], admin_key: str) -> None:
    # The parser splits HOSTLER_API_KEY at spaces, which would make each word of a passphrase a
    # valid key. So the variable is checked as it was set, too.
    given = list(api_keys)
    if variable := os.environ.get("HOSTLER_API_KEY"):
        given.append(variable)
    empty = "it is empty, which would leave the server open."
    if given and not split_commas(given):
        raise typer.BadParameter(empty, param_hint="--api-key")
    if admin_key and not split_commas([admin_key]):
        raise typer.BadParameter(empty, param_hint="--admin-key")
    if any(len(key.split()) > 1 for key in split_commas(given)):
        raise typer.BadParameter(
            "a key cannot have spaces. Put commas between several keys.", param_hint="--api-key"
        )
