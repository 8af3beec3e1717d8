"""What llama.cpp says that plans take on each card, and what its own fitting would put there.

It reads [[path, context size, settings], ...], and takes the fitting library as its argument.
"""

import ctypes
import json
import os
import sys
from pathlib import Path
from unittest import mock

import llama_cpp

from hostler_llama_cpp import native, sizes
from hostler_llama_cpp.native_log import LOG
from hostler_llama_cpp.settings import context_params

fitting = ctypes.CDLL(sys.argv[1], os.RTLD_LAZY)
Figures = ctypes.c_size_t * (2 * len(os.environ["PRETEND_CARDS"].split()))


def accounts(path, context_size, settings):
    context = llama_cpp.llama_context_default_params()
    for name, value in context_params(settings).items():
        setattr(context, name, value)
    context.n_ctx, context.n_seq_max = context_size, sizes.CHECKPOINTED_SLOTS + 1
    ours, theirs = Figures(), Figures()

    def account(name, params):
        fitting.account(name, ctypes.byref(params), ctypes.byref(context), ours)
        return "a model"

    with mock.patch.object(llama_cpp, "llama_model_load_from_file", account), LOG.muted():
        native.load_model(Path(path), settings, lambda _: None)
    with LOG.muted():
        fitting.account_when_fitted(os.fsencode(path), ctypes.byref(context), theirs)
    return {"taken": ours[1::2], "weights": sum(ours[::2]), "fitted_weights": sum(theirs[::2])}


print(json.dumps([accounts(*job) for job in json.load(sys.stdin)]))
