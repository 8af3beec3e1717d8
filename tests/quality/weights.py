"""The real models, as GGUFs that llama.cpp's converter makes once."""

import tempfile
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock
from platformdirs import user_cache_path

from tests.support import llama_source, models


class Model(NamedTuple):
    title: str
    repository: str
    lacks: str  # the kind of task that it was not trained for


MODELS = {
    "granite4": Model("Granite 4", "ibm-granite/granite-4.0-350m", "thinking"),
    "granite3": Model("Granite 3", "ibm-granite/granite-3.1-1b-a400m-instruct", "thinking"),
    "smollm3": Model("SmolLM3", "HuggingFaceTB/SmolLM3-3B", "infill"),
}


def gguf(model):
    repository = MODELS[model].repository
    cache = user_cache_path("hostler-tests", ensure_exists=True)
    path = cache / f"{repository.partition('/')[2]}-q8_0.gguf"
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            folder = models.download(repository)
            with tempfile.TemporaryDirectory(dir=cache) as scratch:
                made = llama_source.convert(folder, Path(scratch, path.name), "--outtype", "q8_0")
                made.rename(path)  # last, so that an interrupted run leaves no partial file
    return path
