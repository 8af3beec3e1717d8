"""Tiny random Bark and MusicGen. transformers itself is the judge."""

import re
import wave

import numpy as np
import pytest
import torch
import transformers

from tests.support import sound_models
from tests.support.server import Server, error_of, run_cli
from tests.support.sounds import assert_same_sound, spoken

pytestmark = pytest.mark.making

TEXT = "the train is late again today."


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sound")
    sound_models.write_bark(folder / "bark")
    sound_models.write_musicgen(folder / "music")
    config = "backend: transformers-musicgen\nseconds: 1\nparameters: {model: music}"
    (folder / "jingle.yaml").write_text(config)
    with Server(folder) as server:
        yield server


def test_bark_is_the_librarys(server):
    folder = server.folder / "bark"
    voice = sound_models.bark_voice(folder)
    processor = transformers.BarkProcessor(transformers.AutoTokenizer.from_pretrained(folder))
    model = transformers.BarkModel.from_pretrained(folder)
    torch.manual_seed(3)
    expected = model.generate(**processor(TEXT, voice_preset=voice))[0].numpy()
    assert_same_sound(spoken(server, "bark", TEXT, seed=3), expected)
    assert not np.array_equal(spoken(server, "bark", TEXT), spoken(server, "bark", TEXT))
    voices = server.http.get("/v1/audio/voices", params={"model": "bark"}).text
    assert sound_models.BARK_VOICE in voices


def test_musicgen_is_the_librarys(server):
    folder = server.folder / "music"
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(TEXT, return_tensors="pt")
    model = transformers.MusicgenForConditionalGeneration.from_pretrained(folder)
    torch.manual_seed(3)
    expected = model.generate(**inputs, max_new_tokens=78)[0, 0].numpy()
    assert len(expected) == 24_000
    assert_same_sound(spoken(server, "jingle", TEXT, seed=3), expected)
    assert "speaks" in error_of(server.chat("jingle"), 400, "unsupported")["message"]


@pytest.mark.parametrize("speed", [0.25, 2])
def test_the_command_stretches_what_has_no_speed_of_its_own(server, tmp_path, speed):
    output = tmp_path / "a.wav"
    result = server.cli("say", "jingle", TEXT, "--seed", 1, "--speed", speed, "--output", output)
    assert result.returncode == 0, result.stderr
    with wave.open(str(output)) as file:
        assert file.getnframes() == pytest.approx(24_000 / speed, rel=0.1)


@pytest.mark.parametrize("model", ["bark", "jingle"])
def test_the_kit(server, model):
    arguments = "plugin", "check", "transformers", "--model", model, "--patience", 60
    result = run_cli(server.folder, *arguments)
    assert result.returncode == 0, result.stdout
    assert re.search("^ok +speak", result.stdout, re.MULTILINE)
