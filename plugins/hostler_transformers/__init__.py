"""The transformers plugin. Its modules are private."""

from hostler_sdk import Backend, hookimpl
from hostler_transformers.descriptor import TransformersBackend


@hookimpl
def hostler_backends() -> list[Backend]:
    return [TransformersBackend()]
