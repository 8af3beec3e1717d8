"""Well-known models and the Hub's, with whether each fits a machine."""

import threading
from typing import TYPE_CHECKING, Any

from hostler.catalog.downloads.library import find_source, library
from hostler.common.units import format_bytes
from hostler.planning import sizing
from hostler_sdk import Hardware

if TYPE_CHECKING:
    from huggingface_hub import ModelInfo

HUB_FAILED = "The Hub could not be searched, so these are only the models that hostler knows."
Row = dict[str, Any]
_HUB_SECONDS = 5
_HUB_RESULTS = 15
_SUGGESTIONS = 4
_QUICK_ON_A_CPU = 5e9  # parameters
_ABILITIES_ON_THE_HUB = {
    "text-generation": ["chat"],
    "image-text-to-text": ["chat", "pictures"],
    "sentence-similarity": ["embeddings"],
    "feature-extraction": ["embeddings"],
    "text-ranking": ["reranking"],
    "automatic-speech-recognition": ["transcription"],
    "text-to-speech": ["speech"],
    "text-to-image": ["drawing"],
}


def suggestions(machine: Hardware) -> list[Row]:
    vram = sum(gpu.total_bytes for gpu in machine.gpus)
    by_family = {}
    for row in known(machine):  # a family's larger models come later, and win
        is_quick = row["parameters"] < _QUICK_ON_A_CPU or row["memory_bytes"] < vram
        if row["fits"] and is_quick and "chat" in row["abilities"]:
            by_family[row["name"].partition(":")[0]] = row
    return list(by_family.values())[:_SUGGESTIONS]


def known(machine: Hardware, word: str = "") -> list[Row]:
    rows = (
        {"name": model.name, "source": "hostler", "repository": model.repository}
        | {"abilities": model.abilities, "licence": model.licence, "context": model.context or None}
        | _sizes(model.parameters, machine, quantised="chat" in model.abilities)
        for model in library().values()
    )
    return [row for row in rows if word.lower() in _words_of(row)]


def as_typed(word: str, found: list[Row], machine: Hardware) -> list[Row]:
    """A name that can be pulled is offered even if no search has found it."""
    source = find_source(word)
    if source is None or any(row["name"] == source.name for row in found):
        return []
    row: Row = {"name": word, "abilities": [], "licence": ""}
    return [row | _sizes(None, machine, quantised=False)]


def why_it_fits(row: Row, machine: Hardware) -> str:
    if row["fits"] is None:
        return "Whether it fits is checked before the download."
    vram = sizing.memory_beside_the_ram(machine)
    has = f"{format_bytes(machine.total_ram_bytes)} of RAM"
    has += f" and {format_bytes(vram)} on its GPU" * bool(vram)
    verdict = "Fits" if row["fits"] else "Too large"
    return (
        f"{verdict}: it takes about {format_bytes(row['memory_bytes'])}, and the server has {has}."
    )


def _words_of(row: Row) -> str:
    return " ".join([row["name"], row["repository"], *row["abilities"]]).lower()


def _sizes(parameters: float | None, machine: Hardware, *, quantised: bool) -> Row:
    if not parameters:
        return dict.fromkeys(("parameters", "quantization", "size_bytes", "memory_bytes", "fits"))
    fitting = sizing.quantizations_that_fit(parameters, machine)
    quantization = (fitting or [sizing.USUAL])[0]
    weights = sizing.weight_bytes(parameters, quantization)
    size = weights if quantised else int(4 * parameters)
    return {
        "parameters": int(parameters),
        "quantization": quantization if quantised else None,
        "size_bytes": size,
        "memory_bytes": sizing.rough_memory(parameters, quantization) - weights + size,
        "fits": bool(fitting),
    }


def on_the_hub(word: str, machine: Hardware) -> list[Row] | None:
    """None if it cannot be searched."""
    import huggingface_hub as hub

    found: list[list[ModelInfo]] = []

    def ask() -> None:
        facts: Any = ["gguf", "safetensors", "pipeline_tag", "tags"]
        try:
            results = hub.list_models(
                search=word, sort="downloads", limit=_HUB_RESULTS, expand=facts
            )
            found.append(list(results))
        except Exception:  # whatever the cause, the known models are still worth listing
            return

    # On a thread, since that call takes no time-out.
    asking = threading.Thread(target=ask, daemon=True)
    asking.start()
    asking.join(_HUB_SECONDS)
    if not found:
        return None
    return [_row_of(model, machine) for model in found[0] if model.gguf or model.safetensors]


def _row_of(model: "ModelInfo", machine: Hardware) -> Row:
    gguf = model.gguf or {}
    parameters = gguf.get("total") or (model.safetensors and model.safetensors.total)
    licences = [tag.partition(":")[2] for tag in model.tags or () if tag.startswith("license:")]
    abilities = _ABILITIES_ON_THE_HUB.get(model.pipeline_tag or "", [])
    row: Row = {"name": model.id, "source": "hub", "repository": model.id, "abilities": abilities}
    row |= {"licence": "".join(licences[:1]), "context": gguf.get("context_length")}
    row |= _sizes(parameters or None, machine, quantised=bool(gguf) or "chat" in abilities)
    if row["quantization"]:  # or a pull would take its default, and not what these figures are for
        row["name"] = f"{model.id}:{row['quantization']}"
    return row
