"""search: well-known models that fit this machine, and the Hub's."""

import threading
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from hostler.cli import options
from hostler.cli.display import print_json, print_table, say
from hostler.common.units import format_bytes

if TYPE_CHECKING:
    from huggingface_hub import ModelInfo

    from hostler_sdk import Hardware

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


def search(
    word: Annotated[
        str, typer.Argument(help="A part of a name, or an ability such as code or pictures.")
    ] = "",
    as_json: options.Json = False,
) -> None:
    """List well-known models that fit this machine. With a word, also ask the Hub."""
    machine = _machine()
    known = [row for row in _known(machine) if word.lower() in _words_of(row)]
    rows = known + _on_the_hub(word, machine) if word else [row for row in known if row["fits"]]
    if as_json:
        print_json(rows)
    elif rows:
        _print(rows)
        say("To try one: hostler run NAME. For closer figures: hostler doctor NAME")
    else:
        say(f"Nothing was found for {word!r}. hostler search, with no word, lists what fits here.")


def suggest(folder: Path | None) -> None:
    """For `run` with no model."""
    from hostler.cli.local import open_catalog

    say("Name a model, as in: hostler run NAME")
    if here := [entry.name for entry in open_catalog(folder)[0].entries() if not entry.error]:
        say(f"You have {', '.join(here[:10])}{' and more' * (len(here) > 10)}.")
    machine = _machine()
    vram = sum(gpu.total_bytes for gpu in machine.gpus)
    by_family = {}
    for row in _known(machine):  # a family's larger models come later, and win
        is_quick = row["parameters"] < _QUICK_ON_A_CPU or row["memory_bytes"] < vram
        if row["fits"] and is_quick and "chat" in row["abilities"]:
            by_family[row["name"].partition(":")[0]] = row
    say("These suit this machine, and hostler search lists more:")
    _print(list(by_family.values())[:_SUGGESTIONS])


def _machine() -> "Hardware":
    from hostler.backends.discovery import discover
    from hostler.backends.queries import EngineQueries

    return EngineQueries(discover()).hardware()


def _known(machine: "Hardware") -> list[Row]:
    from hostler.catalog.downloads.library import library

    return [
        {"name": model.name, "source": "hostler", "repository": model.repository}
        | {"abilities": model.abilities, "licence": model.licence, "context": model.context or None}
        | _sizes(model.parameters, machine, quantised="chat" in model.abilities)
        for model in library().values()
    ]


def _words_of(row: Row) -> str:
    return " ".join([row["name"], row["repository"], *row["abilities"]]).lower()


def _sizes(parameters: float | None, machine: "Hardware", *, quantised: bool) -> Row:
    from hostler.planning import sizing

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


def _on_the_hub(word: str, machine: "Hardware") -> list[Row]:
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
        say("The Hub could not be searched, so these are only the models that hostler knows.")
        return []
    return [_row_of(model, machine) for model in found[0] if model.gguf or model.safetensors]


def _row_of(model: "ModelInfo", machine: "Hardware") -> Row:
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


def _print(rows: list[Row]) -> None:
    def cells(row: Row) -> list[str]:
        sizes = [
            format_bytes(row[key]) if row[key] else "" for key in ("size_bytes", "memory_bytes")
        ]
        fits = {True: "yes", False: "no", None: ""}[row["fits"]]
        return [row["name"], *sizes, fits, ", ".join(row["abilities"]), row["licence"]]

    print_table(("NAME", "SIZE", "MEMORY", "FITS", "ABILITIES", "LICENCE"), list(map(cells, rows)))
