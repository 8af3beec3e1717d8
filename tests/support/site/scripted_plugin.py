"""A plugin that does, and fails, as its model file says: NAME.script holds {backend: {behaviour}}."""

import json
from typing import ClassVar

from hostler_sdk import Attempt, Backend, ModelFacts, Skip, ToolFormat, hookimpl


class Scripted(Backend):
    formats = ("script",)
    options: ClassVar = {"flavour": int}

    def __init__(self, name, engine, priority):
        self.name, self.engine, self._priority = name, f"scripted_engines:{engine}", priority

    def recognise(self, path):
        if path.suffix == ".script":
            return ModelFacts(path=path, format="script", metadata=json.loads(path.read_bytes()))
        return None

    def plan(self, request):
        script = request.model.metadata.get(self.name)
        if script is None:
            return Skip("the script does not name it")
        return [
            Attempt(
                context_size=size,
                settings={**script, **request.options},
                priority=self._priority,
                ram_bytes=script.get("ram", 0),
            )
            for size in request.context_sizes
        ]


@hookimpl
def hostler_backends():
    return [
        Scripted("first", "First", 9),
        Scripted("second", "Second", 8),
        Scripted("plain", "Plain", 7),
    ]


@hookimpl
def hostler_tool_formats():
    return [ToolFormat(name="arrows", trigger="=>", opening="=> ", middle="(", closing=")")]
