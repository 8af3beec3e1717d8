"""BERT's tokenizer, built with the `tokenizers` package from a GGUF's vocabulary.

llama.cpp's own keeps only the first part of a letter that it decomposes, and drops every combining
mark. So Hangul and the Indic scripts lose their vowels, and different words get one vector.
"""

import re
from collections.abc import Container, Sequence

_CAPITALISED = re.compile("[A-Z][a-z]+")
_WORD_START = "\N{LOWER ONE EIGHTH BLOCK}"


class WordPiece:
    def __init__(
        self,
        texts: Sequence[str],
        special: Container[int],
        *,
        unknown: int,
        lowercase: bool | None,
        strip_accents: bool | None,
    ) -> None:
        """The last two are None where the GGUF does not say."""
        from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

        # A GGUF marks the pieces that start a word, and WordPiece those that continue one.
        ids = {
            text[1:] if text.startswith(_WORD_START) else f"##{text}": token
            for token, text in enumerate(texts)
            if token not in special
        }
        if lowercase is None:  # an uncased vocabulary has no word with a capital
            lowercase = not any(map(_CAPITALISED.fullmatch, ids))
        self._tokenizer = Tokenizer(models.WordPiece(ids | {"[UNK]": unknown}, unk_token="[UNK]"))
        self._tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        self._tokenizer.normalizer = normalizers.BertNormalizer(
            lowercase=lowercase, strip_accents=strip_accents
        )

    def encode(self, text: str) -> list[int]:
        # Unlike encode(), the batch form releases the GIL, so the engine keeps running.
        return list(self._tokenizer.encode_batch_fast([text])[0].ids)
