"""The whisper plugin. Its modules are private."""

from hostler_sdk import Backend, hookimpl
from hostler_whisper.descriptor import WhisperBackend


@hookimpl
def hostler_backends() -> list[Backend]:
    return [WhisperBackend()]
