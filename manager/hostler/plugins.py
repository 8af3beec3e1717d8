"""Finds the installed backends. A plugin that fails is listed as broken and harms no other."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from importlib.metadata import EntryPoint, entry_points

import pluggy

from hostler_sdk import Backend, ToolFormat, _plugin


@dataclass(frozen=True)
class Plugins:
    backends: tuple[Backend, ...] = ()
    broken: dict[str, str] = field(default_factory=dict)  # why, by entry point name
    tool_formats: tuple[ToolFormat, ...] = ()

    def find(self, name: str) -> Backend | None:
        wanted = _normal(name)
        return next((each for each in self.backends if wanted in map(_normal, (each.name, *each.aliases))), None)


def _normal(name: str) -> str:
    return name.lower().replace("_", "-")


def describe_exception(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def discover(points: Iterable[EntryPoint] | None = None) -> Plugins:
    backends: dict[str, Backend] = {}
    broken = {}
    tool_formats: list[ToolFormat] = []
    for point in sorted(entry_points(group="hostler") if points is None else points, key=lambda each: each.name):
        # A manager for each plugin, so that one's exception cannot cut short the others' hooks.
        manager = pluggy.PluginManager("hostler")
        manager.add_hookspecs(_plugin)
        try:
            manager.register(point.load(), point.name)
            manager.check_pending()
            found = [backend for result in manager.hook.hostler_backends() for backend in result]
            formats = [each for result in manager.hook.hostler_tool_formats() for each in result]
            _check(found, formats, backends)
        except (Exception, SystemExit) as error:
            broken[point.name] = describe_exception(error)
        else:
            backends |= {backend.name: backend for backend in found}
            tool_formats += formats
    return Plugins(tuple(backends.values()), broken, tuple(tool_formats))


def _check(found: list[Backend], formats: list[ToolFormat], known: dict[str, Backend]) -> None:
    if not all(isinstance(each, ToolFormat) for each in formats):
        raise TypeError("hostler_tool_formats() must return instances of hostler_sdk.ToolFormat")
    if not found and not formats:
        raise ValueError("it has no hostler_backends() marked with @hookimpl that returns a backend")
    for backend in found:
        if not isinstance(backend, Backend):
            raise TypeError(f"hostler_backends() returned {backend!r}, not an instance of hostler_sdk.Backend")
        if missing := [key for key in ("name", "engine", "formats") if not hasattr(backend, key)]:
            raise TypeError(f"{type(backend).__name__} does not set {' or '.join(missing)}")
        if backend.name in known:
            raise ValueError(f"another plugin has a backend named {backend.name} already")
