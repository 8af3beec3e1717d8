"""What differs for a BERT embedding model: its settings and its WordPiece vocabulary."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gguf

from hostler_llama_cpp.convert.vocabulary import Vocabulary
from hostler_sdk import LoadError, Tokenizer

_POOLING = {
    "mean": gguf.PoolingType.MEAN,
    "cls": gguf.PoolingType.CLS,
    "lasttoken": gguf.PoolingType.LAST,
}


def write_settings(
    writer: gguf.GGUFWriter, config: Mapping[str, Any], head: Mapping[str, Any]
) -> None:
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_layer_norm_eps(config.get("layer_norm_eps", 1e-12))
    writer.add_token_type_count(config.get("type_vocab_size", 2))
    writer.add_causal_attention(False)
    writer.add_pooling_type(_POOLING[head["pooling"][0]])


class WordPieces:
    rules = ("default",)
    # llama.cpp's WordPiece loses the vowels of Hangul. That is no reason to decline, since the
    # engine uses tokenizer.json.
    probes = tuple(re.sub("[가-힣]", "", probe) for probe in Vocabulary.probes)

    def __init__(self, folder: Path, tokenizer: Tokenizer, size: int) -> None:
        model = json.loads((folder / "tokenizer.json").read_bytes())["model"]
        if (
            model.get("type", "WordPiece") != "WordPiece"
            or model.get("continuing_subword_prefix") != "##"
        ):
            raise LoadError("cannot convert it to GGUF: its tokenizer is not WordPiece")
        self._control = tokenizer.control_tokens
        self._named = tokenizer.template_tokens
        texts = {token: text for text, token in (model["vocab"] | dict(self._control)).items()}
        self._texts = [texts.get(token, f"[PAD{token}]") for token in range(size)]

    def write(self, writer: gguf.GGUFWriter, rule: str) -> None:
        def spelled(text: str) -> str:
            # WordPiece marks the pieces that continue a word; llama.cpp marks those that start one.
            if text in self._control:
                return text
            continues_word = text.startswith("##") and len(text) > 2
            return text[2:] if continues_word else f"▁{text}"

        writer.add_tokenizer_model("bert")
        writer.add_tokenizer_pre(rule)
        writer.add_token_list(list(map(spelled, self._texts)))
        kinds = (
            gguf.TokenType.CONTROL if text in self._control else gguf.TokenType.NORMAL
            for text in self._texts
        )
        writer.add_token_types(list(map(int, kinds)))
        adders = {
            "cls_token": writer.add_bos_token_id,
            "sep_token": writer.add_sep_token_id,
            "unk_token": writer.add_unk_token_id,
        }
        for name, add in adders.items():
            if self._named.get(name) in self._control:
                add(self._control[self._named[name]])
