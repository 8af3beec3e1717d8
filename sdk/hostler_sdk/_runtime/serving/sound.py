"""Transcription and speech: requests take turns, a phrase or a sentence at a time."""

import contextlib
import functools
from collections.abc import Callable, Generator
from typing import IO, TYPE_CHECKING, NamedTuple

import numpy as np

from hostler_sdk._runtime.serving.driver import GeneratorJob, TurnTakingDriver
from hostler_sdk._runtime.serving.jobs import Job
from hostler_sdk._runtime.serving.outbox import Replies
from hostler_sdk._speech import (
    Segment,
    SpeechEngine,
    SpeechRequest,
    TranscriptionEngine,
    TranscriptionRequest,
)
from hostler_sdk.shared.errors import HostlerError
from hostler_sdk.shared.sound import DEFAULT_SOUND_FORMAT, DEFAULT_VOICE
from hostler_sdk.v1 import backend_pb2 as pb

if TYPE_CHECKING:
    from hostler_sdk._runtime.media.recordings import Recording
    from hostler_sdk._runtime.media.sound_files import SoundWriter

_PROMPT_CHARACTERS = 400  # of the transcript so far, for the next piece of a recording
_OPENAI_VOICES = frozenset(
    "alloy ash ballad cedar coral echo fable marin nova onyx sage shimmer verse".split()  # noqa: SIM905
)
_VOICES_NAMED = 20
_SILENCE_SECONDS = 0.3


class Upload(NamedTuple):
    """A transcription's messages, with the recording gathered from all of them."""

    request: pb.TranscribeRequest
    file: IO[bytes]


class TranscriptionDriver(TurnTakingDriver):
    engine: TranscriptionEngine
    request_type = Upload

    def __init__(self, engine: TranscriptionEngine) -> None:
        from hostler_sdk._runtime.media.recordings import Recording  # so no PyAV fails the load

        super().__init__(engine)
        self._read = Recording

    def describe(self, loaded: pb.Loaded) -> None:
        super().describe(loaded)
        loaded.capabilities.append(pb.CAPABILITY_TRANSCRIBE)

    def prepare(self, upload: Upload, replies: Replies) -> Job:
        engine, (request, file) = self.engine, upload
        if request.translate and not engine.translates:
            raise HostlerError("unsupported", "This model does not translate.", param="model")
        if request.word_times and not engine.times_words:
            message = "This model gives no times for words. Ask for segments only."
            raise HostlerError("unsupported", message, param="timestamp_granularities")
        # Browsers and phones say "en-US".
        request.language = request.language.lower().replace("_", "-").partition("-")[0]
        if request.language and engine.languages and request.language not in engine.languages:
            known = ", ".join(sorted(engine.languages))
            message = f"language is {request.language[:40]!r}. Send one of these codes: {known}."
            raise HostlerError("invalid_request", message, param="language")
        return GeneratorJob(replies, self._chunks(request, self._read(file, engine.sample_rate)))

    def _chunks(
        self, request: pb.TranscribeRequest, recording: "Recording"
    ) -> Generator[pb.TranscribeChunk, None, None]:
        language, said = request.language, ""

        def chunk(done: float, segment: pb.Segment | None = None) -> pb.TranscribeChunk:
            return pb.TranscribeChunk(
                segment=segment, language=language, seconds=recording.seconds, done_seconds=done
            )

        with contextlib.closing(recording):
            yield chunk(request.start_seconds)
            position = request.start_seconds
            while position < recording.seconds:
                # Until one has had words, each track is tried in turn.
                tracks, end = recording.piece(position)
                for track, samples in tracks:
                    piece = TranscriptionRequest(
                        samples=samples,
                        language=language,
                        prompt=f"{request.prompt}{said}",
                        translate=request.translate,
                        temperature=request.temperature,
                        word_times=request.word_times,
                    )
                    for segment in self.engine.transcribe(piece):
                        language = language or segment.language
                        said = f"{said}{segment.text}"[-_PROMPT_CHARACTERS:]
                        placed = _placed(segment, position, end)
                        yield chunk(placed.end, placed)
                    if said.strip():
                        recording.keep_only(track)
                        break
                yield chunk(position := end)


def _placed(segment: Segment, start: float, end: float) -> pb.Segment:
    """With times in the whole recording. A model may name some past the end of what it heard."""

    def moment(seconds: float) -> float:
        return round(min(start + float(seconds), end), 3)

    return pb.Segment(
        text=segment.text,
        start=moment(segment.start),
        end=moment(segment.end),
        words=[
            pb.Word(text=word.text, start=moment(word.start), end=moment(word.end))
            for word in segment.words
        ],
        logprob=segment.logprob,
        no_speech_probability=segment.no_speech_probability,
    )


class SpeechDriver(TurnTakingDriver):
    engine: SpeechEngine
    request_type = pb.SpeakRequest

    def __init__(self, engine: SpeechEngine) -> None:
        from hostler_sdk._runtime.media.sound_files import SoundWriter  # as above

        super().__init__(engine)
        self._writer = SoundWriter

    def describe(self, loaded: pb.Loaded) -> None:
        super().describe(loaded)
        loaded.capabilities.append(pb.CAPABILITY_SPEAK)
        loaded.voices.extend(self.engine.voices)

    def prepare(self, request: pb.SpeakRequest, replies: Replies) -> Job:
        slowest, fastest = self.engine.speeds
        has_seed = request.HasField("seed") and request.seed != -1
        speech = SpeechRequest(
            text=request.text,
            voice=self._voice(request),
            speed=min(max(slowest, request.speed or 1), fastest),
            seed=request.seed if has_seed else None,
            progress=lambda: self.beat(replies),
        )
        writer = functools.partial(
            self._writer,
            request.format or DEFAULT_SOUND_FORMAT,
            self.engine.sample_rate,
            (request.speed or 1) / speech.speed,
        )
        return GeneratorJob(replies, self._chunks(speech, writer))

    def _voice(self, request: pb.SpeakRequest) -> str:
        voice, voices = request.voice, self.engine.voices
        if voice in voices:
            return voice
        # Where a model is one voice, people give its name as the voice's too.
        names_the_model = voice in (request.model, request.model.rpartition(":")[2])
        if voice.lower() in ("", DEFAULT_VOICE, *_OPENAI_VOICES) or names_the_model:
            return ""
        others = ", ".join(["alloy (its default)", *voices[:_VOICES_NAMED]])
        more = f" and {len(voices) - _VOICES_NAMED} more" if len(voices) > _VOICES_NAMED else ""
        message = f"voice is {voice[:80]!r}, and this model has: {others}{more}."
        raise HostlerError("invalid_request", message, param="voice")

    def _chunks(
        self, request: SpeechRequest, new_writer: Callable[[], "SoundWriter"]
    ) -> Generator[pb.SpeakChunk, None, None]:
        writer = None
        ignored = ["seed"] if request.seed is not None and not self.engine.takes_seed else []
        for samples in self.engine.speak(request):
            if len(samples):
                writer = writer or new_writer()
                yield pb.SpeakChunk(audio=writer.write(samples), ignored=ignored)
                ignored = []
        if writer is None:
            if any(map(str.isalnum, request.text)):
                message = "input has nothing that this voice can pronounce. Try another voice."
                raise HostlerError("invalid_request", message, param="input")
            # Clients that read an answer aloud a sentence at a time also send its "...".
            writer = new_writer()
            silence = np.zeros(int(_SILENCE_SECONDS * self.engine.sample_rate), np.float32)
            yield pb.SpeakChunk(audio=writer.write(silence))
        yield pb.SpeakChunk(audio=writer.end())
