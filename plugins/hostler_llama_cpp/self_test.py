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


def _write_model(path: Path, embeddings: NDArray[np.float32]) -> None:
    """Its one layer adds nothing, so its logits are easy to work out."""
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_block_count(1)
    writer.add_head_count(1)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_vocab_size(_WIDTH)
    writer.add_context_length(_WIDTH)
    writer.add_embedding_length(_WIDTH)
    writer.add_feed_forward_length(_WIDTH)
    matrices = dict.fromkeys(("attn_q", "attn_k", "attn_v", "ffn_gate", "ffn_up"), embeddings)
    matrices |= dict.fromkeys(("attn_output", "ffn_down"), 0 * embeddings)
    named = {f"blk.0.{name}": values for name, values in matrices.items()}
    kind = gguf.GGMLQuantizationType.Q8_0
    for name, values in {"token_embd": embeddings, **named}.items():
        writer.add_tensor(f"{name}.weight", gguf.quantize(values, kind), raw_dtype=kind)
    for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        writer.add_tensor(f"{name}.weight", np.ones(_WIDTH, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _check(path: Path, embeddings: NDArray[np.float32], place: str, **settings: int) -> None:
    model = load_model(path, settings, lambda _: None)
    context = llama_cpp.llama_init_from_model(model, llama_cpp.llama_context_default_params())
    for tokens in (range(_TOKENS), range(_TOKENS, _TOKENS + 1)):  # a prompt, and then one token
        span = Span(0, tokens.start, list(tokens), len(tokens))
        if context is None or not Batch(_TOKENS).decode(context, [span]):
            sys.exit(f"llama.cpp cannot run a model on {place}.")
        logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits(context), (len(tokens), _WIDTH))
        inputs = embeddings[tokens]
        expected = inputs / np.sqrt((inputs**2).mean(1, keepdims=True)) @ embeddings.T
        if not np.allclose(logits, expected, atol=0.5):  # rounding to 8 bits gives under half that
            sys.exit(f"llama.cpp computes wrongly on {place}.")


def _leaves_out_avx() -> bool:
    processor = Path("/proc/cpuinfo")
    has_avx2 = processor.exists() and "avx2" in processor.read_text()
    return has_avx2 and b"AVX = 1" not in llama_cpp.llama_print_system_info()


def main() -> None:
    embeddings = np.random.default_rng(0).standard_normal((_WIDTH, _WIDTH), np.float32)
    with tempfile.TemporaryDirectory() as scratch:
        _write_model(path := Path(scratch, "model.gguf"), embeddings)
        _check(path, embeddings, "the CPU")
        for number in range(len(gpus()) if "--gpu" in sys.argv else 0):
            _check(path, embeddings, f"GPU {number}", gpu_layers=-1, main_gpu=number)
    if _leaves_out_avx():
        sys.exit("This llama.cpp was built without AVX, so its work on the CPU would crawl.")


if __name__ == "__main__":
    main()
