"""Samples as a sound file, which is sent while it is written."""

import contextlib
from collections.abc import Iterator
from typing import cast

import av
import av.filter
import numpy as np
from numpy.typing import NDArray

from hostler_sdk.shared.sound import SOUND_FORMATS, SPEECH_RATE

_BIT_RATE = 64_000


class SoundWriter:
    def __init__(self, name: str, rate: int, tempo: float = 1) -> None:
        """`rate` is that of the samples to come. `tempo` speeds them up, and keeps their pitch."""
        form = SOUND_FORMATS[name]
        self._rate = rate
        self._stretch = _stretching(rate, tempo) if tempo != 1 else None
        self._pipe = _Pipe()
        # Ogg would otherwise keep up to a second back.
        options = {"flush_packets": "1", "page_duration": "100000"}
        self._container = av.open(self._pipe, "w", form.container, options)
        stream = self._container.add_stream(form.codec, SPEECH_RATE, layout="mono")
        self._stream = cast(av.AudioStream, stream)
        self._stream.bit_rate = _BIT_RATE
        self._stream.format = form.sample_format

    def write(self, samples: NDArray[np.float32]) -> bytes:
        row = np.ascontiguousarray(samples, np.float32).reshape(1, -1)
        frame = av.AudioFrame.from_ndarray(row, "flt", "mono")
        frame.sample_rate = self._rate
        self._encode(frame)
        return self._pipe.take()

    def _encode(self, frame: av.AudioFrame | None) -> None:
        for each in _through(self._stretch, frame) if self._stretch else filter(None, [frame]):
            self._container.mux(self._stream.encode(each))

    def end(self) -> bytes:
        self._encode(None)
        self._container.mux(self._stream.encode(None))
        self._container.close()
        return self._pipe.take()


def _stretching(rate: int, tempo: float) -> av.filter.Graph:
    """In two halves, since one filter goes no slower than 0.5."""
    graph = av.filter.Graph()
    source = graph.add_abuffer(sample_rate=rate, format="flt", layout="mono")
    halves = [graph.add("atempo", str(tempo**0.5)) for _ in range(2)]
    graph.link_nodes(source, *halves, graph.add("abuffersink")).configure()
    return graph


def _through(graph: av.filter.Graph, frame: av.AudioFrame | None) -> Iterator[av.AudioFrame]:
    graph.push(frame)
    with contextlib.suppress(BlockingIOError, EOFError):  # it has no more for now, or for good
        while True:
            stretched = cast(av.AudioFrame, graph.pull())
            stretched.pts = None
            yield stretched


class _Pipe:
    """It cannot seek, so FFmpeg never goes back to a header that has been sent."""

    def __init__(self) -> None:
        self._written: list[bytes] = []

    def write(self, data: bytes) -> int:
        self._written.append(data)
        return len(data)

    def take(self) -> bytes:
        data, self._written = b"".join(self._written), []
        return data
