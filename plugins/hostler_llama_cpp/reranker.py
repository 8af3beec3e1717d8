"""Reranking on llama.cpp: an embedder whose vector is one score."""

import math
import re
from pathlib import Path

import llama_cpp

from hostler_llama_cpp.embedder import LlamaCppEmbedder
from hostler_sdk import EncoderInput, HuggingFaceTokenizer, LoadError, LoadSpec

# A space before a text belongs to its first token.
_PLACE = re.compile(r"( ?)\{(query|document)\}")
Frame = list[list[int] | tuple[str, str]]  # fixed tokens, and places: a space, and which text


class LlamaCppReranker(LlamaCppEmbedder):
    reranks = True

    def __init__(self, spec: LoadSpec, path: Path, tokenizer: HuggingFaceTokenizer | None) -> None:
        super().__init__(spec, path, tokenizer)
        labels = llama_cpp.llama_model_n_cls_out(self._model)
        template = llama_cpp.llama_model_chat_template(self._model, b"rerank")
        if labels != 1 and not template:  # with one, they are "yes" and "no"
            raise LoadError(f"it is a classifier with {labels} labels, and a reranker has one")
        self._frame = self._from_template(template.decode()) if template else self._usual_frame()

    def _from_template(self, template: str) -> Frame:
        first, *rest = _PLACE.split(template)
        frame: Frame = [self._tokenizer.encode(first, control=True)]
        for space, name, text in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
            frame += [(space, name), self._tokenizer.encode(text, control=True)]
        return frame

    def _usual_frame(self) -> Frame:
        vocab = llama_cpp.llama_model_get_vocab(self._model)
        assert vocab is not None
        start, end = llama_cpp.llama_vocab_bos(vocab), llama_cpp.llama_vocab_eos(vocab)
        separator = llama_cpp.llama_vocab_sep(vocab)
        opening = [start] * llama_cpp.llama_vocab_get_add_bos(vocab)
        closing = [end if end >= 0 else separator] * llama_cpp.llama_vocab_get_add_eos(vocab)
        between = [separator] * llama_cpp.llama_vocab_get_add_sep(vocab)
        return [opening, ("", "query"), closing + between, ("", "document"), closing or between]

    def tokenize(self, text: str, second: str | None, limit: int | None) -> EncoderInput:
        assert second is not None
        if not isinstance(self._tokenizer, HuggingFaceTokenizer):
            return EncoderInput(self._framed({"query": text, "document": second}, limit))
        if self._head.get("lower_case"):
            text, second = text.lower(), second.lower()
        pair = self._tokenizer.encoder_input(text, second, limit)
        # The conversion has each token twice: see convert/bert.py.
        segments, offset = (
            pair.segments or [0] * len(pair.tokens),
            int(self._head["second_segment"]),
        )
        return EncoderInput(
            [each + offset * n for each, n in zip(pair.tokens, segments, strict=True)]
        )

    def _framed(self, texts: dict[str, str], limit: int | None) -> list[int]:
        parts = [
            self._tokenizer.encode(part[0] + texts[part[1]], control=False)
            if isinstance(part, tuple)
            else part
            for part in self._frame
        ]
        cuttable = [
            tokens for tokens, part in zip(parts, self._frame, strict=True) if tokens is not part
        ]
        for _ in range(sum(map(len, parts)) - limit if limit else 0):
            del max(cuttable, key=len)[-1:]  # from the longer text
        return [token for part in parts for token in part]

    def compute(self, batch: list[EncoderInput]) -> list[list[float]]:
        scores = super().compute(batch)
        if not self._head["sigmoid"]:
            return scores
        return [[(1 + math.tanh(score / 2)) / 2] for (score,) in scores]
