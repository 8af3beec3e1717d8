"""What a picture takes beside the weights. Imports no engine."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

PROCESS_BYTES = 600 * 2**20  # torch, diffusers and transformers
_TILE_PIXELS = 512 * 512
# The decoder's last layers have the most: so many copies of their activations are alive at once.
_DECODER_COPIES = 5
_DENOISER_VALUES_PER_PIXEL = 250


@dataclass(frozen=True, kw_only=True)
class Planned:
    variant: str = ""
    decoder_channels: int = 256
    pixels: int = 0  # that memory is reserved for
    adapters: Sequence[Mapping[str, Any]] = ()  # each with its path and scale

    def working_bytes(self, pixels: int, value_bytes: int, *, tiled: bool) -> int:
        decoded = min(pixels, _TILE_PIXELS) if tiled else pixels
        decoding = decoded * self.decoder_channels * _DECODER_COPIES
        return value_bytes * max(decoding, pixels * _DENOISER_VALUES_PER_PIXEL)
