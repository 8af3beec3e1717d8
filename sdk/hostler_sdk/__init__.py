"""The interface between hostler, its plugins and its gRPC clients.

Only `__all__` and `hostler_sdk.v1` are public.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from hostler_sdk._conversions import converted
from hostler_sdk._engine import (
    BatchEngine,
    ChatMessage,
    DraftModel,
    EncoderEngine,
    EncoderInput,
    LoadSpec,
    Picture,
    PromptCache,
    RequestEngine,
    Sampling,
    Sequence,
    TaskEngine,
    TextEngine,
    TextRequest,
    Tokenizer,
    common_length,
)
from hostler_sdk._huggingface import HuggingFaceTokenizer
from hostler_sdk._images import ImageEngine, ImageRequest
from hostler_sdk._kv_model import BatchEntry, KvModel, PassSizes, Tile, VisionEncoder
from hostler_sdk._plugin import (
    Adapter,
    Attempt,
    Backend,
    Build,
    Gpu,
    Hardware,
    ModelFacts,
    PlanRequest,
    RepositoryModel,
    Shape,
    Skip,
    Task,
    Tool,
    ToolFormat,
    check_backend,
    hookimpl,
    torch_builds,
)
from hostler_sdk._speech import (
    Segment,
    SpeechEngine,
    SpeechRequest,
    TranscriptionEngine,
    TranscriptionRequest,
    Word,
)
from hostler_sdk.shared.errors import HostlerError, LoadError

if TYPE_CHECKING:
    from hostler_sdk._client import AsyncClient, Client
    from hostler_sdk._runtime.relaying.relay import OpenAIRelay
    from hostler_sdk._runtime.scheduling.engine import ScheduledEngine
    from hostler_sdk._spoken_text import spoken_lines, spoken_sentences
else:
    # These bring gRPC, HTTP, Markdown or numpy, which would slow down every import of a descriptor.
    _HEAVY = {
        "AsyncClient": "_client",
        "Client": "_client",
        "OpenAIRelay": "_runtime.relaying.relay",
        "ScheduledEngine": "_runtime.scheduling.engine",
        "spoken_lines": "_spoken_text",
        "spoken_sentences": "_spoken_text",
    }

    def __getattr__(name: str) -> Any:
        if name not in _HEAVY:
            raise AttributeError(f"module 'hostler_sdk' has no attribute {name!r}")
        return getattr(import_module(f"hostler_sdk.{_HEAVY[name]}"), name)


__all__ = [
    "Adapter",
    "AsyncClient",
    "Attempt",
    "Backend",
    "BatchEngine",
    "BatchEntry",
    "Build",
    "ChatMessage",
    "Client",
    "DraftModel",
    "EncoderEngine",
    "EncoderInput",
    "Gpu",
    "Hardware",
    "HostlerError",
    "HuggingFaceTokenizer",
    "ImageEngine",
    "ImageRequest",
    "KvModel",
    "LoadError",
    "LoadSpec",
    "ModelFacts",
    "OpenAIRelay",
    "PassSizes",
    "Picture",
    "PlanRequest",
    "PromptCache",
    "RepositoryModel",
    "RequestEngine",
    "Sampling",
    "ScheduledEngine",
    "Segment",
    "Sequence",
    "Shape",
    "Skip",
    "SpeechEngine",
    "SpeechRequest",
    "Task",
    "TaskEngine",
    "TextEngine",
    "TextRequest",
    "Tile",
    "Tokenizer",
    "Tool",
    "ToolFormat",
    "TranscriptionEngine",
    "TranscriptionRequest",
    "VisionEncoder",
    "Word",
    "check_backend",
    "common_length",
    "converted",
    "hookimpl",
    "spoken_lines",
    "spoken_sentences",
    "torch_builds",
]
