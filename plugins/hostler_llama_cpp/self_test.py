"""Checks that the installed llama.cpp computes rightly here: python -m hostler_llama_cpp.self_test

A wheel that was built for another processor or C library fails on import, or in its first kernel.
With --gpu it checks each GPU too, since a build lists even those that it has no kernel for.
"""

import sys
import tempfile
from pathlib import Path

import gguf
import llama_cpp
import numpy as np
from numpy.typing import NDArray

from hostler_llama_cpp.native import Batch, Span, load_model
from hostler_llama_cpp.query_process import gpus

_WIDTH = 64  # of everything, the vocabulary too
_TOKENS = 40  # enough for the kernels of a prompt


def _write_model(path: Path, embeddings: NDArray[np.float32], layer_scale: float) -> None:
    """At a scale of 0 its one layer adds nothing, so its logits are easy to work out."""
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_block_count(1)
    writer.add_head_count(1)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_vocab_size(_WIDTH)
    writer.add_context_length(_WIDTH)
    writer.add_embedding_length(_WIDTH)
    writer.add_feed_forward_length(_WIDTH)
    matrices = (*(f"attn_{n}" for n in "qkv"), "attn_output", "ffn_gate", "ffn_up", "ffn_down")
    named = {
        f"blk.0.{name}": layer_scale * np.roll(embeddings, 1 + number, axis=0)
        for number, name in enumerate(matrices)
    }
    kind = gguf.GGMLQuantizationType.Q8_0
    for name, values in {"token_embd": embeddings, **named}.items():
        writer.add_tensor(f"{name}.weight", gguf.quantize(values, kind), raw_dtype=kind)
    for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        writer.add_tensor(f"{name}.weight", np.ones(_WIDTH, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _logits(path: Path, place: str, **settings: int) -> NDArray[np.float32]:
    model = load_model(path, settings, lambda _: None)
    context = llama_cpp.llama_init_from_model(model, llama_cpp.llama_context_default_params())
    passes = []
    for tokens in (range(_TOKENS), range(_TOKENS, _TOKENS + 1)):  # a prompt, and then one token
        span = Span(0, tokens.start, list(tokens), len(tokens))
        if context is None or not Batch(_TOKENS).decode(context, [span]):
            sys.exit(f"llama.cpp cannot run a model on {place}.")
        logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits(context), (len(tokens), _WIDTH))
        passes.append(logits.copy())
    return np.concatenate(passes)


def _check(path: Path, expected: NDArray[np.float32], place: str, **settings: int) -> None:
    # Rounding to 8 bits gives under half of this, and a wrong layer ten times as much.
    if not np.allclose(_logits(path, place, **settings), expected, atol=1):
        sys.exit(f"llama.cpp computes wrongly on {place}.")


def _leaves_out_avx() -> bool:
    processor = Path("/proc/cpuinfo")
    has_avx2 = processor.exists() and "avx2" in processor.read_text()
    return has_avx2 and b"AVX = 1" not in llama_cpp.llama_print_system_info()


def main() -> None:
    embeddings = np.random.default_rng(0).standard_normal((_WIDTH, _WIDTH), np.float32)
    with tempfile.TemporaryDirectory() as scratch:
        _write_model(path := Path(scratch, "plain.gguf"), embeddings, 0)
        inputs = embeddings[: _TOKENS + 1]
        normalised = inputs / np.sqrt((inputs**2).mean(1, keepdims=True))
        _check(path, normalised @ embeddings.T, "the CPU")
        _write_model(path := Path(scratch, "whole.gguf"), embeddings, _WIDTH**-0.5)
        for number in range(len(gpus()) if "--gpu" in sys.argv else 0):
            _check(path, _logits(path, "the CPU"), f"GPU {number}", gpu_layers=-1, main_gpu=number)
    if _leaves_out_avx():
        sys.exit("This llama.cpp was built without AVX, so its work on the CPU would crawl.")


if __name__ == "__main__":
    main()
