"""Says what a model is before it is downloaded, from its settings and the start of its weights."""

import contextlib
import os
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from hostler.catalog.downloads.fetching import Listing
from hostler.catalog.downloads.sources import quantization_in
from hostler.catalog.downloads.transfer import Progress
from hostler.catalog.models.folders import looks_like_safetensors
from hostler.catalog.models.inspection import inspect, inspect_gguf_start
from hostler.catalog.models.projectors import is_projector
from hostler_sdk import Backend, HostlerError, ModelFacts

_START_BYTES = 2**18  # a GGUF has its settings before its vocabulary
_MAX_SETTINGS_BYTES = 2 * 2**20
_VOCABULARIES = ("tokenizer.json", "vocab.json")  # only their presence matters


@contextlib.contextmanager
def preview(
    listing: Listing, backends: Sequence[Backend], progress: Progress
) -> Iterator[ModelFacts]:
    """The facts' paths lead to sparse files of the true sizes, for as long as the block lasts."""
    # A large model has hundreds of shards, so one stands for all. The first and the last may hold
    # only embeddings, which say nothing of how the layers are quantised.
    shards = sorted(file for file in listing.sizes if _is_a_shard(file) and file != listing.model)
    typical = shards[1:-1] or shards
    shards.sort(key=lambda file: (file not in typical, -listing.sizes[file]))
    is_a_gguf = listing.model.lower().endswith(".gguf")
    shown = [file for file in listing.sizes if file not in shards[1:] and ".index." not in file]
    lengths = {file: _length_to_read(file, listing) for file in shown}
    starts = listing.read_starts({file: n for file, n in lengths.items() if n}, progress)
    if shards and looks_like_safetensors(head := starts[shards[0]].data):
        header_bytes = 8 + int.from_bytes(head[:8], "little")
        if header_bytes > len(head):
            starts |= listing.read_starts({shards[0]: header_bytes}, progress)
    with tempfile.TemporaryDirectory() as scratch:
        for file in shown:
            path = Path(scratch, "model.safetensors" if file in shards else file)
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.suffix == ".json":
                path.write_bytes(starts[file].data if file in starts else b"{}")
                continue
            size = path.write_bytes(starts[file].data if file in starts else b"")
            if not is_a_gguf or is_projector(file):
                os.truncate(path, max(size, listing.sizes[file]))
        with naming_only_files(Path(scratch)):
            if is_a_gguf:
                facts = _gguf_facts(listing, Path(scratch))
            else:
                facts = inspect(Path(scratch, listing.model), backends)
        if len(shards) > 1:
            size = sum(listing.sizes[shard] for shard in shards)
            parameters = facts.parameters * size // facts.size_bytes
            facts = replace(facts, size_bytes=size, parameters=parameters)
        yield facts


def _is_a_shard(file: str) -> bool:
    return file.endswith(".safetensors") and "/" not in file


def _length_to_read(file: str, listing: Listing) -> int:
    if file.endswith(".json"):
        is_of_use = file not in _VOCABULARIES and listing.sizes[file] <= _MAX_SETTINGS_BYTES
        return _MAX_SETTINGS_BYTES if is_of_use else 0
    holds_the_model = file == listing.model or file.endswith((".safetensors", ".bin"))
    return _START_BYTES if holds_the_model else 0


def _gguf_facts(listing: Listing, folder: Path) -> ModelFacts:
    projectors = [folder / file for file in listing.sizes if is_projector(file)]
    size = sum(size for file, size in listing.sizes.items() if not is_projector(file))
    facts = inspect_gguf_start(folder / listing.model)
    facts = replace(facts, parameters=size // 2)  # no more than it has at 16 bits each
    quantization = facts.quantization or quantization_in(listing.model)
    projector = next(iter(projectors), None)
    return replace(facts, size_bytes=size, quantization=quantization, projector=projector)


@contextlib.contextmanager
def naming_only_files(folder: Path) -> Iterator[None]:
    """For the errors about a folder that will be gone, and whose path means nothing to the user."""
    try:
        yield
    except HostlerError as error:
        message = error.message.replace(f"{folder}{os.sep}", "")
        raise HostlerError(error.code, message.replace(str(folder), "the repository")) from None
