"""A sound file as samples. They wait on disk, so memory does not grow with a recording."""

import tempfile
from collections.abc import Iterator
from typing import IO, Any

import av
import numpy as np
from numpy.typing import NDArray

from hostler_sdk._shared.errors import HostlerError

MAX_SECONDS = 4 * 3600
# No playlists and the like, which would make FFmpeg open other files and URLs.
_OPTIONS = {
    "format_whitelist": "wav,w64,aiff,caf,mp3,aac,mov,ogg,matroska,flac,mpeg,amr",
    "protocol_whitelist": "none",
}
_PIECE_SECONDS = 300
_SEARCHED_SECONDS = 20  # at the end of a piece, for the pause to cut at
_PAUSE_SECONDS = 0.3
_SAMPLE_BYTES = 2


class Recording:
    def __init__(self, source: IO[bytes], rate: int) -> None:
        self._rate = rate
        self._file = tempfile.SpooledTemporaryFile(2**23)  # noqa: SIM115 - see close()
        try:
            self._decode(source)
        except BaseException:
            self.close()
            raise
        self._length = self._file.tell() // _SAMPLE_BYTES
        self.seconds = self._length / rate

    def _decode(self, source: IO[bytes]) -> None:
        try:
            with av.open(source, "r", options=_OPTIONS, metadata_errors="ignore") as container:
                if not container.streams.audio:
                    raise _bad("has no sound in it.")
                _check_length((container.duration or 0) / av.time_base)
                for samples in _resampled(_frames_in(container), self._rate):
                    self._file.write(samples.tobytes())
                    _check_length(self._file.tell() / _SAMPLE_BYTES / self._rate)
        except av.FFmpegError:
            raise _bad(
                "is damaged, or is not a wav, mp3, m4a, aac, ogg, webm or flac file."
            ) from None
        if not self._file.tell():
            raise _bad("has no sound in it. It may be cut short.")

    def pieces(self, start_seconds: float) -> Iterator[tuple[float, NDArray[np.float32]]]:
        """Each with the time at which it starts."""
        position = round(start_seconds * self._rate)
        while position < self._length:
            self._file.seek(position * _SAMPLE_BYTES)
            data = self._file.read(_PIECE_SECONDS * self._rate * _SAMPLE_BYTES)
            samples = np.frombuffer(data, np.int16).astype(np.float32)
            samples /= 2**15
            if position + len(samples) < self._length:
                samples = samples[: last_pause(samples, self._rate)]
            yield position / self._rate, samples
            position += len(samples)

    def close(self) -> None:
        self._file.close()


def last_pause(samples: NDArray[np.float32], rate: int) -> int:
    """The middle of the quietest moment near the end."""
    start, width = len(samples) - _SEARCHED_SECONDS * rate, int(_PAUSE_SECONDS * rate)
    energy = np.cumsum(np.square(samples[start:], dtype=np.float64))
    return start + int((energy[width:] - energy[:-width]).argmin()) + width // 2


def _frames_in(container: Any) -> Iterator[av.AudioFrame]:
    """As a player would: it skips a damaged packet, and stops where the file is cut."""
    try:
        for packet in container.demux(audio=0):
            try:
                yield from packet.decode()
            except av.InvalidDataError:
                continue
    except (av.InvalidDataError, av.EOFError):
        return


def _resampled(frames: Iterator[av.AudioFrame], rate: int) -> Iterator[NDArray[Any]]:
    resampler, form = av.AudioResampler(), None
    for frame in frames:
        # Files that were joined may change their form in the middle.
        if form != (new_form := (frame.sample_rate, frame.layout.name, frame.format.name)):
            if form is not None:
                yield from (each.to_ndarray() for each in resampler.resample(None))
            resampler, form = av.AudioResampler("s16", "mono", rate, frame_size=rate), new_form
        frame.pts = None
        yield from (each.to_ndarray() for each in resampler.resample(frame))
    if form is not None:
        yield from (each.to_ndarray() for each in resampler.resample(None))


def _check_length(seconds: float) -> None:
    if seconds > MAX_SECONDS:
        raise _bad(f"is longer than {MAX_SECONDS // 3600} hours, which is the limit. Split it.")


def _bad(problem: str) -> HostlerError:
    return HostlerError("invalid_request", f"The file {problem}", param="file")
