"""Speech with Bark, and music with MusicGen."""

import secrets
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import AutoModelForTextToWaveform, AutoTokenizer, PreTrainedModel

from hostler_sdk import (
    HostlerError,
    LoadError,
    LoadSpec,
    SpeechEngine,
    SpeechRequest,
    spoken_sentences,
)
from hostler_transformers import USUAL_MUSIC_SECONDS
from hostler_transformers.loading import load_model, placement_of

Samples = NDArray[np.float32]
_PARTS_OF_A_VOICE = ("semantic_prompt", "coarse_prompt", "fine_prompt")
_USUAL_VOICE = "v2/en_speaker_6"
# Bark says about 13 seconds at once, and drops the rest of a longer text.
_LONGEST_SENTENCE, _BARK_TOKENS = 180, 256
_LONGEST_SECONDS = 30  # MusicGen was trained on no more
_LONGEST_DESCRIPTION = 512  # tokens


def open_sound_engine(spec: LoadSpec) -> SpeechEngine:
    model = load_model(spec, AutoModelForTextToWaveform)
    return (Bark if model.config.model_type == "bark" else MusicGen)(spec, model)


class _SoundEngine(SpeechEngine):
    speeds = (1, 1)
    takes_seed = True

    def __init__(self, spec: LoadSpec, model: Any) -> None:
        super().__init__(spec)
        self._model, self.placement = model, placement_of(model)
        self._tokenizer = AutoTokenizer.from_pretrained(
            spec.path,
            local_files_only=True,
            trust_remote_code=spec.settings.get("trust_remote_code", False),
        )
        self._progress: Callable[[], None] = lambda: None
        # One piece of sound can take minutes, in which each pass is a sign of life.
        for part in model.modules():
            if isinstance(part, PreTrainedModel):
                part.register_forward_pre_hook(lambda *_: self._progress())

    def _begin(self, request: SpeechRequest) -> None:
        self._progress = request.progress
        torch.manual_seed(secrets.randbits(63) if request.seed is None else request.seed)

    def _generate(self, inputs: Any, **options: Any) -> Samples:
        sound = self._model.generate(**inputs.to(self._model.device), **options)[0].float()
        mono: Samples = sound.reshape(-1, sound.shape[-1]).mean(0).cpu().numpy()
        return mono


class Bark(_SoundEngine):
    def __init__(self, spec: LoadSpec, model: Any) -> None:
        super().__init__(spec, model)
        self.sample_rate = model.generation_config.sample_rate
        self._folder = spec.path / "speaker_embeddings"
        suffix = f"_{_PARTS_OF_A_VOICE[0]}.npy"
        files = (file.relative_to(self._folder) for file in self._folder.rglob(f"*{suffix}"))
        names = [str(file).removesuffix(suffix) for file in files]
        default = spec.settings.get("voice", _USUAL_VOICE)
        if "voice" in spec.settings and default not in names:
            raise LoadError(f"it has no voice {default!r} in {self._folder}. Fix voice.")
        self.voices = tuple(sorted(names, key=lambda name: (name != default, name)))

    def speak(self, request: SpeechRequest) -> Iterator[Samples]:
        self._begin(request)
        voice = request.voice or next(iter(self.voices), "")
        history = {part: self._read(f"{voice}_{part}.npy") for part in _PARTS_OF_A_VOICE if voice}
        for sentence in spoken_sentences(request.text, _LONGEST_SENTENCE):
            inputs = self._tokenizer(
                sentence,
                return_tensors="pt",
                padding="max_length",
                max_length=_BARK_TOKENS,
                truncation=True,
                add_special_tokens=False,
                return_token_type_ids=False,
            )
            yield self._generate(inputs, history_prompt=history or None)

    def _read(self, name: str) -> torch.Tensor:
        codes = np.load(Path(self._folder, name), allow_pickle=False)
        return torch.from_numpy(codes).to(self._model.device)


class MusicGen(_SoundEngine):
    """Its text describes the music."""

    def __init__(self, spec: LoadSpec, model: Any) -> None:
        super().__init__(spec, model)
        codec = model.config.audio_encoder
        self.sample_rate = codec.sampling_rate
        seconds = spec.settings.get("seconds", USUAL_MUSIC_SECONDS)
        if not 1 <= seconds <= _LONGEST_SECONDS:
            raise LoadError(f"seconds is {seconds}. Set it from 1 to {_LONGEST_SECONDS}.")
        # Each codebook starts a step after the one before.
        self._steps = int(seconds * codec.frame_rate) + model.decoder.num_codebooks - 1

    def speak(self, request: SpeechRequest) -> Iterator[Samples]:
        inputs = self._tokenizer(request.text, return_tensors="pt", return_token_type_ids=False)
        if (length := inputs.input_ids.shape[1]) > _LONGEST_DESCRIPTION:
            message = f"input has {length} tokens. Describe the music in {_LONGEST_DESCRIPTION}."
            raise HostlerError("context_length_exceeded", message, param="input")
        self._begin(request)
        yield self._generate(inputs, max_new_tokens=self._steps)
