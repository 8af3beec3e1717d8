"""transcribe and say."""

import contextlib
import enum
import shutil
import struct
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING, Annotated

import typer

from hostler.cli import options
from hostler.cli.client import Client
from hostler.cli.display import printable
from hostler.cli.display import say as tell
from hostler.cli.files import format_of, progress_bar, writing
from hostler.cli.hosts import own_settings, own_supervisor, serves
from hostler.cli.user_text import checked_text, piped_text
from hostler.common.settings import SupervisorSettings
from hostler_sdk import HostlerError
from hostler_sdk.shared.sound import SOUND_FORMATS, UPLOAD_PART_BYTES

if TYPE_CHECKING:
    from hostler_sdk.v1.backend_pb2 import TranscribeChunk, TranscribeRequest

_Model = Annotated[str, typer.Argument(help="A name, a path, or a Hugging Face id.")]
_FORMAT_OF_SUFFIX = {f".{name}": name for name in SOUND_FORMATS} | {".ogg": "opus"}


class TranscriptFormat(enum.StrEnum):
    TEXT = "text"
    SRT = "srt"
    VTT = "vtt"


def transcribe(
    model: _Model,
    file: Annotated[Path, typer.Argument(help="A wav, mp3, m4a, ogg, webm or flac file.")],
    language: Annotated[str, typer.Option(help="What is spoken, such as de.")] = "",
    prompt: Annotated[str, typer.Option(help="Names and words to spell in this way.")] = "",
    translate: Annotated[bool, typer.Option("--translate", help="Write English.")] = False,
    form: Annotated[
        TranscriptFormat, typer.Option("--format", help="Plain text, or subtitles.")
    ] = TranscriptFormat.TEXT,
    yes: options.Yes = False,
    models: options.Models = None,
    cache: options.Cache = None,
    server: options.Server = None,
    api_key: options.Key = None,
    stall_timeout: options.StallTimeout = SupervisorSettings.stall_timeout,
) -> None:
    """Print what is said in a recording, pulling the model if need be."""
    from hostler.rest.openai import subtitles
    from hostler.supervisor.requests.buffers import Upload
    from hostler_sdk.v1.backend_pb2 import TranscribeRequest

    request = TranscribeRequest(
        language=checked_text(language, "--language"),
        prompt=checked_text(prompt, "--prompt"),
        translate=translate,
    )
    client, segments = Client(server, api_key), []
    with contextlib.ExitStack() as stack:
        recording = stack.enter_context(file.open("rb"))
        if serves(client, model, named=server is not None, yes=yes):
            chunks = _from_server(client, model, request, recording)
        else:
            upload = stack.enter_context(contextlib.closing(Upload()))
            while part := recording.read(UPLOAD_PART_BYTES):
                upload.add(part)
            own = stack.enter_context(
                own_supervisor(
                    model, models, own_settings(cache, stall_timeout), task="transcribe", yes=yes
                )
            )
            chunks = stack.enter_context(contextlib.closing(own.replies(request, upload)))
        show = stack.enter_context(progress_bar("transcribing"))
        for chunk in chunks:
            show(chunk.done_seconds, chunk.seconds)
            segments.append(chunk.segment)
    if not (text := subtitles.as_text(segments)):
        tell("No speech was heard.")
    writers = {TranscriptFormat.SRT: subtitles.as_srt, TranscriptFormat.VTT: subtitles.as_vtt}
    print(printable(writers[form](segments) if form in writers else f"{text}\n"), end="")


def _from_server(
    client: Client, model: str, request: "TranscribeRequest", recording: IO[bytes]
) -> Iterator["TranscribeChunk"]:
    from hostler_sdk.v1.backend_pb2 import Segment, TranscribeChunk

    path = f"/v1/audio/{'translations' if request.translate else 'transcriptions'}"
    fields = {"model": model, "language": request.language, "prompt": request.prompt}
    for event in client.lines(path, fields | {"stream": "true"}, file=recording):
        if "delta" not in event:
            return
        segment = Segment(text=event["delta"], start=event["start"], end=event["end"])
        yield TranscribeChunk(segment=segment, seconds=event["duration"], done_seconds=event["end"])
    raise HostlerError("backend_failed", "The transcript was cut off: the server went away.")


def say(
    model: _Model,
    output: Annotated[
        Path,
        typer.Option("--output", "-o", help="A file named .mp3, .wav, .opus, .aac, .flac or .pcm."),
    ],
    text: Annotated[str | None, typer.Argument(help="Without one, read it from a pipe.")] = None,
    voice: Annotated[str, typer.Option(help="A speaker, if the model has several.")] = "",
    speed: Annotated[float, typer.Option(min=0.25, max=4, help="Above 1 is faster.")] = 1.0,
    seed: Annotated[int | None, typer.Option(min=-1, max=2**62, help="To repeat a sound.")] = None,
    yes: options.Yes = False,
    models: options.Models = None,
    cache: options.Cache = None,
    server: options.Server = None,
    api_key: options.Key = None,
    stall_timeout: options.StallTimeout = SupervisorSettings.stall_timeout,
) -> None:
    """Write a text as speech to a sound file, pulling the voice if need be."""
    from hostler_sdk.v1.backend_pb2 import SpeakRequest

    form = format_of(output, _FORMAT_OF_SUFFIX)
    if text is None and not sys.stdin.isatty():
        text = piped_text()
    text = checked_text(text or "", "The text")
    if not text.strip():
        message = "The text is empty. Give one after the model's name, or on stdin."
        raise HostlerError("invalid_request", message)
    client, voice = Client(server, api_key), checked_text(voice, "--voice")
    with tempfile.TemporaryFile() as sound:
        if serves(client, model, named=server is not None, yes=yes):
            fields = {
                "input": text,
                "voice": voice,
                "speed": speed,
                "seed": seed,
                "response_format": form,
            }
            sound.writelines(client.download("/v1/audio/speech", {"model": model, **fields}))
        else:
            request = SpeakRequest(text=text, voice=voice, speed=speed, seed=seed, format=form)
            with own_supervisor(
                model, models, own_settings(cache, stall_timeout), task="speak", yes=yes
            ) as own:
                sound.writelines(chunk.audio for chunk in own.replies(request))
        if form == "wav":
            _fill_in_sizes(sound)
        sound.seek(0)
        with writing(output) as file:
            shutil.copyfileobj(sound, file)


def _fill_in_sizes(wav: IO[bytes]) -> None:
    """A streamed file's header cannot have them, and some editors go by it."""
    size = wav.tell()
    wav.seek(0)
    data = wav.read(256).find(b"data") + 8
    for offset, value in ((4, size - 8), (data - 4, size - data)):
        wav.seek(offset)
        wav.write(struct.pack("<I", value))
