"""launch: runs a coding agent on a model. Its settings go by variables and flags, not files."""

import contextlib
import enum
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, NamedTuple
from urllib.parse import quote

import typer

from hostler.cli import options
from hostler.cli.client import Client
from hostler.cli.consent import Consent
from hostler.cli.display import say
from hostler.cli.hosts import serves
from hostler_sdk import HostlerError

_LEAST_CONTEXT = 32768  # an agent's first prompt can take 20,000 tokens
_ENDINGS = signal.SIGTERM, signal.SIGHUP
_ANY_KEY = "hostler"  # the agents want one even where the server does not


class Agent(enum.StrEnum):
    CLAUDE = "claude"
    CODEX = "codex"


class _Facts(NamedTuple):
    package: str
    shell_tool: str
    its_argument: str


_FACTS = {
    Agent.CLAUDE: _Facts("@anthropic-ai/claude-code", "Bash", "command"),
    Agent.CODEX: _Facts("@openai/codex", "exec_command", "cmd"),
}
# These would send Claude Code, and the user's own key, elsewhere.
_OTHER_PROVIDERS = (
    "ANTHROPIC_API_KEY",
    *(f"CLAUDE_CODE_USE_{name}" for name in ("BEDROCK", "FOUNDRY", "VERTEX")),
)


def launch(
    agent: Annotated[Agent, typer.Argument(help="Claude Code or Codex.")],
    model: Annotated[str, typer.Argument(help="A name, a path, or a Hugging Face id.")],
    arguments: Annotated[
        list[str] | None, typer.Argument(help="For the agent. Put -- before them.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Do not check the model.")] = False,
    yes: options.Yes = False,
    models: options.Models = None,
    cache: options.Cache = None,
    server: options.Server = None,
    api_key: options.Key = None,
) -> None:
    """Run a coding agent on a model, with a server of its own if none has that model."""
    if (program := shutil.which(agent)) is None:
        message = f"{agent} is not on the PATH. Run: npm install -g {_FACTS[agent].package}"
        raise HostlerError("invalid_request", message)
    for ending in _ENDINGS:  # an exception lets our own server be stopped
        signal.signal(ending, lambda number, _: sys.exit(128 + number))
    with contextlib.ExitStack() as stack:
        client = Client(server, api_key)
        if not serves(client, model, named=server is not None, yes=yes):
            url, model = stack.enter_context(_own_server(model, models, cache, yes=yes))
            client = Client(url, api_key)
        context = _context_of(client, model)
        if not force:
            _check(client, agent, model, context)
        key = (api_key or "").split(",")[0].strip() or _ANY_KEY
        flags, variables = _settings(agent, client.url, key, model, context)
        kept = {name: text for name, text in os.environ.items() if name not in _OTHER_PROVIDERS}
        with subprocess.Popen([program, *flags, *(arguments or ())], env=kept | variables) as child:
            signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the agent's
            for ending in _ENDINGS:
                signal.signal(ending, lambda number, _: child.send_signal(number))
    raise typer.Exit(child.returncode if child.returncode >= 0 else 128 - child.returncode)


def _settings(
    agent: Agent, url: str, key: str, model: str, context: int
) -> tuple[list[str], dict[str, str]]:
    if agent is Agent.CLAUDE:
        roles = ("MODEL", *(f"DEFAULT_{size}_MODEL" for size in ("HAIKU", "SONNET", "OPUS")))
        return [], {
            "ANTHROPIC_BASE_URL": url,
            "ANTHROPIC_AUTH_TOKEN": key,
            **{f"ANTHROPIC_{role}": model for role in roles},
            "CLAUDE_CODE_SUBAGENT_MODEL": model,
            "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(context),
        }
    config = {
        "model": model,
        "model_provider": "hostler",
        "model_context_window": context,
        "model_providers.hostler.name": "hostler",
        "model_providers.hostler.base_url": f"{url}/v1",
        "model_providers.hostler.env_key": "HOSTLER_API_KEY",
    }
    lines = (f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in config.items())
    return [word for line in lines for word in ("--config", line)], {"HOSTLER_API_KEY": key}


def _context_of(client: Client, model: str) -> int:
    return int(client.call(f"/v1/models/{quote(model, safe='')}")["context_length"] or 0)


def _check(client: Client, agent: Agent, model: str, context: int) -> None:
    """Any chat model can be shown tools, so only asking it tells whether it calls one."""
    remedy = "hostler search tools lists models that suit, and --force goes on with this one."
    if context < _LEAST_CONTEXT:
        problem = f"{model} holds {context} tokens, and {agent} needs {_LEAST_CONTEXT}."
        raise HostlerError(
            "unsupported", f"{problem} If its config sets context_size, raise that. {remedy}"
        )
    say(f"Checking that {model} calls tools")
    _, name, argument = _FACTS[agent]
    schema = {
        "type": "object",
        "properties": {argument: {"type": "string"}},
        "required": [argument],
    }
    tool = {"name": name, "description": "Runs a shell command.", "parameters": schema}
    question = {
        "model": model,
        "messages": [{"role": "user", "content": f"Use the {name} tool to run the command ls."}],
        "tools": [{"type": "function", "function": tool}],
        "temperature": 0,
        "max_tokens": 1024,
        "reasoning_effort": "none",
    }
    if not client.call("/v1/chat/completions", question)["choices"][0]["message"].get("tool_calls"):
        raise HostlerError(
            "unsupported", f"{model} made no call when it was asked for one. {remedy}"
        )


@contextlib.contextmanager
def _own_server(
    model: str, folder: Path | None, cache: Path | None, *, yes: bool
) -> Iterator[tuple[str, str]]:
    """Its address, and the model's name there. It logs to a file: the terminal is the agent's."""
    from hostler.cli.local import obtain, open_catalog

    catalog, plugins = open_catalog(folder)
    consent = Consent(plugins, yes=yes)
    consent.offer_gpu()
    name = obtain(catalog, model, consent, "generate")[0]
    command = [sys.executable, "-P", "-m", "hostler", "serve", "--log-format=json"]
    command += [
        "--http=127.0.0.1:0",
        "--grpc=127.0.0.1:0",
        *([f"--cache={cache}"] if cache else ()),
    ]
    command += [f"--models={catalog.folder}"] if catalog.folder.is_dir() else []
    say(f"Starting a server with {name}")
    with (
        tempfile.NamedTemporaryFile("a", prefix="hostler-", suffix=".log") as log,
        subprocess.Popen(
            [*command, "--", model],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        ) as process,
    ):
        try:
            yield _address_once_ready(process, Path(log.name)), name
        finally:
            process.terminate()


def _address_once_ready(process: "subprocess.Popen[bytes]", log: Path) -> str:
    while True:
        has_ended = process.poll() is not None
        *lines, _ = log.read_text(errors="replace").split("\n")
        entries = [json.loads(line) for line in lines if line.startswith("{")]
        by_event = {entry["event"]: entry for entry in entries}
        if has_ended:
            said = "\n".join(line for line in lines if not line.startswith("{"))
            raise HostlerError(
                "model_load_failed", said.removeprefix("error: ") or "The server ended."
            )
        if "ready" in by_event:
            return str(by_event["listening"]["http"])
        time.sleep(0.1)
