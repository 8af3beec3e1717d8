"""Engines that hear and speak. The runtime reads and writes the sound files with PyAV.

So a backend with one of these engines must have `av` among its requirements.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from hostler_sdk._engine import Engine

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    Samples = NDArray[np.float32]  # mono, from -1 to 1


@dataclass(frozen=True, kw_only=True)
class TranscriptionRequest:
    samples: Samples  # at the engine's `sample_rate`
    language: str  # an ISO 639-1 code, or empty if it is for the engine to find out
    prompt: str  # what was said before, or words to spell in this way
    translate: bool
    temperature: float
    word_times: bool


@dataclass(frozen=True)
class Word:
    text: str
    start: float
    end: float


@dataclass(frozen=True)
class Segment:
    """A phrase. Times are seconds from the start of the request's samples."""

    text: str  # with the space that parts it from the phrase before, if the language has one
    start: float
    end: float
    words: tuple[Word, ...] = ()
    language: str = ""
    logprob: float = 0.0
    no_speech_probability: float = 0.0


class TranscriptionEngine(Engine, ABC):
    """Turns speech into text.

    The runtime decodes the file, cuts a long recording at its pauses into pieces of a few minutes,
    and adds limits, progress, cancellation and resuming after a crash.
    """

    sample_rate: int = 16000
    languages: frozenset[str] = frozenset()  # a request for another is refused; empty takes any
    translates: bool = False
    times_words: bool = False

    @abstractmethod
    def transcribe(self, request: TranscriptionRequest) -> Iterator[Segment]:
        """Yield each phrase once it is known. The generator is closed when no more is wanted."""


@dataclass(frozen=True, kw_only=True)
class SpeechRequest:
    text: str
    voice: str  # one of the engine's `voices`, or empty for its default
    speed: float  # 2 is twice as fast
    seed: int | None = None
    # For long work between two yields. It shows life, and raises once the client has left.
    progress: Callable[[], None] = lambda: None


class SpeechEngine(Engine, ABC):
    """Turns text into speech. The runtime adds resampling, the file formats and cancellation."""

    sample_rate: int
    # The default first. `ModelFacts.metadata["voices"]` lists them while the model is not loaded.
    voices: tuple[str, ...] = ()
    speeds: tuple[float, float] = (0.25, 4)  # beyond these, the runtime stretches the sound
    takes_seed: bool = False

    @abstractmethod
    def speak(self, request: SpeechRequest) -> Iterator[Samples]:
        """Yield the sound a sentence at a time. The generator is closed when no more is wanted."""
