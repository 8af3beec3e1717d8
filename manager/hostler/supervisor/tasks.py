"""The tasks that a model can be asked to do. Every request takes one path, guided by this table."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from google.protobuf.message import Message

from hostler import samples
from hostler.supervisor import validation
from hostler.supervisor.generation import GenerationRelay
from hostler.supervisor.leases import Lane
from hostler.supervisor.relay import Relay, TokenizeRelay
from hostler.supervisor.transcription import TranscriptionRelay
from hostler_sdk.v1 import backend_pb2 as pb

_SAMPLE_TEXT = "The train left the yard at dawn, and it reached the harbour before noon. " * 4


@dataclass(frozen=True, kw_only=True)
class Task:
    method: str  # its name in both the Manager and the Backend service
    request_type: type[Message]
    metric: str  # the `call` label of its metrics and log lines
    # What a backend must declare for it, and the words for that in a refusal.
    capabilities: tuple[pb.Capability.ValueType, ...]  # any one will do
    purpose: str
    validate: Callable[[Any], None] = lambda request: None
    lane: Lane = Lane.ENGINE
    relay: type[Relay] = Relay  # a subclass, if it does more than pass the request and replies on
    # A request that no working backend can crash on, given what the backend has declared.
    sample: Callable[[pb.Loaded], Message] | None = None

    def is_offered_by(self, loaded: pb.Loaded) -> bool:
        return any(each in loaded.capabilities for each in self.capabilities)


def _sample_generation(loaded: pb.Loaded) -> Message:
    request = pb.GenerateRequest(prompt=_SAMPLE_TEXT, max_tokens=4)
    if pb.CAPABILITY_COMPLETION not in loaded.capabilities:
        request.chat.messages.add(role="user", content=_SAMPLE_TEXT)
    return pb.BackendGenerateRequest(request=request)


TASKS = (
    Task(
        method="Generate",
        request_type=pb.GenerateRequest,
        metric="generate",
        capabilities=(pb.CAPABILITY_COMPLETION, pb.CAPABILITY_CHAT),
        purpose="generating text",
        validate=validation.validate_generate,
        relay=GenerationRelay,
        sample=_sample_generation,
    ),
    Task(
        method="Embed",
        request_type=pb.EmbedRequest,
        metric="embed",
        capabilities=(pb.CAPABILITY_EMBED,),
        purpose="embeddings",
        validate=validation.validate_embed,
        sample=lambda _: pb.EmbedRequest(inputs=[_SAMPLE_TEXT], truncate=True),
    ),
    Task(
        method="Rerank",
        request_type=pb.RerankRequest,
        metric="rerank",
        capabilities=(pb.CAPABILITY_RERANK,),
        purpose="reranking",
        validate=validation.validate_rerank,
        sample=lambda _: pb.RerankRequest(query="When?", documents=[_SAMPLE_TEXT], truncate=True),
    ),
    Task(
        method="Transcribe",
        request_type=pb.TranscribeRequest,
        metric="transcribe",
        capabilities=(pb.CAPABILITY_TRANSCRIBE,),
        purpose="transcription",
        validate=validation.validate_transcribe,
        relay=TranscriptionRelay,
        sample=lambda _: pb.TranscribeRequest(audio=samples.hum(1)),
    ),
    Task(
        method="Speak",
        request_type=pb.SpeakRequest,
        metric="speak",
        capabilities=(pb.CAPABILITY_SPEAK,),
        purpose="speech",
        validate=validation.validate_speak,
        sample=lambda _: pb.SpeakRequest(text="The train left the yard."),
    ),
    Task(
        method="Tokenize",
        request_type=pb.TokenizeRequest,
        metric="tokenize",
        capabilities=(pb.CAPABILITY_TOKENS,),
        purpose="token ids",
        validate=validation.validate_tokenize,
        lane=Lane.TOKENIZER,
        relay=TokenizeRelay,
    ),
    Task(
        method="Detokenize",
        request_type=pb.DetokenizeRequest,
        metric="detokenize",
        capabilities=(pb.CAPABILITY_TOKENS,),
        purpose="token ids",
        lane=Lane.TOKENIZER,
    ),
)
TASK_OF_REQUEST = {task.request_type: task for task in TASKS}


def find_sample(loaded: pb.Loaded) -> tuple[str, Message] | None:
    """A method that this backend offers, and a harmless request for it."""
    for task in TASKS:
        if task.sample is not None and task.is_offered_by(loaded):
            return task.method, task.sample(loaded)
    return None
