"""Relays a recording, and after a crash has the replacement go on from the last phrase."""

from collections.abc import Iterator

from hostler.limits import invalid
from hostler.supervisor.fitting import require_any
from hostler.supervisor.instance import Instance
from hostler.supervisor.loading import Load
from hostler.supervisor.relay import Relay
from hostler.supervisor.uploads import Upload
from hostler_sdk.v1 import backend_pb2 as pb


class TranscriptionRelay(Relay):
    _latest: pb.TranscribeChunk | None = None

    async def run(self, load: Load, instance: Instance) -> None:
        work = self._work
        require_any(instance, work.task.capabilities, work.task.purpose, "model")
        if work.upload is None or not work.upload.size:
            raise invalid("file", "is empty. Send a recording.")
        messages = self._messages(work.upload)
        await instance.call(
            work.task.method, work.task.lane, messages, work.trace.id, self._receive
        )

    def _messages(self, upload: Upload) -> Iterator[bytes]:
        first = pb.TranscribeRequest()
        first.CopyFrom(self._work.request)
        if self._latest is not None:
            first.start_seconds, first.language = self._latest.done_seconds, self._latest.language
        yield first.SerializeToString()
        for audio in upload.parts():
            yield pb.TranscribeRequest(audio=audio).SerializeToString()

    def _receive(self, chunk: pb.TranscribeChunk) -> bool:
        self._latest = chunk
        self._work.deliver(chunk)
        return False  # the backend ends the call
