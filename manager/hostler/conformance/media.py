"""Checks of pictures and sound. They test the contract, not what a model knows."""

import itertools
import math
import struct
from typing import Any

from hostler.conformance.probe import NotApplicableError, Probe, expect
from hostler.tasks.samples import hum, plain_picture
from hostler_sdk.shared.sound import SOUND_FORMATS, SPEECH_RATE
from hostler_sdk.v1 import backend_pb2 as pb

_SENTENCES = "The train left the yard at dawn. It reached the harbour before noon."
_NO_FILE = b"This is no file of any known kind." * 8
_SIGNATURES = {"wav": b"RIFF", "opus": b"OggS", "flac": b"fLaC"}


def images(probe: Probe) -> None:
    def usage(*files: bytes) -> pb.Usage:
        request = probe.request(1, "What colour is this?", chat=True)
        request.chat.messages[0].images.extend(pb.Image(data=file) for file in files)
        return probe.answer(request).finish.usage

    red, blue = (plain_picture(256, 32, colour) for colour in ((255, 0, 0), (0, 0, 255)))
    expect(
        probe.refusal(lambda: usage(_NO_FILE)) == "invalid_request",
        "A file that is no picture was not refused as invalid_request.",
        "Decode each picture before the answer starts.",
    )
    if probe.refusal(lambda: usage(red)) == "context_length_exceeded":
        raise NotApplicableError("one picture fills the context. Set context_size in a config")
    first, other = usage(red), usage(blue)
    text_tokens = usage().prompt_tokens
    expect(
        first.prompt_tokens > text_tokens,
        "A picture added nothing to the prompt.",
        "Give the model its embeddings, and count them in usage.",
    )
    expect(
        other.cached_tokens - text_tokens < (other.prompt_tokens - text_tokens) / 2,
        "One picture's cached state was used for another.",
        "Make the picture's content a part of the cache's key.",
    )


def transcribe(probe: Probe) -> None:
    chunks = probe.transcript(hum(3))
    last = chunks[-1] if chunks else pb.TranscribeChunk()
    expect(
        all(math.isclose(each, 3, abs_tol=0.2) for each in (last.seconds, last.done_seconds)),
        f"3 seconds of sound ended with {last.done_seconds:g} of {last.seconds:g} seconds done.",
        "Read `audio` from every message, and end with a chunk that has both times.",
    )
    segments = [chunk.segment for chunk in chunks if chunk.HasField("segment")]
    expect(
        all(0 <= each.start <= each.end <= last.seconds for each in segments)
        and all(one.start <= other.start for one, other in itertools.pairwise(segments)),
        "The segments' times are out of order, or outside the recording.",
        "Give them in seconds, from the start of the sound.",
    )
    expect(
        all(chunk.done_seconds >= 2 for chunk in probe.transcript(hum(3), start_seconds=2)),
        "start_seconds was ignored, so a crash would repeat a part of the transcript.",
        "Leave out the sound before it.",
    )
    expect(
        probe.refusal(lambda: probe.transcript(_NO_FILE)) == "invalid_request",
        "A file that is no recording was not refused as invalid_request.",
        "Refuse it with INVALID_ARGUMENT.",
    )


def speak(probe: Probe) -> None:
    samples = probe.speech(_SENTENCES, format="pcm")
    seconds = len(samples) / 2 / SPEECH_RATE
    expect(
        0.5 < seconds < 60 and any(samples),
        f"Two sentences gave {seconds:.1f} seconds of sound, or only silence.",
        "Yield samples from -1 to 1, at the engine's sample_rate.",
    )
    expect(
        len(probe.speech(_SENTENCES, format="pcm", speed=4)) < 0.8 * len(samples),
        "`speed` was ignored.",
        "At 2, take about half the time.",
    )
    for name in SOUND_FORMATS:
        sound = probe.speech("Yes.", format=name, voice="alloy")
        expect(
            sound and sound.startswith(_SIGNATURES.get(name, b"")),
            f"The format {name} gave no such file.",
            "Write every format that backend.proto lists.",
        )


def draw(probe: Probe) -> None:
    def chunks(**fields: Any) -> list[pb.DrawChunk]:
        request = pb.DrawRequest(prompt=_SENTENCES, width=128, height=64, steps=2, **fields)
        return probe.replies("Draw", request)

    def pictures(**fields: Any) -> list[bytes]:
        return [chunk.image for chunk in chunks(**fields) if chunk.image]

    replies = chunks(seed=1, n=2)
    files = [chunk.image for chunk in replies if chunk.image]
    expect(
        [(file[1:4], file[16:24]) for file in files] == [(b"PNG", struct.pack(">II", 128, 64))] * 2,
        "Two pictures of 128x64 were asked for, and other files came.",
        "Send each as a whole PNG, in a chunk of its own.",
    )
    expect(
        any(chunk.done_steps for chunk in replies),
        "No step was reported, so a slow picture would count as a stall.",
        "Send a chunk with done_steps after each.",
    )
    expect(
        files[0] != files[1]
        and pictures(seed=2) == pictures(seed=1, n=2, start_index=1) == files[1:],
        "The pictures do not follow from their seeds, so a crash would change or repeat one.",
        "Give each the request's seed plus its index, and begin at start_index.",
    )
    expect(
        probe.refusal(lambda: pictures(image=_NO_FILE)) in ("invalid_request", "unsupported"),
        "A file that is no picture was not refused for an edit.",
        "Refuse it with INVALID_ARGUMENT.",
    )
