"""The two ways for `run` to get an answer: from a server, or from a supervisor of its own."""

import contextlib
import secrets
import sys
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hostler.cli.client import Client
from hostler.cli.display import printable, say
from hostler.cli.prefill_bar import PrefillBar
from hostler.settings import SupervisorSettings
from hostler_sdk import HostlerError

if TYPE_CHECKING:
    from anyio.from_thread import BlockingPortal

    from hostler.supervisor.supervisor import Supervisor
    from hostler_sdk.v1.backend_pb2 import LoadProgress

Pieces = Generator[str | dict[str, Any], None, None]  # text, then the totals
Speaker = Callable[[dict[str, Any]], Pieces]  # takes the fields of an OpenAI request


@contextlib.contextmanager
def remote_speaker(client: Client, model: str) -> Iterator[Speaker]:
    def speak(fields: dict[str, Any]) -> Pieces:
        path = "/v1/chat/completions" if "messages" in fields else "/v1/completions"
        streaming = {"stream": True, "stream_options": {"include_usage": True}}
        body = {"model": model, **streaming, **fields}
        cut, request_id = False, secrets.token_hex(8)
        with (
            contextlib.closing(PrefillBar(lambda: _remote_prefill(client, request_id))) as bar,
            contextlib.closing(client.lines(path, body, request_id)) as events,
        ):
            for event in events:
                for choice in event["choices"]:
                    cut = choice.get("finish_reason") == "length"
                    delta = choice.get("delta", {})
                    thinking = delta.get("reasoning_content", "")
                    text = choice.get("text") or delta.get("content") or ""
                    if text or thinking:  # an event without either only keeps the stream alive
                        bar.close()
                    _show_thinking(thinking)
                    yield text
                if event.get("usage"):
                    yield {**event["usage"], **event.get("timings", {}), "cut": cut}

    yield speak


def _remote_prefill(client: Client, request_id: str) -> tuple[int, int] | None:
    try:
        models = client.call("/admin/models", timeout=5)["models"]
    except HostlerError:  # such as for a key without admin rights
        return None
    prefills = (each for model in models for each in model.get("prefills", ()))
    ours = (each for each in prefills if each["request_id"] == request_id)
    return next(((each["done"], each["tokens"]) for each in ours), None)


@contextlib.contextmanager
def local_speaker(
    model: str, folder: Path | None, settings: SupervisorSettings
) -> Iterator[Speaker]:
    import structlog
    from anyio.from_thread import start_blocking_portal

    from hostler.cli.local import open_catalog, resolve
    from hostler.supervisor.supervisor import supervise

    catalog, plugins = open_catalog(folder)
    name, *others = resolve(catalog, model)
    if others:
        names = ", ".join([name, *others])
        raise HostlerError(
            "invalid_request",
            f"{model} defines several models: {names}. Name one, with --models set to its folder.",
        )
    structlog.configure(processors=[_tell_user])
    # The supervisor gets a thread of its own, so that this one can block on input and take Ctrl-C.
    with (
        start_blocking_portal() as portal,
        contextlib.ExitStack() as progress_bar,
        portal.wrap_async_context_manager(
            supervise(catalog, plugins, settings, _progress(progress_bar))
        ) as supervisor,
    ):
        try:
            portal.call(supervisor.load, name)
        except HostlerError as error:
            # With no server there is no `hostler logs` to point to.
            message, _, _ = error.message.partition("\nFull output:")
            raise HostlerError(error.code, message) from None
        finally:
            progress_bar.close()
        yield lambda fields: _speak(portal, supervisor, name, fields)


def _speak(
    portal: "BlockingPortal", supervisor: "Supervisor", name: str, fields: dict[str, Any]
) -> Pieces:
    from hostler.reports import to_json
    from hostler.supervisor.trace import Trace
    from hostler_sdk.v1 import backend_pb2 as pb

    request = pb.GenerateRequest(
        model=name,
        sampling=pb.Sampling(temperature=fields["temperature"], seed=fields["seed"]),
        max_tokens=fields["max_tokens"],
        truncate=fields.get("truncate", False),
    )
    if "messages" in fields:
        request.chat.messages.extend(pb.Message(**message) for message in fields["messages"])
    else:
        request.prompt = fields["prompt"]

    def look() -> tuple[int, int] | None:
        return next(((each.done, each.tokens) for each in portal.call(supervisor.prefills)), None)

    stack = contextlib.ExitStack()
    answer = stack.enter_context(
        portal.wrap_async_context_manager(supervisor.run(Trace(), request))
    )
    bar = stack.enter_context(contextlib.closing(PrefillBar(look)))
    try:
        while True:
            chunk = portal.call(answer.__anext__)
            bar.close()
            _show_thinking(chunk.reasoning)
            yield chunk.text
            if chunk.HasField("finish"):
                finish = chunk.finish
                yield {
                    **to_json(finish.usage),
                    **to_json(finish.timings),
                    "cut": finish.reason == pb.FINISH_REASON_LENGTH,
                }
                return
    finally:
        stack.close()


def _show_thinking(text: str) -> None:
    """On stderr, so that a pipe gets only the answer."""
    print(printable(text), end="", file=sys.stderr, flush=True)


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


def _progress(stack: contextlib.ExitStack) -> Callable[["LoadProgress"], None]:
    if not sys.stderr.isatty():
        return lambda _: None
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    bar = stack.enter_context(Progress(console=Console(stderr=True), transient=True))
    task = bar.add_task("starting", total=1)
    return lambda progress: bar.update(
        task, description=escape(progress.stage), completed=progress.fraction
    )
