"""Which sizes of pass suit a model on this machine.

They follow from the model and the processor, never from timing: a pass's size changes its rounding, and
a request must repeat its answer.
"""

from dataclasses import dataclass

from hostler_llama_cpp.sizes import BATCH_TOKENS, MAX_OUTPUTS

# Roughly the weights that one CPU thread multiplies in a second.
_WEIGHTS_PER_THREAD_SECOND = 30e9
_ATTENTION_TILE = 64  # rows; llama.cpp's quick attention on a CPU works in whole tiles


@dataclass(frozen=True, kw_only=True)
class PassSizes:
    """In rows, of which each token takes one."""

    alone: int  # for prompts, when nobody waits for a next token
    beside_streams: int
    even: bool = False  # whether an odd row costs more than two do
    # So many streams cost more in one pass than taking turns in small groups.
    awkward: range = range(0)
    group: int = 4


def pass_sizes(
    *, parameters: int, threads: int, on_gpu: bool, k_quantized: bool, cpu_features: str
) -> PassSizes:
    # A step should take about a second at most, since cancellation acts between steps.
    per_second = (
        4 * BATCH_TOKENS if on_gpu else int(threads * _WEIGHTS_PER_THREAD_SECOND / parameters)
    )
    # Measured with AVX2 only. There the k-quants' kernel for 8 rows or more takes as long as for 16.
    half_empty_tiles = (
        k_quantized and not on_gpu and "AVX2 = 1" in cpu_features and "AVX512" not in cpu_features
    )
    return PassSizes(
        alone=_whole_tiles(per_second, BATCH_TOKENS),
        beside_streams=_whole_tiles(per_second // 4, BATCH_TOKENS - MAX_OUTPUTS),
        even=not on_gpu,
        awkward=range(8, 16) if half_empty_tiles else range(0),
    )


def _whole_tiles(rows: int, limit: int) -> int:
    return min(limit, max(1, rows // _ATTENTION_TILE) * _ATTENTION_TILE)
