"""A folder's model and projector as GGUF files, which are made when they are first needed."""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import llama_cpp

from hostler_llama_cpp.convert.support import sliding_window_of, text_config_of
from hostler_llama_cpp.native import load_model
from hostler_llama_cpp.sizes import DEFAULT_QUANTIZATION
from hostler_sdk import HuggingFaceTokenizer, LoadError, LoadSpec, converted

Loaded = TypeVar("Loaded")


def load_converted(
    spec: LoadSpec, tokenizer: HuggingFaceTokenizer, load: Callable[[Path], Loaded]
) -> Loaded:
    """Call `load` with the GGUF for the folder at `spec.path`."""
    config = text_config_of(json.loads((spec.path / "config.json").read_bytes()))
    window = sliding_window_of(config)
    if window is not None and window < spec.context_size:
        raise LoadError(
            "llama.cpp would ignore this model's sliding window. "
            f"Set context_size to {window} or less."
        )
    quantization = spec.settings.get("quantization", DEFAULT_QUANTIZATION)

    def make(scratch: Path) -> Path:
        from hostler_llama_cpp.convert.writer import convert

        return convert(spec, config, tokenizer, quantization, scratch)

    def load_and_note(path: Path) -> Loaded:
        loaded = load(path)
        precision = (
            "without quantisation" if quantization == "none" else f"at {quantization.upper()}"
        )
        spec.note(f"converted to GGUF {precision} (set quantization to change that): {path}")
        return loaded

    return converted(spec, f"{quantization}.gguf", make, load_and_note, _is_whole)


def _is_whole(path: Path) -> bool:
    """Even for the vocabulary alone, llama.cpp checks that each tensor lies inside the file."""
    try:
        llama_cpp.llama_model_free(load_model(path, {}, lambda _: None, vocab_only=True))
    except LoadError:
        return False
    return True


def load_converted_projector(spec: LoadSpec, load: Callable[[Path], Loaded]) -> Loaded:
    source = spec.path / "preprocessor_config.json"
    try:
        preprocessor = json.loads(text := source.read_bytes())
    except (OSError, ValueError) as error:
        raise LoadError(f"cannot read {source}: {error}. Download that file again.") from None

    def make(scratch: Path) -> Path:
        from hostler_llama_cpp.convert.smolvlm import convert_projector

        return convert_projector(spec, preprocessor, scratch)

    def is_whole(path: Path) -> bool:
        from hostler_llama_cpp.convert.smolvlm import is_whole

        return is_whole(path)

    variant = hashlib.sha256(b"%s%d" % (text, spec.settings.get("image_max_tokens", 0)))
    kind = f"mmproj{variant.hexdigest()[:8]}.gguf"
    return converted(spec, kind, make, load, is_whole)
