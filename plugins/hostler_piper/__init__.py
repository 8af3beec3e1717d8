"""The piper plugin. Its modules are private."""

from hostler_piper.descriptor import PiperBackend
from hostler_sdk import Backend, hookimpl


@hookimpl
def hostler_backends() -> list[Backend]:
    return [PiperBackend()]
