"""/v1/audio/speech and /v1/audio/voices."""

import base64
from typing import Annotated, Literal

import pydantic
from aiohttp import web

from hostler.auth.access import Caller, allow
from hostler.common.limits import invalid
from hostler.rest.bodies import read_body
from hostler.rest.errors import openai_error
from hostler.rest.replies import EVENT_STREAM, Event, Stream
from hostler.rest.shapes import Body, Json
from hostler.rest.state import SUPERVISOR, TRACE
from hostler_sdk import HostlerError
from hostler_sdk.shared.sound import DEFAULT_SOUND_FORMAT, DEFAULT_VOICE, SOUND_FORMATS
from hostler_sdk.v1 import backend_pb2 as pb

routes = web.RouteTableDef()
# Clients ask for voices without naming a model, so a listed one has its own: MODEL#SPEAKER.
_SPEAKER_MARK = "#"
_NO_TOKENS = {"input_tokens": 0, "output_tokens": 0, "total_tokens": 0}


class _Voice(Body):
    id: str


class _Speech(Body):
    model: str
    input: str
    voice: str | _Voice = ""
    response_format: str = ""
    speed: float | None = None
    seed: Annotated[int, pydantic.Field(ge=-1, lt=2**63)] | None = None
    stream_format: Literal["audio", "sse"] = "audio"

    def translate(self) -> tuple[pb.SpeakRequest, bool]:
        voice = self.voice if isinstance(self.voice, str) else self.voice.id
        model, _, speaker = voice.rpartition(_SPEAKER_MARK)
        message = pb.SpeakRequest(
            model=model or self.model,
            text=self.input,
            voice=speaker,
            speed=self.speed,
            seed=self.seed,
            format=self.response_format or DEFAULT_SOUND_FORMAT,
        )
        return message, self.stream_format == "sse"


@routes.post("/v1/audio/speech")
@allow(Caller.CLIENT)
async def speech(request: web.Request) -> web.StreamResponse:
    message, as_events = await read_body(request, _Speech, _Speech.translate)
    async with request.app[SUPERVISOR].run(request[TRACE], message) as replies:
        stream = Stream(
            request, EVENT_STREAM if as_events else SOUND_FORMATS[message.format].media_type
        )
        try:
            async for chunk in replies:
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


@routes.get("/v1/audio/voices")
@allow(Caller.CLIENT)
async def voices(request: web.Request) -> web.Response:
    supervisor = request.app[SUPERVISOR]
    if model := request.query.get("model"):
        entries = [await supervisor.catalog.look_up(model)]
    else:
        entries = await supervisor.listings.entries()
    listed = [
        _voice(entry.name, speaker, with_model=not model)
        for entry, offer in zip(
            entries, await supervisor.listings.capabilities(entries), strict=True
        )
        if pb.CAPABILITY_SPEAK in offer.capabilities
        for speaker in offer.voices or [DEFAULT_VOICE]
    ]
    if model and not listed:
        raise invalid("model", "does not speak. Leave it out, to list the voices of all that do.")
    # Kokoro-FastAPI's two forms. Open WebUI reads the first.
    names_only = request.query.get("legacy") == "true"
    return web.json_response({"voices": [each["id"] for each in listed] if names_only else listed})


def _voice(model: str, speaker: str, *, with_model: bool) -> Json:
    if not with_model:
        return {"id": speaker, "name": speaker}
    name = model if speaker == DEFAULT_VOICE else f"{model} ({speaker})"
    return {"id": f"{model}{_SPEAKER_MARK}{speaker}", "name": name}


def _delta(chunk: pb.SpeakChunk) -> Event:
    return Event({"type": "speech.audio.delta", "audio": base64.b64encode(chunk.audio).decode()})
