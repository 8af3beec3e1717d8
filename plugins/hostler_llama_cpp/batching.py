"""The batch policy: which tokens go into the next pass over the weights. Each takes one row.

Sizes follow from the model and the processor, never from timing: a pass's size changes its
rounding, and a request must repeat its answer.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise

from hostler_llama_cpp.sizes import BATCH_TOKENS, MAX_OUTPUTS
from hostler_sdk import Sequence

PAD_TOKEN = 0
_MIN_PADDED_PREFILL = 8
_MAX_DRAFT = 31
# With more sequences than this, a pass is well used already and rejected drafts only cost.
_MAX_DRAFTING_SEQUENCES = 2
# Roughly the weights that one CPU thread multiplies in a second.
_WEIGHTS_PER_THREAD_SECOND = 30e9
_ATTENTION_TILE = 64  # rows; llama.cpp's quick attention on a CPU works in whole tiles
_CHUNKS_PER_THREAD = 4


@dataclass(frozen=True, kw_only=True)
class PassSizes:
    """In rows."""

    prefill_only: int  # when no sequence waits for its next token
    large: int = 0  # the same, for a layout of the weights that gains only in large passes
    mixed: int  # when prefill shares the pass with decoding
    pad_to_even: bool = False  # whether an odd row costs more than two do
    # So many sequences decode slower in one pass than by taking turns in small groups.
    slow_decode_sizes: range = range(0)
    decode_group: int = 4


def pass_sizes(
    *,
    parameters: int,
    heads: int,
    threads: int,
    on_gpu: bool,
    k_quantized: bool,
    cpu_features: str,
) -> PassSizes:
    # A step should take a second or two at most, since cancellation acts between steps.
    if on_gpu:
        rows_per_second = 4 * BATCH_TOKENS
    else:
        rows_per_second = int(threads * _WEIGHTS_PER_THREAD_SECOND / parameters)
    # Measured with AVX2 only. There the k-quants' kernel takes as long for 8 rows as for 16.
    on_avx2 = not on_gpu and "AVX2 = 1" in cpu_features and "AVX512" not in cpu_features
    least = _whole_tiles(rows_per_second, BATCH_TOKENS)
    choices = range(least, min(2 * least, BATCH_TOKENS) + 1, _ATTENTION_TILE)
    return PassSizes(
        prefill_only=min(choices, key=lambda rows: _tiles_computed(rows, heads, threads) / rows),
        large=_whole_tiles(8 * rows_per_second, BATCH_TOKENS),
        mixed=_whole_tiles(rows_per_second // 4, BATCH_TOKENS - MAX_OUTPUTS),
        pad_to_even=not on_gpu,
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


@dataclass
class Work:
    """One sequence's part of a batch: a chunk of its prompt, or its last token and a draft."""

    sequence: Sequence
    start: int  # the position of the first token
    tokens: list[int]
    outputs: int  # how many of the last tokens need logits
    padded: bool = False  # PAD_TOKEN follows, without logits; only in a batch's last work

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    @property
    def rows(self) -> list[int]:
        return [*self.tokens, PAD_TOKEN] if self.padded else self.tokens


class BatchPolicy:
    def __init__(self, sizes: PassSizes) -> None:
        self._sizes = sizes
        self._next_turn = 0  # where the next group starts, while sequences decode in groups

    def schedule(
        self,
        computed: Mapping[Sequence, int],
        *,
        speculate: bool,
        stops: Mapping[Sequence, int] | None = None,
        large: bool = False,
    ) -> list[Work]:
        """Decoding sequences go first, with their drafts. Chunks of prompts fill the rest.

        `computed` says how many tokens of each sequence are in the KV cache, oldest sequence first.
        `speculate` allows rows that may have to be taken back: drafts and padding.
        `stops` has lengths that a prompt's chunk must not go past.
        `large` asks for larger passes, while nothing is decoding.
        """
        decoding: list[Sequence] = []
        prefilling: dict[Sequence, int] = {}
        for sequence, length in computed.items():
            if length == len(sequence.tokens) - 1:
                decoding.append(sequence)
            else:
                prefilling[sequence] = length
        if not prefilling and len(decoding) in self._sizes.slow_decode_sizes:
            decoding = self._next_group(decoding)

        batch = [_decode(sequence, len(computed), speculate) for sequence in decoding]
        if prefilling:
            self._add_prefill(batch, prefilling, stops or {}, large)
            if speculate and self._sizes.pad_to_even:
                _pad_to_even(batch)
        return batch

    def _next_group(self, decoding: list[Sequence]) -> list[Sequence]:
        first = self._next_turn % len(decoding)
        rotated = decoding[first:] + decoding[:first]
        group = rotated[: self._sizes.decode_group]
        self._next_turn = first + len(group)
        return group

    def _add_prefill(
        self,
        batch: list[Work],
        prefilling: Mapping[Sequence, int],
        stops: Mapping[Sequence, int],
        large: bool,
    ) -> None:
        remaining = {each: len(each.tokens) - start for each, start in prefilling.items()}
        budget = self._prefill_budget(batch, list(remaining.values()))
        if large and not batch:
            budget = max(budget, self._sizes.large)
        # The shortest first, so that a long prompt does not hold up a question that came after it.
        for sequence in sorted(remaining, key=remaining.__getitem__):
            free_outputs = MAX_OUTPUTS - sum(work.outputs for work in batch)
            if not budget or not free_outputs:
                return
            start = prefilling[sequence]
            size = min(budget, remaining[sequence])
            # Attention is several times slower for less than a tile, so the last pass gets one.
            if 0 < remaining[sequence] - size < _ATTENTION_TILE <= size - _ATTENTION_TILE:
                size -= _ATTENTION_TILE
                budget = size
            if sequence in stops:
                size = min(size, stops[sequence] - start)
            if sequence.wants_prompt_logits:
                outputs = size = min(size, free_outputs)
            else:
                ends_prompt = size == remaining[sequence]
                outputs = 1 if ends_prompt else 0
            batch.append(Work(sequence, start, sequence.tokens[start : start + size], outputs))
            budget -= size

    def _prefill_budget(self, decodes: list[Work], remaining: list[int]) -> int:
        decode_rows = _rows(decodes)
        # A burst of short prompts goes in at once: the few decoding sequences are held up one
        # time, and then all run in step.
        fits_one_pass = decode_rows + sum(remaining) <= self._sizes.prefill_only
        burst = len(remaining) > len(decodes) and fits_one_pass
        pass_size = self._sizes.prefill_only if burst or not decodes else self._sizes.mixed
        return max(pass_size - decode_rows, pass_size // 2)  # decoding must not starve prefill


def _decode(sequence: Sequence, running: int, speculate: bool) -> Work:
    """The sequence's last token, and a draft within its share of the batch's outputs."""
    outputs_each = MAX_OUTPUTS // running
    limit = min(_MAX_DRAFT, outputs_each - 1) if speculate else 0
    draft = sequence.guess(limit, forced_only=running > _MAX_DRAFTING_SEQUENCES)
    tokens = [sequence.tokens[-1], *draft]
    return Work(sequence, len(sequence.tokens) - 1, tokens, outputs=len(tokens))


def _rows(batch: list[Work]) -> int:
    return sum(len(work.tokens) for work in batch)


def _pad_to_even(batch: list[Work]) -> None:
    """The kernels take rows in pairs, and read all the weights again for one that is left over."""
    last = batch[-1]
    ends_prompt = last.end == len(last.sequence.tokens)
    worthwhile = len(last.tokens) >= _MIN_PADDED_PREFILL
    last.padded = ends_prompt and worthwhile and _rows(batch) % 2 == 1
