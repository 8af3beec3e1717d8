"""The engine of a backend.yaml that has `protocol: openai`."""

from hostler_sdk._engine import LoadSpec
from hostler_sdk._runtime.relaying.relay import OpenAIRelay
from hostler_sdk._shared.protocol import PLACEHOLDER


class ManifestRelay(OpenAIRelay):
    def __init__(self, spec: LoadSpec) -> None:
        super().__init__(spec)
        server = self._server = spec.settings["server"]
        self.server_name, self.health_path = server["name"], server["health"]
        self.model_name = spec.name
        self.concurrency = server["concurrency"]
        self.placement = "GPU" if server["gpu"] else f"as {self.server_name} chooses"
        self.calls_tools = "tools" in server["capabilities"]
        self.follows_schemas = "schemas" in server["capabilities"]
        self.sees = "images" in server["capabilities"]
        self.sampling_fields = frozenset(server["sampling"])
        if spec.chat_template:
            spec.warn(f"{self.server_name} has no use for the config's chat_template.")

    def command(self) -> list[str]:
        """A word that names an option which is not set is left out."""
        spec, words = self.spec, self._server["command"]
        values = {
            **spec.settings,
            "model": spec.path,
            "name": spec.name,
            "context_size": spec.context_size,
            "threads": spec.threads,
            "socket": self.socket,
            "key": self.key,
        }
        if any("{port}" in word for word in words):
            values["port"] = self.take_port()
        return [
            PLACEHOLDER.sub(lambda match: _spelt(values[match[1]]), word)
            for word in words
            if all(name in values for name in PLACEHOLDER.findall(word))
        ]


def _spelt(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)
