"""The interface between hostler and its plugins. Only `__all__` and `hostler_sdk.v1` are public."""

from hostler_sdk._engine import (
    BatchEngine,
    ChatMessage,
    EncoderEngine,
    EncoderInput,
    LoadSpec,
    Sampling,
    Sequence,
    TextEngine,
    TextRequest,
    Tokenizer,
    common_length,
)
from hostler_sdk._errors import HostlerError, LoadError
from hostler_sdk._huggingface import HuggingFaceTokenizer
from hostler_sdk._plugin import (
    Attempt,
    Backend,
    Gpu,
    Hardware,
    ModelFacts,
    PlanRequest,
    Shape,
    Skip,
    ToolFormat,
    hookimpl,
)

__all__ = [
    "Attempt",
    "Backend",
    "BatchEngine",
    "ChatMessage",
    "EncoderEngine",
    "EncoderInput",
    "Gpu",
    "Hardware",
    "HostlerError",
    "HuggingFaceTokenizer",
    "LoadError",
    "LoadSpec",
    "ModelFacts",
    "PlanRequest",
    "Sampling",
    "Sequence",
    "Shape",
    "Skip",
    "TextEngine",
    "TextRequest",
    "Tokenizer",
    "ToolFormat",
    "common_length",
    "hookimpl",
]
