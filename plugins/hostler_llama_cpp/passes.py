"""How many rows go into a pass, and what a drafted one costs, by the kernels that compute it."""

import math
from itertools import pairwise
from typing import NamedTuple

from hostler_llama_cpp.sizes import MAX_OUTPUTS
from hostler_sdk import PassSizes

# Roughly the weights that one CPU thread multiplies in a second.
_WEIGHTS_PER_THREAD_SECOND = 30e9
_ATTENTION_TILE = 64  # rows; llama.cpp's quick attention on a CPU works in whole tiles
_CHUNKS_PER_THREAD = 4


class _Kernels(NamedTuple):
    speed: int  # as a multiple of _WEIGHTS_PER_THREAD_SECOND
    eight_bit_draft_cost: float
    low_bit_draft_cost: float  # higher, since a drafted row has less waiting for memory to hide in


_OWN_KERNELS = {"AVX2": _Kernels(2, 0.55, 0.8), "AVX-512": _Kernels(7, 0.4, 0.6)}


def gpu_pass_sizes(batch: int) -> PassSizes:
    """Also for a model that is partly on the CPU, whose weights go to the GPU in each pass."""
    return PassSizes(outputs=MAX_OUTPUTS, prefill_only=batch, mixed=batch - MAX_OUTPUTS)


def own_pass_sizes(
    *, batch: int, instruction_set: str, active_parameters: int, threads: int, eight_bit: bool
) -> PassSizes:
    """For hostler's kernels, which take any number of rows."""
    kernels = _OWN_KERNELS[instruction_set]
    rows_per_second = int(kernels.speed * threads * _WEIGHTS_PER_THREAD_SECOND / active_parameters)
    return PassSizes(
        outputs=MAX_OUTPUTS,
        prefill_only=_whole_tiles(rows_per_second, batch),
        mixed=_whole_tiles(rows_per_second // 4, batch - MAX_OUTPUTS),
        draft_cost=kernels.eight_bit_draft_cost if eight_bit else kernels.low_bit_draft_cost,
    )


def pass_sizes(
    *,
    batch: int,
    parameters: int,
    heads: int,
    threads: int,
    k_quantized: bool,
    cpu_features: str,
) -> PassSizes:
    # A step should take a second or two at most, since cancellation acts between steps.
    rows_per_second = int(threads * _WEIGHTS_PER_THREAD_SECOND / parameters)
    # Measured with AVX2 only. There the k-quants' kernel takes as long for 8 rows as for 16.
    on_avx2 = "AVX2 = 1" in cpu_features and "AVX512" not in cpu_features
    least = _whole_tiles(rows_per_second, batch)
    choices = range(least, min(2 * least, batch) + 1, _ATTENTION_TILE)
    return PassSizes(
        outputs=MAX_OUTPUTS,
        tile=_ATTENTION_TILE,
        prefill_only=min(choices, key=lambda rows: _tiles_computed(rows, heads, threads) / rows),
        large=_whole_tiles(8 * rows_per_second, batch),
        mixed=_whole_tiles(rows_per_second // 4, batch - MAX_OUTPUTS),
        pad_to_even=True,
        slow_decode_sizes=range(8, 16) if k_quantized and on_avx2 else range(0),
    )


def _tiles_computed(rows: int, heads: int, threads: int) -> int:
    """llama.cpp lays all heads' rows end to end, and cuts them into equal chunks for its threads.

    A tile that is cut short, by the end of a chunk or of a head, costs as much as a whole one.
    """
    total = rows * max(1, heads)
    chunk = math.ceil(total / (_CHUNKS_PER_THREAD * threads))
    cuts = sorted({*range(0, total, chunk), *range(0, total, rows), total})
    return sum(math.ceil((end - start) / _ATTENTION_TILE) for start, end in pairwise(cuts))


def _whole_tiles(rows: int, limit: int) -> int:
    tiles = max(1, rows // _ATTENTION_TILE)
    return min(limit, tiles * _ATTENTION_TILE)
