"""The exllamav2 plugin. Its modules are private."""

from hostler_exllamav2.descriptor import ExLlamaV2Backend
from hostler_sdk import Backend, hookimpl


@hookimpl
def hostler_backends() -> list[Backend]:
    return [ExLlamaV2Backend()]
