"""A GGUF's matrices as MatMulNBits holds them: blocks of unsigned integers, each with a scale."""

from typing import Any, NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
_ROWS_AT_ONCE = 1024  # keeps the float32 copy small


class Blocks(NamedTuple):
    """A weight is its integer, less half of its range, times its block's scale."""

    integers: Bytes  # by row and block; two to a byte at 4 bits, the first in the low half
    scales: NDArray[np.float32]
    bits: int
    size: int


def values_of(tensor: Any) -> NDArray[np.float32]:
    return np.asarray(gguf.dequantize(tensor.data, tensor.tensor_type), np.float32)


def blocks_of(tensor: Any, quantization: str | None) -> Blocks | None:
    """None for a matrix that stays in floats. Only `quantization` changes any weight."""
    kind, data = tensor.tensor_type, tensor.data
    if quantization == "none" or tensor.shape[0] % 32:
        return None
    if quantization and kind != (wanted := Type[quantization.upper()]):
        parts = (data[row : row + _ROWS_AT_ONCE] for row in range(0, len(data), _ROWS_AT_ONCE))
        data = np.concatenate(
            [gguf.quantize(gguf.dequantize(each, kind), wanted) for each in parts]
        )
        kind = wanted
    if kind not in _READERS:
        return None
    _, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    return _READERS[kind](np.asarray(data).reshape(len(data), -1, block_bytes))


def _halves(data: Bytes) -> NDArray[np.float32]:
    return data.copy().view(np.float16).astype(np.float32)[..., 0]


def _from_q8_0(blocks: Bytes) -> Blocks:
    return Blocks(blocks[..., 2:] ^ np.uint8(128), _halves(blocks[..., :2]), bits=8, size=32)


def _from_q4_0(blocks: Bytes) -> Blocks:
    """GGUF has a block's first 16 weights in the low halves of its bytes, and the rest above."""
    integers = np.concatenate([blocks[..., 2:] & 15, blocks[..., 2:] >> 4], axis=-1)
    paired = integers[..., 0::2] | integers[..., 1::2] << 4
    return Blocks(paired.astype(np.uint8), _halves(blocks[..., :2]), bits=4, size=32)


def _from_q6_k(blocks: Bytes) -> Blocks:
    """Each 16 of its 256 weights have a scale of their own. Dividing by it gives the integers."""
    rows = len(blocks)
    own_scales = blocks[..., 192:208].view(np.int8).astype(np.float32)
    scales = (_halves(blocks[..., 208:])[..., None] * own_scales).reshape(rows, -1)
    integers = np.empty((*scales.shape, 16), np.uint8)
    for row in range(0, rows, _ROWS_AT_ONCE):
        some = slice(row, row + _ROWS_AT_ONCE)
        values = gguf.dequantize(blocks[some], Type.Q6_K).reshape(integers[some].shape)
        divisors = np.where(scales[some] == 0, 1, scales[some])[..., None]
        integers[some] = np.rint(values / divisors) + 128
    return Blocks(integers, scales, bits=8, size=16)


_READERS = {Type.Q8_0: _from_q8_0, Type.Q4_0: _from_q4_0, Type.Q6_K: _from_q6_k}
