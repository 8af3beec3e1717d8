"""The llama-cpp and llama-server backends. Their modules are private."""

from hostler_llama_cpp.descriptor import LlamaCppBackend
from hostler_llama_cpp.server_descriptor import LlamaServerBackend
from hostler_sdk import Backend, hookimpl


@hookimpl
def hostler_backends() -> list[Backend]:
    return [LlamaCppBackend(), LlamaServerBackend()]
