"""Turns a YAML file in LocalAI's form into model configs."""

import difflib
import functools
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from hostler.backends.registry import Plugins
from hostler.catalog.models import config_keys as keys
from hostler.catalog.models.builtin_templates import BUILTIN_TEMPLATES
from hostler.yaml_reader import ConfigError, Located, read_documents, read_text

_NAME_LINE = re.compile(r"""(?m)^(?:- )?name:[ \xa0]*["']?([^\s"'#]+)""")


@dataclass(frozen=True)
class LoadSettings:
    """The part of a config that only a new process can apply."""

    backends: tuple[str, ...] = ()
    fallback: bool = True
    context_size: int = 0  # 0: hostler chooses; -1: the trained length
    threads: int = 0
    chat_template: str = ""
    check_memory: bool = True
    lora_scale: float = 1.0
    options: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # by backend
    # The option keys that were set outside backend_options, for whichever backend runs.
    shared_options: frozenset[str] = frozenset()


@dataclass(frozen=True)
class ModelConfig:
    name: str = ""
    origin: str = ""  # file and line
    model: str = ""
    aliases: tuple[str, ...] = ()
    mmproj: str = ""
    lora_adapter: str = ""
    system_prompt: str = ""
    truncate: bool = False
    imported_from: str = ""
    given: Mapping[str, tuple[Any, int]] = field(default_factory=dict)  # each key's value and line
    load: LoadSettings = LoadSettings()
    sampling: Mapping[str, Any] = field(default_factory=dict)
    max_tokens: int = 0
    stop: tuple[str, ...] = ()
    pinned: bool = False
    template_file: Path | None = None
    warnings: tuple[str, ...] = ()
    error: str = ""

    @property
    def file(self) -> Path:
        return Path(re.sub(r":\d+$", "", self.origin))


def read_configs(path: Path, plugins: Plugins) -> list[ModelConfig]:
    """A config that is wrong comes back with `error` set, under its own name or else the file's."""
    try:
        documents = [each for each in read_documents(path) if each.value is not None]
    except ConfigError as error:
        return [
            ModelConfig(name=name, origin=str(path), error=str(error))
            for name in _names_in_broken(path)
        ]
    except OSError as error:
        message = f"Cannot read {path}: {error.strerror}."
        return [ModelConfig(name=path.stem, origin=str(path), error=message)]
    items: list[Located] = []
    for document in documents:
        if isinstance(document.value, list):
            items += document.value
        else:
            items.append(document)
    return [_Parser(path, plugins).parse(item) for item in items]


def _names_in_broken(path: Path) -> list[str]:
    """The model names in a file that does not parse.

    A request for one of them then gets the syntax error, and not "no such model".
    """
    try:
        text = read_text(path)
    except ConfigError:
        text = ""
    names = list(dict.fromkeys(_NAME_LINE.findall(text)))
    return names or [path.stem]


@functools.cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def _readings(value: Any) -> Iterator[Any]:
    """What a value may mean: itself, or "Q8_0" for "q8_0", "a" for ["a"], "3,1" for [3, 1]."""
    yield value
    if isinstance(value, str):
        yield from (value.lower(), [value], value.split(","))


class _Parser:
    def __init__(self, path: Path, plugins: Plugins) -> None:
        self._path = path
        self._plugins = plugins
        self._option_keys = {key for backend in plugins.backends for key in backend.options}
        self._values: dict[str, Any] = {}
        self._lines: dict[str, int] = {}
        self._given: dict[str, tuple[Any, int]] = {}
        self._options: dict[str, dict[str, Any]] = {}
        self._warnings: list[str] = []

    def parse(self, item: Located) -> ModelConfig:
        origin = f"{self._path}:{item.line}"
        name = self._path.stem
        try:
            top = self._section("a model's config", item)
            if "name" in top:
                name = self._typed("name", top["name"], keys.TOP_LEVEL["name"])
                origin = f"{self._path}:{top['name'].line}"
            self._read(top)
            return self._build(name, origin)
        except ConfigError as error:
            return ModelConfig(name=name, origin=origin, error=str(error))

    def _warn(self, line: int, text: str) -> None:
        self._warnings.append(f"{self._path}:{line}: {text}")

    def _section(self, what: str, item: Located | None) -> dict[str, Located]:
        if item is None:
            return {}
        if not isinstance(item.value, dict):
            raise ConfigError(self._path, item.line, f"{what} must be lines of key: value.")
        return {key: each for key, each in item.value.items() if each.value is not None}

    def _typed(self, key: str, item: Located, kind: Any) -> Any:
        problems = []
        for reading in _readings(item.plain()):
            try:
                return _adapter(kind).validate_python(reading)
            except ValidationError as error:
                problems.append(error.errors()[0]["msg"])
        shown = str(item.plain())[:80]
        raise ConfigError(self._path, item.line, f"{key} cannot be {shown!r}. {problems[0]}.")

    def _read(self, top: dict[str, Located]) -> None:
        parameters = self._section("parameters", top.get("parameters"))
        for key, item in top.items():
            if key not in keys.SECTIONS:
                self._read_key(key, item, in_parameters=False, twin=parameters.get(key))
        for key, item in parameters.items():
            self._read_key(key, item, in_parameters=True, twin=top.get(key))
        for name, item in self._section("backend_options", top.get("backend_options")).items():
            self._read_backend_options(name, item)
        templates = self._section("template", top.get("template"))
        go_templates = [f"template.{key}" for key in templates if key != "use_tokenizer_template"]
        if go_templates:
            warning = f"{', '.join(go_templates)}: {keys.GO_TEMPLATE_WARNING}"
            self._warn(top["template"].line, warning)
        if "options" in top:
            words = self._typed("options", top["options"], list[str])
            unsupported = [word for word in words if not word.startswith("use_jinja")]
            if unsupported:
                warning = f"options {', '.join(unsupported)}: not supported, so defaults apply."
                self._warn(top["options"].line, warning)

    def _read_key(
        self, key: str, item: Located, *, in_parameters: bool, twin: Located | None
    ) -> None:
        """`twin` is the same key in the other place, if both the top and `parameters` have it."""
        kind = keys.PARAMETERS.get(key) or keys.TOP_LEVEL.get(key)
        if kind is None and key not in self._option_keys:
            if key in keys.UNSUPPORTED:
                self._warn(item.line, f"{key} is not supported: {keys.UNSUPPORTED[key]}.")
            elif key not in keys.HARMLESS:
                known = [*keys.TOP_LEVEL, *keys.PARAMETERS, *keys.SECTIONS, *self._option_keys]
                self._warn(item.line, _unknown(key, known))
            return
        belongs_in_parameters = key in keys.PARAMETERS
        if in_parameters != belongs_in_parameters:
            place = "at the top level" if in_parameters else "under parameters"
            if twin is not None or key == "name":
                self._warn(item.line, f"{key} belongs {place}. This one is ignored.")
                return
            self._warn(item.line, f"{key} belongs {place}. It is honoured all the same.")
        self._lines[key] = item.line
        self._given[key] = item.plain(), item.line
        if kind is None:
            self._read_shared_option(key, item)
        else:
            self._values[key] = self._typed(key, item, kind)
            self._given[key] = self._values[key], item.line

    def _read_shared_option(self, key: str, item: Located) -> None:
        """Gives the value to each backend that accepts it. It is an error only if none does."""
        takers = [backend for backend in self._plugins.backends if key in backend.options]
        refusals = []
        for backend in takers:
            try:
                value = self._typed(key, item, backend.options[key])
                self._options.setdefault(backend.name, {})[key] = value
            except ConfigError as error:
                refusals.append(error)
        if len(refusals) == len(takers):
            raise refusals[0]

    def _read_backend_options(self, name: str, section: Located) -> None:
        backend = self._plugins.find(name)
        if backend is None:
            self._warn(
                section.line, f"backend_options.{name} is ignored: no such backend is installed."
            )
            return
        for key, item in self._section(f"backend_options.{name}", section).items():
            if key in backend.options:
                value = self._typed(key, item, backend.options[key])
                self._options.setdefault(backend.name, {})[key] = value
                self._given[f"{backend.name}.{key}"] = value, item.line
            else:
                self._warn(item.line, f"{backend.name}: {_unknown(key, backend.options)}")

    def _chat_template(self) -> tuple[str, Path | None]:
        text = self._values.get("chat_template", "")
        if not text or "{{" in text or "{%" in text:
            return text, None
        if text.lower() in BUILTIN_TEMPLATES:
            return BUILTIN_TEMPLATES[text.lower()], None
        file = resolve_path(text, self._path.parent)
        try:
            return read_text(file), file
        except (OSError, ValueError, ConfigError):
            message = (
                f"chat_template is not Jinja, one of {', '.join(BUILTIN_TEMPLATES)}, "
                f"or a readable file: {file}"
            )
            raise ConfigError(self._path, self._lines["chat_template"], message) from None

    def _build(self, name: str, origin: str) -> ModelConfig:
        values = self._values
        if "lora_scale" in values and not values.get("lora_adapter"):
            self._warn(self._lines["lora_scale"], "lora_scale is ignored without lora_adapter.")
        template, template_file = self._chat_template()
        sampling_keys = [key for key in keys.PARAMETERS if key not in ("model", "max_tokens")]
        sampling = {key: values[key] for key in sampling_keys if key in values}
        # LocalAI's ways of saying "not set".
        for key, unset in (("seed", -1), ("repeat_penalty", 0)):
            if sampling.get(key) == unset:
                del sampling[key]
        if sampling.get("top_k") == -1:
            sampling["top_k"] = 0
        load = LoadSettings(
            backends=tuple(filter(None, values.get("backend", ()))),
            fallback=values.get("fallback", True),
            context_size=values.get("context_size", 0),
            threads=values.get("threads", 0),
            chat_template=template,
            check_memory=values.get("check_memory", True),
            lora_scale=values.get("lora_scale") or 1.0,  # LocalAI takes 0 for "not set"
            options=self._options,
            shared_options=frozenset(self._lines.keys() - values.keys()),
        )
        return ModelConfig(
            name=name,
            origin=origin,
            model=values.get("model", ""),
            aliases=tuple(values.get("aliases", ())),
            mmproj=values.get("mmproj", ""),
            lora_adapter=values.get("lora_adapter", ""),
            system_prompt=values.get("system_prompt", ""),
            truncate=values.get("truncate", False),
            imported_from=values.get("imported_from", ""),
            given=self._given,
            load=load,
            sampling=sampling,
            max_tokens=max(0, values.get("max_tokens", 0)),
            stop=tuple(values.get("stopwords", ())),
            pinned=values.get("pinned", False),
            template_file=template_file,
            warnings=tuple(self._warnings),
        )


def inherited(config: ModelConfig, base: ModelConfig) -> ModelConfig:
    """For a config whose model is another config: what it leaves unset is as in that one."""

    def filled(own: Any, other: Any, default: Any) -> Any:
        unset = [key for key, value in vars(own).items() if value == getattr(default, key)]
        return replace(own, **{key: getattr(other, key) for key in unset})

    whole: ModelConfig = filled(config, base, ModelConfig())
    return replace(
        whole,
        load=filled(config.load, base.load, LoadSettings()),
        sampling={**base.sampling, **config.sampling},
        aliases=config.aliases,
        imported_from=config.imported_from,
    )


def resolve_path(text: str, folder: Path) -> Path:
    return Path.home() / text[2:] if text.startswith("~/") else folder / text


def _unknown(key: str, known: Iterable[str]) -> str:
    guesses = difflib.get_close_matches(key.lower(), list(known), n=1, cutoff=0.7)
    hint = f" Did you mean {guesses[0]}?" if guesses else ""
    return f"the unknown key {key!r} is ignored.{hint}"
