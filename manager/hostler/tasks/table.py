"""The tasks that a model can be asked to do. Every request takes one path, guided by this table."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from google.protobuf.message import Message

from hostler.tasks import samples, validation
from hostler_sdk import Task
from hostler_sdk.v1 import backend_pb2 as pb

_SAMPLE_TEXT = "The train left the yard at dawn, and it reached the harbour before noon. " * 4


@dataclass(frozen=True, kw_only=True)
class TaskKind:
    name: str  # in `ModelFacts.task` and `Backend.tasks`, and the `call` label of its metrics
    method: str  # in both the Manager and the Backend service
    request_type: type[Message]
    # What a backend must declare for it. Any one will do, and the first stands for it in listings.
    capabilities: tuple[pb.Capability.ValueType, ...]
    purpose: str  # completes "it does not support ..."
    use: str = ""  # completes "this model ..."; empty if no model is made for it
    validate: Callable[[Any], None] = lambda request: None
    uses_tokenizer_lane: bool = False  # so that it does not wait for answers to end
    # Makes a request of a text, for the self-test after crashes and for the conformance kit.
    sample: Callable[[str], Message] | None = None
    # After a crash: from a request and its latest reply, the fields with which it goes on; or None
    # if that reply was the last. Without this, a request that has had a reply cannot go on.
    resume: Callable[[Any, Any], Message | None] | None = None

    def is_offered_by(self, loaded: pb.Loaded) -> bool:
        return any(each in loaded.capabilities for each in self.capabilities)


def _rest_of_a_drawing(request: pb.DrawRequest, last: pb.DrawChunk) -> pb.DrawRequest | None:
    index = last.index + bool(last.image)
    return pb.DrawRequest(start_index=index) if index < (request.n or 1) else None


TASKS = (
    TaskKind(
        name="generate",
        method="Generate",
        request_type=pb.GenerateRequest,
        capabilities=(pb.CAPABILITY_COMPLETION, pb.CAPABILITY_CHAT),
        purpose="generating text",
        use="generates text",
        validate=validation.validate_generate,
    ),
    TaskKind(
        name="embed",
        method="Embed",
        request_type=pb.EmbedRequest,
        capabilities=(pb.CAPABILITY_EMBED,),
        purpose="embeddings",
        use="embeds text",
        validate=validation.validate_embed,
        sample=lambda text: pb.EmbedRequest(inputs=[text] * 8, truncate=True),
    ),
    TaskKind(
        name="rerank",
        method="Rerank",
        request_type=pb.RerankRequest,
        capabilities=(pb.CAPABILITY_RERANK,),
        purpose="reranking",
        use="reranks",
        validate=validation.validate_rerank,
        sample=lambda text: pb.RerankRequest(query=text, documents=[text] * 8, truncate=True),
    ),
    TaskKind(
        name="transcribe",
        method="Transcribe",
        request_type=pb.TranscribeRequest,
        capabilities=(pb.CAPABILITY_TRANSCRIBE,),
        purpose="transcription",
        use="transcribes speech",
        validate=validation.validate_transcribe,
        sample=lambda text: pb.TranscribeRequest(audio=samples.hum(1), prompt=text),
    ),
    TaskKind(
        name="speak",
        method="Speak",
        request_type=pb.SpeakRequest,
        capabilities=(pb.CAPABILITY_SPEAK,),
        purpose="speech",
        use="speaks",
        validate=validation.validate_speak,
        sample=lambda text: pb.SpeakRequest(text=text),
    ),
    TaskKind(
        name="draw",
        method="Draw",
        request_type=pb.DrawRequest,
        capabilities=(pb.CAPABILITY_DRAW,),
        purpose="making pictures",
        use="makes pictures",
        validate=validation.validate_draw,
        sample=lambda text: pb.DrawRequest(prompt=text, width=64, height=64, steps=2),
        resume=_rest_of_a_drawing,
    ),
    TaskKind(
        name="task",
        method="RunTask",
        request_type=pb.TaskRequest,
        capabilities=(pb.CAPABILITY_PLUGIN_TASK,),
        purpose="that task",
        validate=validation.validate_task,
    ),
    TaskKind(
        name="tokenize",
        method="Tokenize",
        request_type=pb.TokenizeRequest,
        capabilities=(pb.CAPABILITY_TOKENS,),
        purpose="token ids",
        validate=validation.validate_tokenize,
        uses_tokenizer_lane=True,
    ),
    TaskKind(
        name="detokenize",
        method="Detokenize",
        request_type=pb.DetokenizeRequest,
        capabilities=(pb.CAPABILITY_TOKENS,),
        purpose="token ids",
        uses_tokenizer_lane=True,
    ),
)
TASK_OF_REQUEST = {task.request_type: task for task in TASKS}
MODEL_TASKS = {task.name: task for task in TASKS if task.use}


def find_sample(
    loaded: pb.Loaded, own: Task | None, text: str = _SAMPLE_TEXT
) -> tuple[str, Message] | None:
    """A method that this backend offers, and a request for it that cannot crash a sound one.

    `own` is the model's task, if a plugin has added that.
    """
    if own is not None and pb.CAPABILITY_PLUGIN_TASK in loaded.capabilities:
        return "RunTask", pb.TaskRequest(task=own.name, input=json.dumps(own.example))
    if MODEL_TASKS["generate"].is_offered_by(loaded):
        request = pb.GenerateRequest(prompt=text, max_tokens=4)
        if pb.CAPABILITY_COMPLETION not in loaded.capabilities:
            request.chat.messages.add(role="user", content=text)
        return "Generate", pb.BackendGenerateRequest(request=request)
    for task in TASKS:
        if task.sample is not None and task.is_offered_by(loaded):
            return task.method, task.sample(text)
    return None
