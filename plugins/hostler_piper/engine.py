"""A Piper voice on ONNX Runtime."""

import json
from collections.abc import Iterator

import numpy as np
import onnxruntime
from numpy.typing import NDArray
from piper import PiperConfig, PiperVoice, SynthesisConfig

from hostler_piper import config_of, speakers_in
from hostler_sdk import LoadError, LoadSpec, SpeechEngine, SpeechRequest, spoken_lines

# A pass takes memory with the square of its length, and some text never ends a sentence.
_MAX_PHONEMES = 400
_PAUSE_SECONDS = 0.3


class PiperEngine(SpeechEngine):
    concurrency = 4

    def __init__(self, spec: LoadSpec) -> None:
        super().__init__(spec)
        spec.progress("loading the voice", None)
        try:
            config = PiperConfig.from_dict(json.loads(config_of(spec.path).read_bytes()))
        except (ValueError, LookupError, TypeError) as error:
            message = f"cannot read {config_of(spec.path)}: {error!r}. Download that file again."
            raise LoadError(message) from None
        if config.phoneme_type == "pinyin":
            raise LoadError("Piper would download a model to read pinyin. Use an eSpeak voice.")
        # PiperVoice.load would take every core, whatever the config and the cgroup allow.
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = spec.threads
        try:
            session = onnxruntime.InferenceSession(
                str(spec.path), options, ["CPUExecutionProvider"]
            )
        except Exception as error:  # its errors share no other class
            raise LoadError(f"cannot read {spec.path}: {error} Download it again.") from None
        self._voice = PiperVoice(session=session, config=config)
        self.sample_rate = config.sample_rate
        self.voices = speakers_in(spec.path)
        self._voice.phonemize("a")  # a language that is missing fails the load, and no request

    def speak(self, request: SpeechRequest) -> Iterator[NDArray[np.float32]]:
        voice = self._voice
        settings = SynthesisConfig(
            speaker_id=voice.config.speaker_id_map.get(request.voice),
            length_scale=voice.config.length_scale / request.speed,
        )
        pause = np.zeros(int(_PAUSE_SECONDS * self.sample_rate / request.speed), np.float32)
        lines = list(spoken_lines(request.text))
        if not lines:
            yield pause
        for number, line in enumerate(lines):
            if number:
                yield pause
            yield from self._say(line, settings)

    def _say(self, line: str, settings: SynthesisConfig) -> Iterator[NDArray[np.float32]]:
        voice = self._voice
        # Piper takes [[this]] for phonemes.
        for sentence in voice.phonemize(line.replace("[", "(").replace("]", ")")):
            for phonemes in breaths(sentence):
                sound = voice.phoneme_ids_to_audio(voice.phonemes_to_ids(phonemes), settings)
                samples = np.asarray(sound, np.float32).reshape(-1)
                yield samples / max(float(np.abs(samples).max()), 0.01)  # voices differ in loudness


def breaths(phonemes: list[str]) -> Iterator[list[str]]:
    """A sentence in parts that one pass can take, cut at a comma or else between words."""
    while len(phonemes) > _MAX_PHONEMES:
        later = range(_MAX_PHONEMES // 2, _MAX_PHONEMES)
        cut = 1 + max(later, key=lambda at: (phonemes[at] == ",", phonemes[at] == " ", at))
        yield phonemes[:cut]
        phonemes = phonemes[cut:]
    if "".join(phonemes).strip():
        yield phonemes
