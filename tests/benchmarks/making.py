"""Pictures and sound beside the bare libraries, and each plan's memory beside its peak.

python -m tests.benchmarks.making
"""

import argparse
import json
import re
import tempfile
from pathlib import Path
from random import Random

import torch
import transformers

from tests.benchmarks import texts
from tests.benchmarks.media import race
from tests.support import pipelines, sound_models
from tests.support.server import Server, run_cli
from tests.support.sounds import spoken

PROMPT = "a red kite over the harbour."


def diffusers(server, folder):
    (pipeline := pipelines.full_sized()).save_pretrained(folder)
    pipeline.set_progress_bar_config(disable=True)
    body = {"model": folder.name, "prompt": PROMPT, "steps": 2}
    return (
        lambda _: server.http.post("/v1/images/generations", json=body).raise_for_status(),
        lambda _: pipeline(PROMPT, num_inference_steps=2),
    )


def kokoro(server, folder):
    from kokoro_onnx import Kokoro

    archive, text = sound_models.write_kokoro(folder), texts.handbook(Random(0), 100)
    library = Kokoro(str(folder / "onnx/model.onnx"), str(archive))
    return lambda _: spoken(server, folder.name, text), lambda _: library.create(text, "af_heart")


def bark(server, folder):
    sound_models.write_bark(folder, width=768, layers=12, tokens=20)
    model = transformers.BarkModel.from_pretrained(folder)
    processor = transformers.BarkProcessor(transformers.AutoTokenizer.from_pretrained(folder))
    inputs = processor(PROMPT, voice_preset=sound_models.bark_voice(folder))
    return _with_one_seed(server, folder, lambda: model.generate(**inputs))


def musicgen(server, folder):
    sound_models.write_musicgen(folder, width=1024, layers=24)
    folder.with_suffix(".yaml").write_text("seconds: 2")
    model = transformers.MusicgenForConditionalGeneration.from_pretrained(folder)
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(PROMPT, return_tensors="pt")
    return _with_one_seed(server, folder, lambda: model.generate(**inputs, max_new_tokens=153))


def _with_one_seed(server, folder, generate):
    def bare(number):
        torch.manual_seed(number)
        generate()

    return lambda number: spoken(server, folder.name, PROMPT, seed=number), bare


def print_memory(server, name):
    plan = json.loads(run_cli(server.folder, "doctor", name, "--json").stdout)
    status = Path(f"/proc/{server.status(name)['pid']}/status").read_text()
    peak = int(re.search(r"VmHWM:\s*(\d+)", status)[1]) >> 10
    print(f"Estimate {plan['attempts'][0]['ram_bytes'] >> 20} MiB, peak {peak} MiB", flush=True)


def main():
    works = {each.__name__: each for each in (diffusers, kokoro, bark, musicgen)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=works, default=works)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    for name in options.only:
        with tempfile.TemporaryDirectory() as scratch, Server(Path(scratch)) as server:
            race(name, *works[name](server, Path(scratch, name)), options.rounds)
            print_memory(server, name)


if __name__ == "__main__":
    main()
