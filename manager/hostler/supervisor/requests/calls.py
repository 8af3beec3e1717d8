"""A request's call to a backend. Generating, which does the most, is in generate.py."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hostler.catalog.snapshot import Entry
from hostler.common.concurrency import beside_other_work, off_the_loop_if_large
from hostler.common.limits import invalid
from hostler.planning.diagnosis import remedy_for
from hostler.supervisor.lifecycle.loading import LoadedModel
from hostler.supervisor.metrics import Meter
from hostler.supervisor.process.instance import Instance
from hostler.supervisor.requests.buffers import ReplyQueue, Upload
from hostler.supervisor.requests.defaults import (
    apply_config,
    embedding_prompt,
    leave_out_attachments,
    require_any,
    require_chat,
    unsupported,
)
from hostler.supervisor.requests.schemas import show_schema
from hostler.supervisor.requests.trace import Trace
from hostler.tasks.table import TaskKind
from hostler_sdk import HostlerError, Task
from hostler_sdk.v1 import backend_pb2 as pb


@dataclass(frozen=True, kw_only=True)
class RequestContext:
    """What all calls of one request share."""

    task: TaskKind
    request: Any  # it stays as it came: a retry needs it, and so does the quarantine
    size: int  # the most bytes that one call sends
    upload: Upload | None
    trace: Trace
    replies: ReplyQueue
    entry: Entry
    meter: Meter
    prefills: dict[object, pb.Prefill]  # its runner's, for the model's status
    plugin_tasks: Mapping[str, Task]


class BackendCall:
    """Enough for any task, streamed or not, that takes one call."""

    def __init__(self, context: RequestContext, index: int = 0) -> None:
        self.index = index
        self._context = context
        self._delivered_by: Instance | None = None  # once the client has had a reply
        self._latest: Any = None

    @classmethod
    def of(cls, context: RequestContext, variants: Sequence[Any]) -> Sequence[BackendCall]:
        return [cls(context)]

    async def check(self) -> None:
        """Called once, before the model is loaded for it."""

    async def run(self, model: LoadedModel) -> None:
        """One try. If the process dies, this is called again with its replacement."""
        context, instance = self._context, model.instance
        require_any(instance, context.task.capabilities, context.task.purpose, "model")
        message = await off_the_loop_if_large(context.size, lambda: self._message_for(model))
        if self._delivered_by is not None:
            if context.task.resume is None:
                when = "in mid-answer, and cannot resume one"
                raise crash_error(self._delivered_by, context.trace, when)
            if (rest := context.task.resume(context.request, self._latest)) is None:
                return
            message += rest.SerializeToString()

        def receive(reply: Any) -> bool:
            self._delivered_by, self._latest = instance, reply
            context.trace.note_ignored(getattr(reply, "ignored", ()))
            context.replies.put(reply)
            if hasattr(reply, "usage"):
                counters = context.meter.tokens(context.trace.client.name)
                counters["prompt_tokens"].inc(reply.usage.prompt_tokens)
            return False  # the backend ends the call

        await self._send(instance, message, receive)

    async def _send(
        self, instance: Instance, message: bytes | Iterator[bytes], receive: Callable[[Any], bool]
    ) -> bool:
        task, trace = self._context.task, self._context.trace
        return await instance.call(
            task.method, message, trace.id, receive, uses_tokenizer_lane=task.uses_tokenizer_lane
        )

    def _message_for(self, model: LoadedModel) -> bytes:
        request = self._context.request
        from_config = type(request)()
        apply_config(from_config, self._context.entry.config)
        # Protobuf reads two messages in a row as one.
        message: bytes = request.SerializeToString() + from_config.SerializeToString()
        return message


class EmbedCall(BackendCall):
    def _message_for(self, model: LoadedModel) -> bytes:
        context = self._context
        prompt = embedding_prompt(
            context.request.input_type, model.facts, context.entry.config, context.trace
        )
        if not prompt:
            return super()._message_for(model)
        request = pb.EmbedRequest()
        request.CopyFrom(context.request)
        request.inputs[:] = [prompt + text for text in context.request.inputs]
        apply_config(request, context.entry.config)
        return request.SerializeToString()


class TokenizeCall(BackendCall):
    def _message_for(self, model: LoadedModel) -> bytes:
        context, instance = self._context, model.instance
        if not context.request.HasField("chat"):
            return super()._message_for(model)
        request = pb.TokenizeRequest()
        request.CopyFrom(context.request)
        request.cache_salt = context.trace.client.cache_salt(request.cache_salt)
        require_chat(instance, request.chat)
        apply_config(request, context.entry.config)
        leave_out_attachments(instance, request.chat, context.trace)
        show_schema(request.chat, request.constraint)
        return request.SerializeToString()


class TranscribeCall(BackendCall):
    """After a crash, the replacement goes on from the last phrase."""

    async def run(self, model: LoadedModel) -> None:
        context = self._context
        require_any(model.instance, context.task.capabilities, context.task.purpose, "model")
        if context.upload is None or not context.upload.size:
            raise invalid("file", "is empty. Send a recording.")
        await self._send(model.instance, self._messages(context.upload), self._receive)

    def _messages(self, upload: Upload) -> Iterator[bytes]:
        first = pb.TranscribeRequest()
        first.CopyFrom(self._context.request)
        if self._latest is not None:
            first.start_seconds, first.language = self._latest.done_seconds, self._latest.language
        yield first.SerializeToString()
        for audio in upload.parts():
            yield pb.TranscribeRequest(audio=audio).SerializeToString()

    def _receive(self, chunk: pb.TranscribeChunk) -> bool:
        self._latest = chunk
        self._context.replies.put(chunk)
        return False  # the backend ends the call


class PluginTaskCall(BackendCall):
    """Holds the input and the output to the schemas that the plugin has declared."""

    async def check(self) -> None:
        request, known = self._context.request, self._context.plugin_tasks
        if (task := known.get(request.task)) is None:
            names = ", ".join(known) or "none"
            raise invalid("task", f"is {request.task[:80]!r}. Plugins have added: {names}.")
        self._task = task
        if problem := await _violation_of(task.input_schema, request.input):
            raise invalid("input", f"{problem}. GET /v1/tasks shows the schema.")

    async def run(self, model: LoadedModel) -> None:
        context, instance, task = self._context, model.instance, self._task
        if instance.loaded.plugin_task != task.name:
            raise unsupported(instance, task.name, "model")
        reply = pb.TaskResponse()

        def receive(whole: pb.TaskResponse) -> bool:
            reply.CopyFrom(whole)
            return True

        await self._send(instance, context.request.SerializeToString(), receive)
        if problem := await _violation_of(task.output_schema, reply.output):
            message = f"The {instance.backend} backend's output {problem}. That is its fault."
            raise HostlerError("invalid_answer", message)
        context.replies.put(reply)


async def _violation_of(schema: Mapping[str, Any], text: str) -> str:
    def check() -> str:
        from hostler.tasks.schema_check import Checker  # its libraries would slow every start

        return Checker(json.dumps(schema), "the plugin's schema").breach(text)

    return await beside_other_work(check)


def crash_error(instance: Instance, trace: Trace, when: str) -> HostlerError:
    cause = instance.failure or "it was stopped"
    sentences = [f"The {instance.backend} backend died {when} ({cause})."]
    # The output may quote another client's request.
    if trace.client.is_admin and (output := instance.child.tail.splitlines()):
        sentences.append(f"Its last output: {output[-1][:300]}")
    if remedy := remedy_for(instance.descriptor, cause):
        sentences.append(remedy)
    message = f"{' '.join(sentences)}\nFull output: hostler logs {trace.model}"
    return HostlerError("backend_failed", message)
