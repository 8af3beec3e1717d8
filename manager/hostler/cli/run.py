"""run: one answer, or a chat."""

import contextlib
import sys
from typing import TYPE_CHECKING, Annotated, Any
from urllib.parse import quote

import typer

from hostler.cli import options
from hostler.cli.client import Client, UnreachableError
from hostler.cli.display import printable, say
from hostler.settings import SupervisorSettings, default_cache
from hostler_sdk import HostlerError

if TYPE_CHECKING:
    from hostler.cli.speakers import Pieces, Speaker

_PROBE_SECONDS = 5


def run(
    model: Annotated[
        str, typer.Argument(help="A name, a path, or a Hugging Face id such as org/repo:Q4_K_M.")
    ],
    prompt: Annotated[
        str | None, typer.Argument(help="Without one, chat; or read it from a pipe.")
    ] = None,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    max_tokens: Annotated[
        int | None, typer.Option(min=1, max=2**31 - 1, help="The longest answer.")
    ] = None,
    temperature: Annotated[
        float | None, typer.Option(min=0, max=2, help="0 always takes the likeliest token.")
    ] = None,
    seed: Annotated[
        int | None, typer.Option(min=-(2**63), max=2**63 - 1, help="Makes the answer repeatable.")
    ] = None,
    models: options.Models = None,
    cache: options.Cache = None,
    prompt_cache: options.PromptCache = SupervisorSettings.prompt_cache,
    server: options.Server = None,
    api_key: options.Key = None,
    stall_timeout: options.StallTimeout = SupervisorSettings.stall_timeout,
) -> None:
    """Stream an answer to stdout, pulling the model if need be.
    Uses the server if that has the model.
    """
    from hostler.cli.speakers import local_speaker, remote_speaker

    if prompt is None and not sys.stdin.isatty():
        prompt = sys.stdin.buffer.read().decode(errors="replace").rstrip("\n")
    if prompt is not None and not prompt.strip():
        raise HostlerError(
            "invalid_request", "The prompt is empty. Give one after the model's name, or on stdin."
        )
    client = Client(server, api_key)
    if _serves(client, model, named=server is not None):
        speaking = remote_speaker(client, model)
    else:
        settings = SupervisorSettings(
            cache=(cache or default_cache()).absolute(),
            prompt_cache=prompt_cache,
            stall_timeout=stall_timeout,
            idle_timeout=0,
        )
        speaking = local_speaker(model, models, settings)
    limits = {"max_tokens": max_tokens, "temperature": temperature, "seed": seed}
    history = [_message("system", system)] if system else []
    with speaking as speak:
        if prompt is None:
            _chat(speak, history, limits)
        else:
            _answer_once(speak, history, prompt, limits)


def _serves(client: Client, model: str, *, named: bool) -> bool:
    """Whether the server has the model. Its failures matter only if the user `named` the server."""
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


def _message(role: str, text: str) -> dict[str, str]:
    # An argument that was not valid in the terminal's encoding holds surrogates.
    return {"role": role, "content": text.encode(errors="replace").decode()}


def _answer_once(
    speak: "Speaker", history: list[dict[str, str]], prompt: str, limits: dict[str, Any]
) -> None:
    question = _message("user", prompt)
    try:
        _show(speak({"messages": [*history, question], **limits}))
    except HostlerError as error:
        no_template = error.code == "unsupported" and error.param == "messages"
        if not no_template or history:  # a plain prompt has no place for a system message
            raise
        say(
            "The model has no usable chat template, "
            "so it continues your text instead of answering it."
        )
        _show(speak({"prompt": question["content"], **limits}))


def _chat(speak: "Speaker", history: list[dict[str, str]], limits: dict[str, Any]) -> None:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 - importing it gives input() line editing

    say("Ctrl-C stops an answer. /clear forgets the conversation. /bye or Ctrl-D leaves.")
    turns: list[dict[str, str]] = []
    while True:
        try:
            line = input(">>> ").strip()
        except (EOFError, KeyboardInterrupt):
            print()
            return
        if line in ("/bye", "/exit", "/quit"):
            return
        if line == "/clear":
            turns = []
        elif line:
            question = _message("user", line)
            messages = [*history, *turns, question]
            try:
                answer = _show(speak({"messages": messages, "truncate": True, **limits}))
                turns += [question, _message("assistant", answer)]
            except KeyboardInterrupt:
                say("(stopped)")
            except HostlerError as error:
                if error.code not in ("context_length_exceeded", "backend_failed", "overloaded"):
                    raise
                say(f"error: {error.message}")


def _show(pieces: "Pieces") -> str:
    """Print an answer as it comes, then its figures."""
    text, totals = "", None
    try:
        for piece in pieces:
            if isinstance(piece, str):
                text += piece
                print(printable(piece) if sys.stdout.isatty() else piece, end="", flush=True)
            else:
                totals = piece
    finally:
        pieces.close()  # stops the work now, not when the generator is collected
        if text and not text.endswith("\n"):
            print(flush=True)
    if totals is None:
        raise HostlerError("backend_failed", "The answer was cut off: the server went away.")
    say(_figures(totals))
    return text


def _figures(totals: dict[str, Any]) -> str:
    prompt = f"{totals['prompt_tokens']} tokens in {totals.get('prompt_seconds', 0):.2f} s"
    count = totals["completion_tokens"]
    seconds = totals.get("generation_seconds", 0)
    answer = f"{count} tokens"
    if count > 1 and seconds:
        # The first token comes from the prefill, so it is not part of the decode time.
        answer += f" at {(count - 1) / seconds:.1f} tokens/s"
    if totals["cut"]:
        answer += "; cut at the length limit"
    return f"[prompt: {prompt}; answer: {answer}]"
