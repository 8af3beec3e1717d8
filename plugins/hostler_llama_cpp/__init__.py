"""The backends that read GGUF: llama-cpp, llama-server and onnx. Their modules are private."""

from hostler_llama_cpp.descriptor import LlamaCppBackend
from hostler_llama_cpp.onnx.descriptor import OnnxBackend
from hostler_llama_cpp.server_descriptor import LlamaServerBackend
from hostler_sdk import Backend, hookimpl


@hookimpl
def hostler_backends() -> list[Backend]:
    return [LlamaCppBackend(), LlamaServerBackend(), OnnxBackend()]
