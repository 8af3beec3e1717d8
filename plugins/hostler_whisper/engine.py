"""Whisper on faster-whisper."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from faster_whisper import WhisperModel
from faster_whisper.vad import VadOptions, get_speech_timestamps
from numpy.typing import NDArray

from hostler_sdk import (
    LoadError,
    LoadSpec,
    Segment,
    TranscriptionEngine,
    TranscriptionRequest,
    Word,
    converted,
)

# Raise this only when older conversions are wrong: it makes every user convert again.
_FORMAT_VERSION = 1
_RISING_TEMPERATURES = (0.0, 0.2, 0.4, 0.6, 0.8, 1.0)  # each is tried if the one before loops
_LONGEST_PAUSE_MS = 3000  # inside a phrase. Each longer one costs a pass of the encoder


class WhisperEngine(TranscriptionEngine):
    concurrency = 4  # so that a dictated line does not wait for an hour's recording
    times_words = True

    def __init__(self, spec: LoadSpec) -> None:
        super().__init__(spec)
        self._spec = spec
        # Without it, faster-whisper would fetch another model's.
        if not (spec.path / "tokenizer.json").is_file():
            raise LoadError(f"{spec.path} has no tokenizer.json. Download that file into it.")
        if any(spec.path.glob("*.safetensors")):
            self._model = self._load_converted()
        else:
            self._model = self._load(spec.path)
        self.placement = "GPU" if spec.settings["device"] == "cuda" else "CPU"
        self.languages = frozenset(self._model.supported_languages)
        self.translates = self._model.model.is_multilingual
        if self.placement == "GPU":
            self._prove_the_gpu()

    def _load_converted(self) -> Any:
        def convert(scratch: Path) -> Path:
            from hostler_whisper.convert import convert

            return convert(self._spec, scratch)

        return converted(
            self._spec, f"ctranslate2v{_FORMAT_VERSION}", convert, self._load, _is_whole
        )

    def _load(self, folder: Path) -> Any:
        spec = self._spec
        spec.progress("loading weights", None)
        try:
            return WhisperModel(
                str(folder),
                device=spec.settings["device"],
                compute_type=spec.settings["compute_type"],
                cpu_threads=spec.threads,
            )
        except Exception as error:  # tokenizers raises plain Exception
            kind = "CUDA error: " if spec.settings["device"] == "cuda" else ""
            raise LoadError(f"{kind}{error}") from error

    def _prove_the_gpu(self) -> None:
        """CUDA's libraries load at the first pass. Now, their failure leads on to the CPU."""
        try:
            self._model.detect_language(np.zeros(self.sample_rate, np.float32))
        except RuntimeError as error:
            if "multilingual" not in str(error):  # that one comes after the pass
                raise LoadError(f"CUDA error: {error}") from error

    def transcribe(self, request: TranscriptionRequest) -> Iterator[Segment]:
        if not (spans := self._speech_in(request.samples)):
            return
        # faster-whisper's own filter joins the speech, so one phrase may span a long silence.
        clips = [(start / self.sample_rate, end / self.sample_rate) for start, end in spans]
        speech = [request.samples[start:end] for start, end in spans]
        segments, found = self._model.transcribe(
            request.samples,
            language=request.language or self._language_of(speech),
            task="translate" if request.translate else "transcribe",
            # A prompt is text, even where it spells one of Whisper's tokens.
            initial_prompt=request.prompt.replace("<|", "< |") or None,
            temperature=request.temperature or _RISING_TEMPERATURES,
            word_timestamps=request.word_times,
            beam_size=max(1, self._spec.settings.get("beam_size", 5)),
            clip_timestamps=[moment for clip in clips for moment in clip],
        )
        frame_rate = self._model.frames_per_second
        for each in segments:
            # Whisper may name a time past the end of what it heard.
            last = next(end for _, end in clips if each.seek < round(end * frame_rate))
            words = (
                Word(word.word, min(word.start, last), min(word.end, last))
                for word in each.words or ()
            )
            yield Segment(
                each.text,
                min(each.start, last),
                min(each.end, last),
                words=tuple(words),
                language=found.language,
                logprob=each.avg_logprob,
                no_speech_probability=each.no_speech_prob,
            )

    def _speech_in(self, samples: NDArray[np.float32]) -> list[tuple[int, int]]:
        """Where it starts and ends. Whisper makes up words for the rest."""
        if not self._spec.settings.get("vad_filter", True):
            return [(0, len(samples))]
        options = VadOptions(min_silence_duration_ms=_LONGEST_PAUSE_MS)
        return [(each["start"], each["end"]) for each in get_speech_timestamps(samples, options)]

    def _language_of(self, speech: list[NDArray[np.float32]]) -> str:
        if not self._model.model.is_multilingual:
            return "en"
        return str(self._model.detect_language(np.concatenate(speech))[0])


def _is_whole(folder: Path) -> bool:
    from hostler_whisper.convert import is_whole

    return is_whole(folder)
