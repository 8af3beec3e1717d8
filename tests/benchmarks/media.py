"""Transcription and speech beside the bare libraries, and a picture beside llama-server.

python -m tests.benchmarks.media --llama-server PATH
"""

import argparse
import io
import os
import statistics
import sys
import tempfile
import time
import wave
from pathlib import Path
from random import Random

import httpx2
import psutil

from hostler.catalog.downloads.store import Store
from tests.benchmarks import servers, texts
from tests.support import models
from tests.support.pictures import chat_part, drawn, saved, text_part
from tests.support.server import Server, run_cli

THREADS = len(os.sched_getaffinity(0))


def seconds_for(work):
    time.sleep(0.5)  # compute threads spin for a moment after their last step
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def race(name, ours, theirs, rounds):
    """Each takes the round's number. Round 0 only warms up."""
    pairs = [
        (seconds_for(lambda n=n: ours(n)), seconds_for(lambda n=n: theirs(n)))
        for n in range(rounds + 1)
    ][1:]
    own, other = (statistics.median(column) for column in zip(*pairs, strict=True))
    ratios = sorted(a / b for a, b in pairs)
    print(
        f"| {name} | {own:.2f} s | {other:.2f} s | {statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f}) |",
        flush=True,
    )


def speech(server, text):
    reply = server.http.post(
        "/v1/audio/speech", json={"model": models.VOICE, "input": text, "response_format": "pcm"}
    )
    return reply.raise_for_status().content


def transcribe(server, sound):
    fields = {"data": {"model": models.WHISPER}, "files": {"file": ("a.wav", sound)}}
    server.http.post("/v1/audio/transcriptions", **fields, timeout=None).raise_for_status()


def as_wav(samples):
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, 24_000, 0, "NONE", ""))
        writer.writeframes(samples)
    return file.getvalue()


def race_sound(server, rounds):
    from faster_whisper import WhisperModel
    from piper import PiperVoice

    text = texts.handbook(Random(0), 150)
    voice = PiperVoice.load(Store(server.folder).path_of(models.VOICE))
    race(
        "Saying 150 words",
        lambda _: speech(server, text),
        lambda _: list(voice.synthesize(text)),
        rounds,
    )

    samples = speech(server, text)
    transcribe(server, sound := as_wav(samples))
    (folder,) = server.folder.glob(".cache/*/whisper/ctranslate2*")
    whisper = WhisperModel(str(folder), "cpu", compute_type="int8", cpu_threads=THREADS)

    def bare(_):
        list(whisper.transcribe(io.BytesIO(sound), vad_filter=True)[0])

    race(
        f"Transcribing {len(samples) // 48_000} s",
        lambda _: transcribe(server, sound),
        bare,
        rounds,
    )
    supervisor = psutil.Process(server.process.pid)
    for times in (1, 10):
        recording = as_wav(
            b"".join(speech(server, texts.handbook(Random(n), 150)) for n in range(times))
        )
        seconds = seconds_for(lambda recording=recording: transcribe(server, recording))
        memory = supervisor.memory_info().rss / 2**20
        print(
            f"{len(recording) // 48_000} s of sound: {seconds:.1f} s; supervisor {memory:.0f} MiB",
            file=sys.stderr,
        )


def race_picture(server, binary, rounds):
    server.admin("load", models.VISION).raise_for_status()
    (weights,), (projector,) = (
        server.folder.glob(f".cache/*/llama-cpp/{each}") for each in ("q8_0-*", "mmproj*")
    )

    def ask(url, number):
        picture = saved(drawn((20 * number, 0, 255), size=(1280, 720)), "JPEG")
        message = {"role": "user", "content": [chat_part(picture), text_part("What is this?")]}
        body = {"model": models.VISION, "messages": [message], "max_tokens": 1}
        httpx2.post(
            f"{url}/v1/chat/completions", json=body, timeout=None, trust_env=False
        ).raise_for_status()

    with servers.llama_server(binary, ["--mmproj", str(projector)], weights, cold=False) as peer:
        race(
            "A new picture's first token",
            lambda n: ask(server.url, n),
            lambda n: ask(peer.url, n),
            rounds,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-server", type=Path, help="its binary")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for name in (models.VOICE, models.WHISPER, models.VISION):
            run_cli(Path(scratch), "pull", name).check_returncode()
        print("| Work | hostler | Peer | Time, as a share of the peer's |\n|---|---|---|---|")
        with Server(Path(scratch)) as server:
            race_sound(server, options.rounds)
            if options.llama_server:
                race_picture(server, options.llama_server, options.rounds)


if __name__ == "__main__":
    main()
