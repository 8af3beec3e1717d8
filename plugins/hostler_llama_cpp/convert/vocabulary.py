"""A tokenizer.json as GGUF metadata."""

import json
import re
from pathlib import Path

from gguf import GGUFWriter, TokenType

from hostler_sdk import LoadError, Tokenizer

# llama.cpp splits text by a named rule. The right one is found by trying each on the probes.
_SPLITTING_RULES = (
    "smollm",
    "qwen2",
    "llama-bpe",
    "tekken",
    "gpt-2",
    "gpt-4o",
    "deepseek-llm",
    "deepseek-coder",
)
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")

_PROBES = (
    "Hello, world! It's a test: we'll see what THEY'RE doing, won't we?",
    "In 2024, 1234567 people paid $3.50 (or 12%) for   3 items,\n  42 of them late.",
    "def snake_case(camelCaseName):\n\tif x >= 10:\n        return {'a': [1, 2]}  # done\r\n\r\n\n",
    "Größe, naïve café, Привет, мир! 你好，世界。こんにちは 안녕하세요 مرحبا 😀🚀",  # noqa: RUF001
    "path/to/file.txt https://example.org/a?b=c&d=e ... --- ***bold***  \n\n   end ",
)


class Vocabulary:
    probes: tuple[str, ...] = _PROBES

    def __init__(self, folder: Path, tokenizer: Tokenizer, size: int) -> None:
        source = json.loads((folder / "tokenizer.json").read_bytes())
        model = source["model"]
        self._byte_level = "ByteLevel" in json.dumps(source.get("decoder"))
        covers_bytes = self._byte_level or model.get("byte_fallback")
        if model.get("type", "BPE") != "BPE" or not covers_bytes:
            raise LoadError(
                "cannot convert it to GGUF: its tokenizer is not byte-level or byte-fallback BPE"
            )
        self.rules = _SPLITTING_RULES if self._byte_level else ("default",)
        self._tokenizer = tokenizer
        self._merges = [
            merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]
        ]

        entries = {token: (text, self._kind(text)) for text, token in model["vocab"].items()}
        for added in source.get("added_tokens", ()):
            if not _BYTE_TOKEN.fullmatch(added["content"]):
                kind = TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
                entries[added["id"]] = (added["content"], kind)
        if max(entries) >= size:
            raise LoadError(
                f"its tokenizer has {max(entries) + 1} tokens, but the model has only {size}"
            )
        self._entries = [
            entries.get(token, (f"[PAD{token}]", TokenType.UNUSED)) for token in range(size)
        ]

    def _kind(self, text: str) -> TokenType:
        is_byte = not self._byte_level and _BYTE_TOKEN.fullmatch(text)
        return TokenType.BYTE if is_byte else TokenType.NORMAL

    def write(self, writer: GGUFWriter, rule: str) -> None:
        tokenizer = self._tokenizer
        writer.add_tokenizer_model("gpt2" if self._byte_level else "llama")
        writer.add_tokenizer_pre(rule)
        writer.add_token_list([text for text, _ in self._entries])
        writer.add_token_types([int(kind) for _, kind in self._entries])
        if self._byte_level:
            writer.add_token_merges([" ".join(merge) for merge in self._merges])
        else:
            # This kind of vocabulary has no merge list: the pair with the best score merges first.
            ranks = {
                "".join(merge): rank for rank, merge in reversed(list(enumerate(self._merges)))
            }
            writer.add_token_scores(
                [-float(ranks.get(text, len(self._merges))) for text, _ in self._entries]
            )
            writer.add_add_space_prefix(tokenizer.strips_leading_space)

        named = {
            key: tokenizer.control_tokens.get(text)
            for key, text in tokenizer.template_tokens.items()
        }
        start = tokenizer.start_tokens[0] if tokenizer.start_tokens else named.get("bos_token")
        if start is not None:
            writer.add_bos_token_id(start)
        writer.add_add_bos_token(bool(tokenizer.start_tokens))
        ends = sorted(
            tokenizer.end_tokens, key=lambda token: (token != named.get("eos_token"), token)
        )
        adders = (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id)
        for add, token in zip(adders, ends, strict=False):
            add(token)
        if tokenizer.chat_template:
            writer.add_chat_template(tokenizer.chat_template)
