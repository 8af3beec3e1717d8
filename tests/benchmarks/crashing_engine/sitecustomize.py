"""Gives llama.cpp two bugs that a request can set off, since it has none that we know of."""

import ctypes
import os
import sys

IN_DECODE, IN_TOKENIZE = 7, 6  # these bytes; a parrot's token ids are its bytes


def plant_bugs():
    import llama_cpp

    decode, tokenize = llama_cpp.llama_decode, llama_cpp.llama_tokenize

    def crashing_decode(context, batch):
        if IN_DECODE in batch.token[: batch.n_tokens]:
            ctypes.string_at(0)
        return decode(context, batch)

    def crashing_tokenize(vocabulary, text, *more):
        if IN_TOKENIZE in text:
            os.abort()
        return tokenize(vocabulary, text, *more)

    llama_cpp.llama_decode, llama_cpp.llama_tokenize = crashing_decode, crashing_tokenize


if sys.orig_argv[-1].startswith("hostler_llama_cpp"):
    plant_bugs()
