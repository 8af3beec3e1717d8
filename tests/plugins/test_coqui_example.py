"""The example plugin, installed outside the checkout, with its engine in a private environment."""

import re
import shutil

import numpy as np
import pytest

from tests.support.programs import ROOT, pip_install, run
from tests.support.server import run_cli
from tests.support.sounds import assert_same_sound, spoken

pytestmark = [pytest.mark.making, pytest.mark.timeout(900)]

TEXT = "The train is late again today."
# It writes a tiny random VITS, and what Coqui itself says with that.
WRITE = f"""
import sys, numpy, torch
from TTS.tts.configs.vits_config import VitsConfig
from TTS.tts.models.vits import Vits, VitsArgs
from TTS.utils.synthesizer import Synthesizer
folder = sys.argv[1]
torch.manual_seed(0)
shape = VitsArgs(hidden_channels=32, upsample_initial_channel_decoder=32, init_discriminator=False)
config = VitsConfig(model_args=shape, text_cleaner="english_cleaners")
config.audio.sample_rate = 24000
model = Vits.init_from_config(config)
last = model.waveform_decoder.conv_post.weight.data
last *= 30  # or it would be too quiet for 16 bits
model.config.save_json(folder + "/config.json")
torch.save(dict(model=model.state_dict()), folder + "/model.pth")
synthesizer = Synthesizer(tts_checkpoint=folder + "/model.pth", tts_config_path=folder + "/config.json")
torch.manual_seed(3)
numpy.array(synthesizer.tts({TEXT!r}), numpy.float32).tofile(folder + "/said")
"""


@pytest.fixture
def outside(tmp_path):
    source = shutil.copytree(ROOT / "examples/coqui", tmp_path / ".source")
    yield {"PYTHONPATH": [pip_install(source, tmp_path / ".site")]}
    shutil.rmtree(tmp_path / ".backends")  # it takes gigabytes


def test_it_speaks_as_coqui_does_and_passes_the_kit(outside, start, tmp_path):
    installed = run_cli(tmp_path, "backends", "install", "coqui", timeout=800, **outside)
    assert installed.returncode == 0, installed.stderr[-3000:]
    (python,) = tmp_path.glob(".backends/.environments/coqui@*/bin/python")
    (folder := tmp_path / "vits").mkdir()
    run(python, "-c", WRITE, folder)
    (tmp_path / "trusted.yaml").write_text("allow_pickle: true\nparameters: {model: vits}")

    server = start(**outside)
    assert "allow_pickle" in server.admin("load", "vits").text
    expected = np.fromfile(folder / "said", np.float32)
    assert_same_sound(spoken(server, "trusted", TEXT, seed=3), expected)
    arguments = "plugin", "check", "coqui", "--model", "trusted", "--patience", 60
    result = run_cli(tmp_path, *arguments, **outside)
    assert result.returncode == 0, result.stdout
    assert re.search("^ok +speak", result.stdout, re.MULTILINE)
