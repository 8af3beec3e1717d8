"""Kokoro's real weights with random voices. kokoro-onnx itself is the judge."""

import re

import pytest
from kokoro_onnx import Kokoro

from hostler_sdk import Client
from hostler_sdk.v1 import backend_pb2 as pb
from tests.support import sound_models
from tests.support.hub import Hub
from tests.support.server import Server, error_of, run_cli
from tests.support.sounds import assert_same_sound, spoken

pytestmark = pytest.mark.media

TEXT = "The train is late again today."


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kokoro")
    sound_models.write_kokoro(folder / "voice")
    (folder / "kokoro-v1.0.onnx").symlink_to(folder / "voice/onnx/model.onnx")
    with Server(folder) as server:
        yield server


@pytest.mark.parametrize(
    ("model", "voice", "language", "speed"),
    [("voice", "af_heart", "en-us", 1), ("kokoro-v1.0", "bm_george", "en-gb", 1.5)],
)
def test_the_sound_is_the_librarys(server, model, voice, language, speed):
    files = (str(server.folder / name) for name in ("kokoro-v1.0.onnx", "voices-v1.0.bin"))
    expected, _ = Kokoro(*files).create(TEXT, voice, speed, language)
    assert_same_sound(spoken(server, model, TEXT, voice=voice, speed=speed), expected)


def test_it_streams_by_sentence(server):
    with Client(server.grpc_address) as client:
        request = pb.SpeakRequest(model="voice", text=f"{TEXT} ... {TEXT}", format="pcm")
        lengths = [len(chunk.audio) for chunk in client.speak(request)]
    assert sum(length > 24_000 for length in lengths) == 2


def test_it_lists_its_voices(server):
    listed = server.http.get("/v1/audio/voices", params={"model": "voice", "legacy": "true"})
    assert listed.json()["voices"] == list(sound_models.VOICES)
    body = {"model": "voice", "input": TEXT, "voice": "nobody"}
    reply = server.http.post("/v1/audio/speech", json=body)
    assert "bm_george" in error_of(reply, 400, "invalid_request")["message"]


def test_the_command_pulls_it_by_its_short_name(server, tmp_path):
    (hub := Hub()).publish(sound_models.KOKORO, server.folder / "voice")
    arguments = "say", "kokoro", TEXT, "--output", tmp_path / "a.wav"
    result = run_cli(tmp_path, *arguments, HF_ENDPOINT=hub.url, HF_HOME=tmp_path / ".hf")
    hub.shutdown()
    assert result.returncode == 0, result.stderr
    assert (tmp_path / "a.wav").stat().st_size > 24_000


def test_the_kit(server):
    arguments = "plugin", "check", "kokoro", "--model", "voice", "--patience", 60
    result = run_cli(server.folder, *arguments)
    assert result.returncode == 0, result.stdout
    assert re.search("^ok +speak", result.stdout, re.MULTILINE)
