"""The installed backends."""

import difflib
from collections.abc import Mapping
from dataclasses import dataclass, field

from hostler.backends.environments import Environment
from hostler_sdk import Backend, HostlerError, ToolFormat


@dataclass(frozen=True)
class Plugins:
    backends: tuple[Backend, ...] = ()
    broken: dict[str, str] = field(
        default_factory=dict
    )  # why, by the name of the entry point or folder
    tool_formats: tuple[ToolFormat, ...] = ()
    environments: Mapping[str, Environment] = field(
        default_factory=dict
    )  # by backend, for those that have one

    def find(self, name: str) -> Backend | None:
        wanted = _normal(name)
        return next(
            (each for each in self.backends if wanted in map(_normal, (each.name, *each.aliases))),
            None,
        )

    def get(self, name: str) -> Backend:
        if backend := self.find(name):
            return backend
        if name in self.broken:
            raise HostlerError(
                "invalid_request", f"The plugin {name} is broken: {self.broken[name]}"
            )
        guesses = difflib.get_close_matches(name, [each.name for each in self.backends], n=1)
        hint = (
            f"Did you mean {guesses[0]}?"
            if guesses
            else "Install its plugin first; hostler backends lists them."
        )
        raise HostlerError("invalid_request", f"There is no backend named {name!r}. {hint}")

    def with_its_pip(self, name: str, advice: str) -> str:
        """For a backend in a private environment, a bare pip would change hostler's own instead."""
        environment = self.environments.get(name)
        return (
            advice.replace("pip install", f"{environment.python} -m pip install")
            if environment
            else advice
        )

    def staleness(self, name: str) -> str:
        environment = self.environments.get(name)
        if environment is None or not environment.stale:
            return ""
        return f"The private environment of {name} has other code than is installed. Run: hostler backends install {name}"


def _normal(name: str) -> str:
    return name.lower().replace("_", "-")


def describe_exception(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"
