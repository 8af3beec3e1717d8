"""LocalAI's keys that hostler does not apply. One that could change an answer fails its model."""

import re
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from hostler.common.yaml_reader import Located

# In these tables, * matches anything, and "section.key" is a key within a section.

# These describe the model, or ask for what hostler does anyway.
_NOT_NEEDED = [
    "description",
    "usage",
    "license",
    "tags",
    "icon",
    "urls",
    "known_usecases",
    "known_*_modalities",
    "debug",
    "disable_log_stats",
    "f16",
    "cuda",
    "embeddings",
    "reranking",
    "prompt_cache_*",
    "template.use_tokenizer_template",
    "function.grammar",
    "function.automatic_tool_parsing_fallback",
    "function.disable_no_action",
    "function.return_name_in_function_response",
    "options.tool_parser",
    "options.reasoning_parser",
    "engine_args.tool_parser",
    "engine_args.reasoning_parser",
    "diffusers.cuda",
    "diffusers.enable_parameters",
    "diffusers.img2img",
]
# These decide speed and memory, or where the files come from. They get a warning.
_NO_EFFECT_ON_ANSWERS = {
    "hostler chooses its drafts itself": [
        "n_draft",
        "options.spec_*",
        "options.draft_*",
        "engine_args.speculative_*",
    ],
    "nothing is downloaded; use hostler pull": ["artifacts", "download_files"],
    "hostler plans memory and batches itself": [
        "numa",
        "low_vram",
        "no_kv_offloading",
        "no_mulmatq",
        "swap_space",
        "concurrency_groups",
        "options.parallel",
        "options.n_parallel",
        "options.cache_ram",
        "options.fit_*",
        "options.warmup",
        "options.cont_batching",
        "options.kv_unified",
        "options.cache_reuse",
        "engine_args.block_size",
        "engine_args.num_blocks",
        "engine_args.max_num_seqs",
        "engine_args.mem_fraction_static",
    ],
}
_UNEDITED = "Remove it, to get answers unedited"
_USUAL_SAMPLING = "Remove it, to sample by temperature, top_k, top_p and min_p"
_GO_TEMPLATE = (
    "Go templates are not interpreted. To use the model's own chat template, set "
    "use_tokenizer_template: true under template; or give one in Jinja as chat_template"
)
# All the rest, each with its remedy.
_CHANGES_ANSWERS = {
    "template.completion": "Remove it, and have clients send the whole prompt",
    "template.*": _GO_TEMPLATE,
    "roles": _GO_TEMPLATE,
    "function.*": "Remove it, to have calls read as the model's chat template writes them",
    "cutstrings": _UNEDITED,
    "extract_regex": _UNEDITED,
    "trimspace": _UNEDITED,
    "trimsuffix": _UNEDITED,
    "mirostat": _USUAL_SAMPLING,
    "typical_p": _USUAL_SAMPLING,
    "tfz": _USUAL_SAMPLING,
    "type": "Remove it, to let the model's files decide its type",
    "rope_scaling": "Remove it, to use the scaling in the model's files",
    "diffusers.*": "Remove it. Pictures are made from text, and edited by /v1/images/edits",
    "tts.*": "Remove it, and choose one of the model's own voices with voice",
    "options.*": "Remove it, or set what it does under backend_options",
    "engine_args.*": "Remove it, or set what it does under backend_options",
}
# The values with which one of those changes nothing after all.
_NEUTRAL = {
    "template.completion": r"\s*\{\{-?\s*\.Input\s*-?\}\}\s*",
    "mirostat": "0",
    "mirostat_eta": ".*",  # these two matter only with mirostat
    "mirostat_tau": ".*",
    "typical_p": r"1(\.0*)?",
    "tfz": r"1(\.0*)?",
    "type": "AutoModelForCausalLM|SentenceTransformer|cross-encoder",
    "diffusers.pipeline_type": r"(?!.*(ControlNet|Video|Depth))\w*Pipeline",  # the files say which
    "options.use_jinja": "true|1",
    "options.reasoning_format": "auto|deepseek",
}
_SECTIONS = ("template", "function", "options", "engine_args", "diffusers", "tts")
# Ours for these.
_RENAMED = {
    "step": "steps",
    "cfg_scale": "guidance",
    "diffusers.cfg_scale": "guidance",
    "diffusers.scheduler_type": "scheduler",
    "diffusers.clip_skip": "clip_skip",
    "tts.voice": "voice",
}
# Backends that their makers no longer keep, each with what to use.
RETIRED = {
    "vall-e-x": "For speech, use Kokoro: set parameters.model to kokoro, and remove backend",
    "petals": "Remove backend, to run the model on this machine; hostler search lists what fits",
}
_BARK_VOICE = re.compile(r"(v2/)?[a-z]{2}_speaker_\d")
KEYS = frozenset(
    pattern.partition(".")[0]
    for table in (_NOT_NEEDED, *_NO_EFFECT_ON_ANSWERS.values(), _CHANGES_ANSWERS, _NEUTRAL)
    for pattern in table
)


class Remark(NamedTuple):
    line: int
    text: str
    is_fatal: bool


def in_our_words(top: dict[str, Located], parameters: dict[str, Located]) -> None:
    """Changes a config's two levels, where LocalAI has another way to say the same."""
    for theirs, ours in _RENAMED.items():
        section, _, key = theirs.rpartition(".")
        holder = top[section].value if section in top else {} if section else top
        if isinstance(holder, dict) and key in holder and ours not in top:
            top[ours] = holder.pop(key)
    if "negative_prompt" in parameters and "negative_prompt" not in top:
        top["negative_prompt"] = parameters.pop("negative_prompt")
    model, backend = parameters.get("model"), top.get("backend")
    if model is None or backend is None or not isinstance(model.value, str):
        return
    if backend.value == "bark" and _BARK_VOICE.fullmatch(model.value):
        top.setdefault("voice", model)
        parameters["model"] = Located("suno/bark", model.line)
    if backend.value == "coqui" and model.value.startswith("tts_models/"):
        downloaded = f"~/.local/share/tts/{model.value.replace('/', '--')}"
        parameters["model"] = Located(downloaded, model.line)


def is_localai_key(key: str) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in KEYS)


def remarks_on(given: Mapping[str, Located], *, has_chat_template: bool) -> Iterator[Remark]:
    """One for each consequence, with the keys that share it."""
    flat = {key: item for section, whole in given.items() for key, item in _parts(section, whole)}
    own_template = flat.get("template.use_tokenizer_template")
    has_chosen_a_template = has_chat_template or _is(own_template and own_template.value, "true")
    groups: dict[tuple[str, bool], list[str]] = {}
    for key, item in flat.items():
        if not item.value or _matches(key, _NOT_NEEDED) or _is(item.value, _NEUTRAL.get(key)):
            continue
        harmless = [text for text, each in _NO_EFFECT_ON_ANSWERS.items() if _matches(key, each)]
        remedies = [text for each, text in _CHANGES_ANSWERS.items() if fnmatchcase(key, each)]
        if harmless:
            groups.setdefault((f"is not applied: {harmless[0]}.", False), []).append(key)
        elif not remedies:
            meant = " Did you mean chat_template?" * (key == "template")
            groups.setdefault((f"cannot have this value.{meant}", True), []).append(key)
        elif not (remedies[0] == _GO_TEMPLATE and has_chosen_a_template):
            problem = f"would change the answers, and is not supported. {remedies[0]}."
            groups.setdefault((problem, True), []).append(key)
    for (text, is_fatal), (first, *others) in groups.items():
        likewise = f" (with {', '.join(others)})" if others else ""
        yield Remark(flat[first].line, f"{first}{likewise} {text}", is_fatal)


def _parts(key: str, item: Located) -> Iterator[tuple[str, Located]]:
    if key in _SECTIONS and isinstance(item.value, dict):
        yield from ((f"{key}.{inner}", each) for inner, each in item.value.items())
    elif key == "options":  # words such as use_jinja:true
        for word in item.value if isinstance(item.value, list) else [item]:
            name, _, value = str(word.plain()).partition(":")
            yield f"options.{name}", Located(value or "true", word.line)
    else:
        yield key, item


def _matches(key: str, patterns: list[str]) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in patterns)


def _is(value: Any, pattern: str | None) -> bool:
    return bool(pattern and isinstance(value, str) and re.fullmatch(pattern, value, re.IGNORECASE))
