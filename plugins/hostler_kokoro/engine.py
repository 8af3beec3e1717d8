"""Kokoro on ONNX Runtime, by way of kokoro-onnx."""

import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from kokoro_onnx import Kokoro
from numpy.typing import NDArray

from hostler_kokoro import graph_of, voice_files, voices_of
from hostler_sdk import LoadError, LoadSpec, SpeechEngine, SpeechRequest, spoken_sentences

# A voice's first letter gives its language. These are eSpeak's names.
_LANGUAGES = {"b": "en-gb", "e": "es", "f": "fr-fr", "h": "hi", "i": "it", "p": "pt-br"}
_LANGUAGE_SWITCH = re.compile(r"\([a-z]{2,3}(-[a-z]+)?\)")  # as eSpeak marks a foreign word
_STYLE_WIDTH = 256
_LONGEST_PASSAGE = 350  # characters; a pass takes memory with the square of its length
_PAUSE_SECONDS = 0.25  # the library trims the silence around a passage


class KokoroEngine(SpeechEngine):
    concurrency = 4
    sample_rate = 24000
    speeds = (0.5, 2)

    def __init__(self, spec: LoadSpec) -> None:
        super().__init__(spec)
        spec.progress("loading weights", None)
        default = spec.settings["voice"]
        self.voices = (default, *(name for name in voices_of(spec.path) if name != default))
        # The library's own session would take every core, whatever the config and the cgroup allow.
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = spec.threads
        graph = graph_of(spec.path)
        try:
            session = onnxruntime.InferenceSession(str(graph), options, ["CPUExecutionProvider"])
            self._styles = _styles_of(spec.path)
        except Exception as error:  # ONNX Runtime's errors share no other class
            raise LoadError(f"cannot read {spec.path}: {error} Download it again.") from None
        with tempfile.TemporaryDirectory() as scratch:  # it wants an archive, and gets each style
            np.savez(archive := Path(scratch, "voices.npz"))
            self._kokoro = Kokoro.from_session(session, str(archive))

    def speak(self, request: SpeechRequest) -> Iterator[NDArray[np.float32]]:
        voice = request.voice or self.voices[0]
        language = _LANGUAGES.get(voice[0], "en-us")
        pause = np.zeros(int(_PAUSE_SECONDS * self.sample_rate / request.speed), np.float32)
        said = 0
        for passage in _passages(request.text):
            phonemes = self._kokoro.tokenizer.phonemize(passage, language)
            phonemes = _LANGUAGE_SWITCH.sub("", phonemes)
            if not any(map(str.isalpha, phonemes)):
                continue
            if said:
                yield pause
            said += 1
            samples, _ = self._kokoro.create(
                phonemes, self._styles[voice], request.speed, is_phonemes=True
            )
            yield samples.reshape(-1)


def _passages(text: str) -> Iterator[str]:
    """The first sentence alone, so that sound begins soon. Later ones go together, since each pass
    also computes a silence at its ends. They grow slowly, so that the listener never waits.
    """
    passage, said = "", 0
    for sentence in spoken_sentences(text, _LONGEST_PASSAGE):
        if passage and len(passage) + len(sentence) > min(3 * said, _LONGEST_PASSAGE):
            yield passage
            passage, said = "", said + len(passage)
        passage = f"{passage} {sentence}".lstrip()
    yield passage


def _styles_of(model: Path) -> dict[str, Any]:
    """A voice has a style for each length of sentence."""
    if not model.is_dir():
        return dict(np.load(voice_files(model)[-1], allow_pickle=False))
    return {
        file.stem: np.fromfile(file, np.float32).reshape(-1, 1, _STYLE_WIDTH)
        for file in voice_files(model)
    }
