"""Installs what a model needs, once the user has agreed."""

import contextlib
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeVar

from hostler.cli.client import Client
from hostler.cli.display import say
from hostler.common.units import format_bytes
from hostler_sdk import Backend, HostlerError, Skip, Tool

if TYPE_CHECKING:
    from hostler.backends.registry import Plugins
    from hostler.planning.planner import Plan

T = TypeVar("T")


class Consent:
    def __init__(self, plugins: "Plugins", *, yes: bool, server: Client | None = None) -> None:
        """With a `server`, it is the one that installs."""
        self._plugins, self._yes, self._server = plugins, yes, server
        self._answers: dict[str, bool] = {}
        self._installed: set[str] = set()

    def prepare(self, model: str, plan: "Plan", *, must_run: bool = True) -> None:
        """Installs what the plan's best backend lacks."""
        if not (names := plan.installs):
            return
        if self._agrees(model, names):
            self._install(names[0])
            return
        advice = f"Run: hostler backends install {names[0]}"
        if must_run and not plan.candidates:
            raise HostlerError(
                "model_load_failed",
                f"{self._needs(model, names[0])} {advice}\nOr give this command --yes.",
            )
        if not plan.candidates:  # otherwise its load says so
            say(f"{self._needs(model, names[0])} {advice}")

    def offer_gpu(self) -> None:
        """Once for each engine that leaves a GPU unused. Whatever comes of it, the CPU serves."""
        from hostler import hardware
        from hostler.backends.environments import place_of

        if not self._yes and not can_ask():
            return
        machine = hardware.probe()
        for backend in self._plugins.backends:
            offered = place_of(f".{backend.name}.gpu-offered")
            if offered.exists() or not (gpu := backend.unused_gpu(machine)):
                continue
            if not isinstance(backend.builds(machine, gpu=True), Skip):
                self._install_for_gpu(backend, gpu)
                with contextlib.suppress(OSError):  # then it is offered again
                    offered.parent.mkdir(parents=True, exist_ok=True)
                    offered.touch()

    def _install_for_gpu(self, backend: Backend, gpu: str) -> None:
        from hostler.backends import installer
        from hostler.backends.discovery import follow_installs

        size = format_bytes(installer.size_of_install(backend, gpu=True)[0])
        say(f"To use the {gpu}, {backend.name} needs a build for it (about {size} of disk).")
        try:
            if self._yes or _says_yes():
                installer.install(backend, (), None, gpu=True)
                follow_installs(self._plugins)
                return
        except HostlerError as error:
            say(error.message)
        say(f"Going on without it. For later: hostler backends install {backend.name} --gpu")

    def retrying(self, load: Callable[[], T]) -> T:
        """If a load fails, installs what the next backend lacks, and loads again."""
        while True:
            try:
                return load()
            except HostlerError as error:
                report = error.report
                attempts = report.attempts if report is not None else ()
                names = [each.install for each in attempts if each.install]
                names = [name for name in names if name not in self._installed]
                if report is None or not names or not self._agrees(report.model, names[:2]):
                    raise
            self._install(names[0])

    def _agrees(self, model: str, names: Sequence[str]) -> bool:
        """One question covers the fallback too."""
        first, *fallbacks = names
        if first not in self._answers and (self._yes or can_ask()):
            say(self._needs(model, first))
            for name in fallbacks:
                say(f"If that cannot take the model, it also needs {self._described(name)}.")
            self._answers |= dict.fromkeys(names, self._yes or _says_yes())
        return self._answers.get(first, False)

    def _needs(self, model: str, name: str) -> str:
        return f"{model} needs {self._described(name)}."

    def _described(self, name: str) -> str:
        from hostler.backends.installer import describe_install

        return describe_install(self._plugins.installable(name))

    def _install(self, name: str) -> None:
        from hostler.backends import installer
        from hostler.backends.discovery import follow_installs

        self._installed.add(name)
        if self._server is not None:
            for progress in self._server.lines("/admin/install", {"name": name}):
                say(progress["text"])
            return
        wanted = self._plugins.installable(name)
        if isinstance(wanted, Tool):
            installer.install_tool(wanted)
        else:
            installer.install(wanted, (), None)
        follow_installs(self._plugins)


def can_ask() -> bool:
    return bool(sys.stdin and sys.stdin.isatty() and sys.stderr.isatty())


def _says_yes() -> bool:
    print(
        "Install it now, apart from your other packages? [Y/n] ",
        end="",
        file=sys.stderr,
        flush=True,
    )
    line = sys.stdin.readline()  # empty only at the end of input
    return bool(line) and line.strip().lower() in ("", "y", "yes")
