"""/v1/audio/transcriptions and /v1/audio/translations."""

import contextlib
import math
import zlib
from collections.abc import Iterator
from typing import Any, Literal

import pydantic
from aiohttp import web

from hostler.auth.access import Caller, allow
from hostler.common.limits import MAX_UPLOAD_BYTES, invalid
from hostler.rest.answers import next_reply
from hostler.rest.bodies import checked
from hostler.rest.errors import openai_error
from hostler.rest.forms import read_form
from hostler.rest.openai.subtitles import as_srt, as_text, as_vtt
from hostler.rest.replies import EVENT_STREAM, Event, Stream, reply_of_any_size
from hostler.rest.shapes import Body, Json
from hostler.rest.state import SUPERVISOR, TRACE
from hostler.supervisor.requests.buffers import ReplyQueue, Upload
from hostler_sdk import HostlerError
from hostler_sdk.v1 import backend_pb2 as pb

routes = web.RouteTableDef()
_MANY_SEGMENTS = 50  # a reply with more is a large one


class _Form(Body):
    model_config = pydantic.ConfigDict(strict=False)  # a form's values are all strings

    model: str
    language: str = ""
    prompt: str = ""
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    temperature: float = 0
    timestamp_granularities: list[Literal["word", "segment"]] = []
    stream: bool = False
    chunking_strategy: Any = None  # a long recording is always cut at its pauses

    @property
    def times_words(self) -> bool:
        return "word" in self.timestamp_granularities

    def request(self, translate: bool) -> pb.TranscribeRequest:
        if self.times_words and (self.response_format != "verbose_json" or self.stream):
            problem = "needs response_format to be verbose_json, and no stream."
            raise invalid("timestamp_granularities", problem)
        if self.stream and self.response_format not in ("json", "text"):
            raise invalid("stream", "needs response_format to be json or text.")
        return pb.TranscribeRequest(
            model=self.model,
            language="" if self.language == "auto" else self.language,
            prompt=self.prompt,
            translate=translate,
            temperature=self.temperature,
            word_times=self.times_words,
        )


@routes.post("/v1/audio/transcriptions")
@routes.post("/v1/audio/translations")
@allow(Caller.CLIENT)
async def transcribe(request: web.Request) -> web.StreamResponse:
    with contextlib.closing(Upload()) as upload:
        fields = await read_form(
            request, {"file": upload}, MAX_UPLOAD_BYTES, ["timestamp_granularities"]
        )
        form = checked(request, _Form, fields)
        message = form.request(translate=request.path.endswith("translations"))
        async with request.app[SUPERVISOR].run(request[TRACE], message, upload=upload) as replies:
            if form.stream:
                return await _send_events(request, replies)
            chunks = [chunk async for chunk in replies]
    segments = [chunk.segment for chunk in chunks if chunk.HasField("segment")]
    if form.response_format == "text":
        return web.Response(text=f"{as_text(segments)}\n")
    if form.response_format == "srt":
        return web.Response(text=as_srt(segments))
    if form.response_format == "vtt":
        return web.Response(text=as_vtt(segments), content_type="text/vtt")
    last = chunks[-1] if chunks else pb.TranscribeChunk()
    usage = {"type": "duration", "seconds": math.ceil(last.seconds)}
    whole: Json = {"text": as_text(segments), "usage": usage}
    if form.response_format == "verbose_json":
        whole |= _details(message, last, segments)
    return await reply_of_any_size(request, whole, large=len(segments) > _MANY_SEGMENTS)


def _details(
    request: pb.TranscribeRequest, last: pb.TranscribeChunk, segments: list[pb.Segment]
) -> Json:
    details: Json = {
        "task": "translate" if request.translate else "transcribe",
        "language": last.language,
        "duration": last.seconds,
        "segments": (_segment(number, each, request) for number, each in enumerate(segments)),
    }
    if request.word_times:
        details["words"] = (
            {"word": word.text.strip(), "start": word.start, "end": word.end}
            for each in segments
            for word in each.words
        )
    return details


def _segment(number: int, segment: pb.Segment, request: pb.TranscribeRequest) -> Json:
    utf8 = segment.text.encode()
    return {
        "id": number,
        "seek": round(100 * segment.start),
        "start": segment.start,
        "end": segment.end,
        "text": segment.text,
        "tokens": [],
        "temperature": request.temperature,
        "avg_logprob": segment.logprob,
        "compression_ratio": len(utf8) / len(zlib.compress(utf8)),
        "no_speech_prob": segment.no_speech_probability,
    }


async def _send_events(request: web.Request, replies: ReplyQueue) -> web.StreamResponse:
    stream, chunk = Stream(request, EVENT_STREAM), pb.TranscribeChunk()
    texts: list[str] = []

    def keep_alive() -> Iterator[Event]:
        yield _delta("", chunk)

    try:
        while (following := await next_reply(replies, stream, keep_alive)) is not None:
            chunk = following
            text = chunk.segment.text if texts else chunk.segment.text.lstrip()
            texts += filter(None, [text])
            await stream.send([_delta(text, chunk)])
    except HostlerError as error:
        if not stream.started:
            raise
        await stream.send([Event(openai_error(error))])
    else:
        await stream.send([Event({"type": "transcript.text.done", "text": "".join(texts)})])
    return stream.response


def _delta(text: str, chunk: pb.TranscribeChunk) -> Event:
    """With the times, which OpenAI's events lack. One with no text only shows progress."""
    start = chunk.segment.start if text else chunk.done_seconds
    times = {"start": start, "end": chunk.done_seconds, "duration": chunk.seconds}
    return Event({"type": "transcript.text.delta", "delta": text, **times})
