"""What a picture takes beside the weights. Imports no engine."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

PROCESS_BYTES = 600 * 2**20  # torch, diffusers and transformers
TILE_SIDE = 512
# The decoder's last layers have the most: so many copies of their activations are alive at once.
_DECODER_COPIES = 5
_DENOISER_VALUES_PER_PIXEL = 250


@dataclass(frozen=True, kw_only=True)
class Planned:
    variant: str = ""
    decoder_channels: int = 256
    decodes_in_float32: bool = False
    pixels: int = 0  # that memory is reserved for
    adapters: Sequence[Mapping[str, Any]] = ()  # each with its path and scale

    def working_bytes(self, pixels: int, value_bytes: int, *, tiled: bool) -> int:
        decoded = min(pixels, TILE_SIDE**2) if tiled else pixels
        decoding = decoded * self.decoder_channels * _DECODER_COPIES
        decoding *= 4 if self.decodes_in_float32 else value_bytes
        return max(decoding, value_bytes * pixels * _DENOISER_VALUES_PER_PIXEL)
