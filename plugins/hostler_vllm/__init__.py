"""The vllm plugin. Its modules are private."""

from hostler_sdk import Backend, hookimpl
from hostler_vllm.descriptor import VllmBackend


@hookimpl
def hostler_backends() -> list[Backend]:
    return [VllmBackend()]
