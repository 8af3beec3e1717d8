"""The keys of a model config: ours with their types, and LocalAI's that we lack."""

from typing import Annotated, Any

from pydantic import Field


def _between(low: float, high: float) -> Any:
    return Annotated[float, Field(ge=low, le=high)]


_Count = Annotated[int, Field(ge=-1, lt=2**31)]

TOP_LEVEL: dict[str, Any] = {
    "name": Annotated[str, Field(min_length=1)],
    "backend": list[str],
    "fallback": bool,
    "context_size": _Count,
    "threads": Annotated[int, Field(ge=0, le=4096)],
    "stopwords": list[str],
    "chat_template": str,
    "aliases": list[Annotated[str, Field(min_length=1)]],
    "system_prompt": str,
    "truncate": bool,
    "mmproj": str,
    "lora_adapter": str,
    "lora_scale": _between(-100, 100),
    "imported_from": str,
    "pinned": bool,
    "check_memory": bool,
}
PARAMETERS: dict[str, Any] = {
    "model": str,
    "max_tokens": _Count,
    "temperature": _between(0, 2),
    "top_k": _Count,
    "top_p": _between(0, 1),
    "min_p": _between(0, 1),
    "repeat_penalty": _between(0, 10),
    "frequency_penalty": _between(-2, 2),
    "presence_penalty": _between(-2, 2),
    "seed": Annotated[int, Field(ge=-(2**63), lt=2**63)],
    "logit_bias": dict[Annotated[int, Field(ge=0, lt=2**32)], _between(-100, 100)],  # type: ignore[misc]
}
SECTIONS = ("parameters", "backend_options", "template", "options")

# These describe the model, or ask for what hostler does anyway.
HARMLESS = frozenset(
    {
        "description",
        "usage",
        "license",
        "tags",
        "icon",
        "urls",
        "known_usecases",
        "f16",
        "embeddings",
        "reranking",
    }
)

_UNEDITED = "answers come back unedited"
_OWN_TEMPLATE = "the model's own chat template is used; chat_template overrides it"
_ONE_ADAPTER = "only lora_adapter is applied, at lora_scale"
_NO_DOWNLOAD = "nothing is downloaded; use hostler pull"
_USUAL_SAMPLING = "temperature, top_k, top_p and min_p apply"
# LocalAI's keys that hostler cannot honour, each with what happens instead.
UNSUPPORTED = {
    "draft_model": "the main model runs alone",
    "n_draft": "the main model runs alone",
    "function": "tool calls follow the model's own chat template",
    "grammar": "answers are not constrained by it",
    "roles": _OWN_TEMPLATE,
    "cutstrings": _UNEDITED,
    "extract_regex": _UNEDITED,
    "trimspace": _UNEDITED,
    "trimsuffix": _UNEDITED,
    "lora_adapters": _ONE_ADAPTER,
    "lora_scales": _ONE_ADAPTER,
    "lora_base": "parameters.model is the base",
    "artifacts": _NO_DOWNLOAD,
    "download_files": _NO_DOWNLOAD,
    "engine_args": "set backend_options instead",
    "type": "the model's files decide its type",
    "rope_scaling": "the scaling in the model's own files applies",
    "batch": "hostler sizes batches itself",
    "mirostat": _USUAL_SAMPLING,
    "mirostat_eta": _USUAL_SAMPLING,
    "mirostat_tau": _USUAL_SAMPLING,
    "typical_p": _USUAL_SAMPLING,
    "tfz": _USUAL_SAMPLING,
}
GO_TEMPLATE_WARNING = f"Go templates are not interpreted, so {_OWN_TEMPLATE}."
