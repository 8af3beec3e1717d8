"""Sound files of any kind, from samples."""

import io
import types

import av
import numpy as np

RATE = 24_000


def encoded(*tracks, container="wav", codec="pcm_s16le", piped=False, **options):
    """Each track is a list of channels. A file that was `piped` could not state its length."""
    file = io.BytesIO()
    target = types.SimpleNamespace(write=file.write) if piped else file
    with av.open(target, "w", container, options) as writer:
        layouts = [av.AudioLayout(f"{len(channels)}c") for channels in tracks]
        streams = [writer.add_stream(codec, RATE, layout=layout) for layout in layouts]
        for stream, layout, channels in zip(streams, layouts, tracks, strict=True):
            samples = np.stack(channels, axis=1).astype(np.float32)
            for start in range(0, len(samples), RATE // 10):
                row = samples[start : start + RATE // 10].reshape(1, -1)
                frame = av.AudioFrame.from_ndarray(row, "flt", layout.name)
                frame.sample_rate, frame.pts = RATE, start
                writer.mux(stream.encode(frame))
            writer.mux(stream.encode(None))
    return file.getvalue()


def spoken(server, model, text, **fields):
    body = {"model": model, "input": text, "response_format": "pcm", **fields}
    reply = server.http.post("/v1/audio/speech", json=body)
    assert reply.status_code == 200, reply.text
    return np.frombuffer(reply.content, np.int16) / 2**15


def assert_same_sound(ours, expected):
    """To the last of its 16 bits."""
    assert expected.std() > 2**-9
    np.testing.assert_allclose(ours, expected.clip(-1, 1), rtol=0, atol=2**-14)
