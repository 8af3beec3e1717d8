"""/v1/audio/speech."""

import base64
from typing import Literal

from aiohttp import web

from hostler.access import Caller, allow
from hostler.rest.bodies import read_body
from hostler.rest.errors import openai_error
from hostler.rest.keys import SUPERVISOR, TRACE
from hostler.rest.replies import EVENT_STREAM, Event, Stream
from hostler.rest.shapes import Body
from hostler_sdk import HostlerError
from hostler_sdk._shared.sound import DEFAULT_SOUND_FORMAT, SOUND_FORMATS
from hostler_sdk.v1 import backend_pb2 as pb

routes = web.RouteTableDef()
_NO_TOKENS = {"input_tokens": 0, "output_tokens": 0, "total_tokens": 0}


class _Voice(Body):
    id: str


class _Speech(Body):
    model: str
    input: str
    voice: str | _Voice = ""
    response_format: str = ""
    speed: float | None = None
    stream_format: Literal["audio", "sse"] = "audio"

    def translate(self) -> tuple[pb.SpeakRequest, bool]:
        message = pb.SpeakRequest(
            model=self.model,
            text=self.input,
            voice=self.voice if isinstance(self.voice, str) else self.voice.id,
            speed=self.speed,
            format=self.response_format or DEFAULT_SOUND_FORMAT,
        )
        return message, self.stream_format == "sse"


@routes.post("/v1/audio/speech")
@allow(Caller.CLIENT)
async def speech(request: web.Request) -> web.StreamResponse:
    message, as_events = await read_body(request, _Speech, _Speech.translate)
    async with request.app[SUPERVISOR].run(request[TRACE], message) as work:
        stream = Stream(
            request, EVENT_STREAM if as_events else SOUND_FORMATS[message.format].media_type
        )
        try:
            async for chunk in work:
                await (stream.send([_delta(chunk)]) if as_events else stream.write(chunk.audio))
        except HostlerError as error:
            if not stream.started:
                raise
            if not as_events:  # a sound file has no place for an error, and must not seem whole
                stream.abort()
            await stream.send([Event(openai_error(error))])
        else:
            await stream.send(
                [Event({"type": "speech.audio.done", "usage": _NO_TOKENS})] * as_events
            )
        return stream.response


def _delta(chunk: pb.SpeakChunk) -> Event:
    return Event({"type": "speech.audio.delta", "audio": base64.b64encode(chunk.audio).decode()})
