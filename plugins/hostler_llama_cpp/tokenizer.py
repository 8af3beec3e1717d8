"""The vocabulary inside a GGUF file."""

import ctypes
from typing import Any

import llama_cpp

from hostler_sdk import EncoderInput, Sampling, Tokenizer

_SPECIAL = llama_cpp.LLAMA_TOKEN_ATTR_CONTROL | llama_cpp.LLAMA_TOKEN_ATTR_UNKNOWN
_SAMPLING_KEYS: dict[str, tuple[str, Any]] = {
    "temperature": ("temp", float),
    "top_k": ("top_k", int),
    "top_p": ("top_p", float),
    "min_p": ("min_p", float),
    "repeat_penalty": ("penalty_repeat", float),
}


class GgufTokenizer(Tokenizer):
    def __init__(self, model: llama_cpp.llama_model_p) -> None:
        vocab = llama_cpp.llama_model_get_vocab(model)
        assert vocab is not None
        self._vocab = vocab
        self._pieces: dict[int, bytes] = {}
        self.vocab_size = llama_cpp.llama_vocab_n_tokens(vocab)

        attributes = llama_cpp.llama_vocab_get_attr
        special = [token for token in range(self.vocab_size) if attributes(vocab, token) & _SPECIAL]
        self.control_tokens = {self._spelling(token): token for token in special}
        start, end = llama_cpp.llama_vocab_bos(vocab), llama_cpp.llama_vocab_eos(vocab)
        candidates = {*special, end, llama_cpp.llama_vocab_eot(vocab)}
        self.end_tokens = frozenset(
            token for token in candidates if llama_cpp.llama_vocab_is_eog(vocab, token)
        )
        if start >= 0 and llama_cpp.llama_vocab_get_add_bos(vocab):
            self.start_tokens = (start,)
        self.template_tokens = {
            "bos_token": self._spelling(start),
            "eos_token": self._spelling(end),
        }
        word = self.encode("a", control=False)
        self.strips_leading_space = b"".join(map(self.piece, word)) == b" a"

        templates = (
            llama_cpp.llama_model_chat_template(model, name) for name in (None, b"tool_use")
        )
        self.chat_template, self.tool_template = (
            each.decode(errors="replace") if each else None for each in templates
        )
        defaults = {
            name: parse(value)
            for name, (key, parse) in _SAMPLING_KEYS.items()
            if (value := _metadata(model, f"general.sampling.{key}"))
        }
        self.sampling_defaults = Sampling(**defaults)

    def _spelling(self, token: int) -> str:
        return self.piece(token).decode(errors="replace") if token >= 0 else ""

    def encode(self, text: str, *, control: bool) -> list[int]:
        return self._tokenize(text, control=control, framed=False)

    def encoder_input(self, text: str, second: None, limit: int | None) -> EncoderInput:
        tokens = self._tokenize(text, control=False, framed=True)
        if limit is not None and len(tokens) > limit:
            ends_specially = tokens[-1] in self.control_tokens.values()
            tokens = tokens[: limit - 1] + tokens[-1:] if ends_specially else tokens[:limit]
        return EncoderInput(tokens)

    def _tokenize(self, text: str, *, control: bool, framed: bool) -> list[int]:
        data = text.encode()
        capacity = len(data) + 8
        while True:
            buffer = (llama_cpp.llama_token * capacity)()
            count = llama_cpp.llama_tokenize(
                self._vocab, data, len(data), buffer, capacity, framed, control
            )
            if count >= 0:
                return list(buffer[:count])
            capacity = -count

    def piece(self, token: int) -> bytes:
        capacity = 64
        while token not in self._pieces:
            buffer = ctypes.create_string_buffer(capacity)
            length = llama_cpp.llama_token_to_piece(self._vocab, token, buffer, capacity, 0, True)
            if length >= 0:
                self._pieces[token] = buffer.raw[:length]
            capacity = -length
        return self._pieces[token]


def _metadata(model: llama_cpp.llama_model_p, key: str) -> str:
    buffer = ctypes.create_string_buffer(64)
    llama_cpp.llama_model_meta_val_str(model, key.encode(), buffer, len(buffer))
    return buffer.value.decode()
