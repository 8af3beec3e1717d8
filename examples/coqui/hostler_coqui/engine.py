"""The engine. It runs in the private environment, which has Coqui and a copy of the SDK."""

import secrets
from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from TTS.utils.synthesizer import Synthesizer

from hostler_coqui import weights_in
from hostler_sdk import LoadError, LoadSpec, SpeechEngine, SpeechRequest, spoken_sentences

_LONGEST_SENTENCE = 250  # characters


class CoquiEngine(SpeechEngine):
    speeds = (1, 1)  # the runtime stretches the sound for any other
    takes_seed = True

    def __init__(self, spec: LoadSpec) -> None:
        super().__init__(spec)
        spec.progress("loading weights", None)
        torch.set_num_threads(spec.threads)
        self._synthesizer = Synthesizer(
            tts_checkpoint=str(weights_in(spec.path)),
            tts_config_path=str(spec.path / "config.json"),
        )
        self._language = spec.settings.get("language")
        self.sample_rate = self._synthesizer.output_sample_rate
        speakers = getattr(self._synthesizer.tts_model.speaker_manager, "speaker_names", [])
        default = spec.settings.get("voice")
        if default and default not in speakers:
            raise LoadError(f"it has no voice {default!r}. Choose from: {', '.join(speakers)}")
        self.voices = tuple(sorted(speakers, key=lambda name: name != default))

    def speak(self, request: SpeechRequest) -> Iterator[NDArray[np.float32]]:
        torch.manual_seed(secrets.randbits(63) if request.seed is None else request.seed)
        speaker = request.voice or next(iter(self.voices), None)
        for sentence in spoken_sentences(request.text, _LONGEST_SENTENCE):
            samples = self._synthesizer.tts(
                sentence, speaker, self._language, split_sentences=False
            )
            yield np.asarray(samples, np.float32)
