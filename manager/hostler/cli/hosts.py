"""Where a command's model runs: on the server if that has it, or under a supervisor of its own."""

import contextlib
import sys
import time
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import quote

from hostler.cli.client import Client, UnreachableError
from hostler.cli.consent import Consent, can_ask
from hostler.cli.display import say
from hostler.common.settings import SupervisorSettings, default_cache
from hostler_sdk import HostlerError

if TYPE_CHECKING:
    from anyio.from_thread import BlockingPortal
    from rich.progress import Progress

    from hostler.supervisor.requests.buffers import Upload
    from hostler.supervisor.supervisor import Supervisor
    from hostler_sdk.v1.backend_pb2 import LoadProgress

_PROBE_SECONDS = 5
_SECONDS_BETWEEN_LINES = 10


def serves(client: Client, model: str, *, named: bool, yes: bool) -> bool:
    """Whether the server has the model. If so, it is also given what that model needs."""
    if not _lists(client, model, named=named):
        return False
    if yes or can_ask():
        _install_on_the_server(client, model, yes=yes)
    return True


def _install_on_the_server(client: Client, model: str, *, yes: bool) -> None:
    def load() -> None:
        try:
            client.call("/admin/load", {"model": model})
        except HostlerError as error:
            if error.code == "model_load_failed":
                raise
            # Such as for a key without admin rights. The request itself will say what is wrong.

    try:
        load()
    except HostlerError:
        from hostler.backends.discovery import discover

        Consent(discover(), yes=yes, server=client).retrying(load)


def _lists(client: Client, model: str, *, named: bool) -> bool:
    """The server's failures matter only if the user `named` it."""
    path = f"/v1/models/{quote(model, safe='', errors='replace')}"
    try:
        described = client.call(path, timeout=_PROBE_SECONDS)
        return bool(described["owned_by"] == "hostler")
    except HostlerError as error:
        if error.code == "model_not_found":
            return False
        if named and not isinstance(error, UnreachableError):
            raise
        if named:
            say(f"No hostler answers at {client.url}, so the model runs here.")
    except (LookupError, TypeError):
        pass  # some other program has the port
    return False


def own_settings(
    cache: Path | None, stall_timeout: float, prompt_cache: int = 0
) -> SupervisorSettings:
    return SupervisorSettings(
        cache=(cache or default_cache()).absolute(),
        prompt_cache=prompt_cache,
        stall_timeout=stall_timeout,
        idle_timeout=0,
    )


class OwnSupervisor(NamedTuple):
    portal: "BlockingPortal"
    supervisor: "Supervisor"
    model: str

    def replies(self, request: Any, upload: "Upload | None" = None) -> Generator[Any, None, None]:
        from hostler.supervisor.requests.trace import Trace

        request.model = self.model
        running = self.supervisor.run(Trace(), request, upload=upload)
        with contextlib.ExitStack() as stack:
            replies = stack.enter_context(self.portal.wrap_async_context_manager(running))
            try:
                while (reply := self.portal.call(_next_of, replies)) is not None:
                    yield reply
            finally:
                stack.close()  # or Ctrl-C would be thrown into the supervisor's thread


async def _next_of(replies: Any) -> Any:
    return await anext(replies, None)


@contextlib.contextmanager
def own_supervisor(
    model: str, folder: Path | None, settings: SupervisorSettings, *, task: str, yes: bool
) -> Iterator[OwnSupervisor]:
    """With the model loaded, and pulled first if need be."""
    import structlog
    from anyio.from_thread import start_blocking_portal

    from hostler.cli.local import obtain, open_catalog
    from hostler.supervisor.supervisor import supervise

    catalog, plugins = open_catalog(folder)
    consent = Consent(plugins, yes=yes)
    if task == "generate":
        consent.offer_gpu()  # first, since it changes which quantisation and backend suit
    name, *others = obtain(catalog, model, consent, task)
    if others:
        names = ", ".join([name, *others])
        raise HostlerError(
            "invalid_request",
            f"{model} defines several models: {names}. Name one, with --models set to its folder.",
        )
    structlog.configure(processors=[_tell_user])
    # The supervisor gets a thread of its own, so that this one can block on input and take Ctrl-C.
    bar = _LoadBar()
    with (
        start_blocking_portal() as portal,
        portal.wrap_async_context_manager(
            supervise(catalog, plugins, settings, bar.show)
        ) as supervisor,
    ):

        def load() -> None:
            with contextlib.closing(bar):
                portal.call(supervisor.load, name)

        try:
            consent.retrying(load)
        except HostlerError as error:
            # With no server there is no `hostler logs` to point to.
            message, _, _ = error.message.partition("\nFull output:")
            raise HostlerError(error.code, message) from None
        yield OwnSupervisor(portal, supervisor, name)


def _tell_user(_: Any, level: str, event: Any) -> Any:
    """Shows the part of the supervisor's log that a person at a terminal needs.

    Errors are left out, since they arrive as exceptions.
    """
    import structlog

    if event["event"] == "model loaded":
        headline = f"Loaded {event['model']} on {event['backend']} ({event['placement']})"
        say("\n".join([headline, *event["notes"]]))
    elif level == "warning":
        parts = (event.get("backend"), event["event"], event.get("reason"))
        text = event.get("detail") or ": ".join(part for part in parts if part)
        say(f"warning: {text}")
    raise structlog.DropEvent


class _LoadBar:
    """Without a terminal, a conversion gets a line now and then."""

    def __init__(self) -> None:
        self._bar: Progress | None = None
        self._next_line = 0.0

    def show(self, progress: "LoadProgress") -> None:
        if not sys.stderr.isatty():
            self._show_a_line(progress)
            return
        from rich.console import Console
        from rich.markup import escape
        from rich.progress import Progress

        if self._bar is None:
            self._bar = Progress(console=Console(stderr=True), transient=True)
            self._task = self._bar.add_task("", total=1)
            self._bar.start()
        self._bar.update(
            self._task, description=escape(progress.stage), completed=progress.fraction
        )

    def _show_a_line(self, progress: "LoadProgress") -> None:
        now = time.monotonic()
        if self._next_line and now >= self._next_line:
            say(f"  {progress.stage}{f', {progress.fraction:.0%}' * bool(progress.fraction)}")
        if now >= self._next_line:
            self._next_line = now + _SECONDS_BETWEEN_LINES

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()
        self._bar, self._next_line = None, 0.0
