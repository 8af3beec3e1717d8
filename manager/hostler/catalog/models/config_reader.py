"""Reads a YAML file in LocalAI's form into model configs."""

import difflib
import functools
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from hostler.backends.registry import Plugins
from hostler.catalog.models import config_keys as keys
from hostler.catalog.models import localai_keys
from hostler.catalog.models.config import ModelConfig, Setting, build_config, resolve_path
from hostler.common.yaml_reader import ConfigError, Located, read_documents, read_text
from hostler_sdk import Backend

_NAME_LINE = re.compile(r"""(?m)^(?:- )?name:[ \xa0]*["']?([^\s"'#]+)""")
_MAX_PROBLEMS = 10  # in one message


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


def config_of(values: Mapping[str, Any], path: Path, plugins: Plugins) -> ModelConfig:
    """For the settings that came with a pull. `path` is where they are kept."""

    def located(value: Any) -> Located:
        is_a_table = isinstance(value, Mapping)
        return Located(
            {key: located(each) for key, each in value.items()} if is_a_table else value, 1
        )

    return replace(_Parser(path, plugins).parse(located(values)), name="", origin="")


def template_file(chat_template: str, folder: Path) -> Path | None:
    """None if the key's value is Jinja, or the name of a built-in template."""
    is_inline = "{{" in chat_template or "{%" in chat_template
    if not chat_template or is_inline or chat_template.lower() in BUILTIN_TEMPLATES:
        return None
    return resolve_path(chat_template, folder)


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
def _validator(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def _readings(value: Any) -> Iterator[Any]:
    """What a value may mean: itself, or "Q8_0" for "q8_0", "a" for ["a"], "3,1" for [3, 1]."""
    yield value
    if isinstance(value, str):
        yield from (value.lower(), [value], value.split(","))


class _Parser:
    """Goes on after a mistake, so that the user hears of all of them at once."""

    def __init__(self, path: Path, plugins: Plugins) -> None:
        self._path = path
        self._plugins = plugins
        self._option_keys = {key for backend in plugins.backends for key in backend.options}
        self._settings: dict[str, Setting] = {}
        self._localai: dict[str, Located] = {}
        self._warnings: list[str] = []
        self._problems: list[tuple[int, str]] = []

    def parse(self, item: Located) -> ModelConfig:
        top = self._section("a model's config", item)
        parameters = self._section("parameters", top.pop("parameters", None))
        backends = self._section("backend_options", top.pop("backend_options", None))
        localai_keys.in_our_words(top, parameters)
        for key, each in top.items():
            self._read_key(key, each, in_parameters=False, twin=parameters.get(key))
        for key, each in parameters.items():
            self._read_key(key, each, in_parameters=True, twin=top.get(key))
        for backend, section in backends.items():
            self._read_backend_options(backend, section)
        self._check_backends(top.get("backend"))
        has_template = "chat_template" in self._settings
        for remark in localai_keys.remarks_on(self._localai, has_chat_template=has_template):
            (self._fail if remark.is_fatal else self._warn)(remark.line, remark.text)

        name, origin = self._path.stem, self._place(item.line)
        if (named := self._settings.get("name")) and named.value:
            name, origin = named.value, named.place
        config = build_config(name, origin, self._settings, tuple(self._warnings))
        # A wrong config keeps its aliases, or another model could answer in its place.
        problems = sorted(self._problems)[:_MAX_PROBLEMS]
        error = "\n".join(f"{self._place(line)}: {text}" for line, text in problems)
        return replace(config, error=error, imported_from="") if error else config

    def _check_backends(self, item: Located | None) -> None:
        name = item.value if item and isinstance(item.value, str) else ""
        if item is None or self._plugins.find(name):
            return
        if instead := localai_keys.RETIRED.get(name):
            self._fail(item.line, f"backend: {name} is no longer kept by its makers. {instead}.")
        elif name == "coqui":
            self._fail(item.line, "backend: coqui is a plugin. Install hostler's examples/coqui.")

    def _place(self, line: int) -> str:
        return f"{self._path}:{line}"

    def _warn(self, line: int, text: str) -> None:
        self._warnings.append(f"{self._place(line)}: {text}")

    def _fail(self, line: int, text: str) -> None:
        self._problems.append((line, text))

    def _section(self, what: str, item: Located | None) -> dict[str, Located]:
        if item is None or item.value is None:
            return {}
        if not isinstance(item.value, dict):
            self._fail(item.line, f"{what} must be lines of key: value.")
            return {}
        return dict(item.value)

    def _typed(self, key: str, item: Located, kind: Any) -> Any:
        """Raises ValueError, with the message for the user."""
        if item.value is None:
            return None
        problems = []
        for reading in _readings(item.plain()):
            try:
                return _validator(kind).validate_python(reading)
            except ValidationError as error:
                problems.append(error.errors()[0]["msg"])
        raise ValueError(f"{key} cannot be {str(item.plain())[:80]!r}. {problems[0]}.")

    def _read_key(
        self, key: str, item: Located, *, in_parameters: bool, twin: Located | None
    ) -> None:
        """`twin` is the same key in the other place, if both the top and `parameters` have it."""
        kind = keys.PARAMETERS.get(key) or keys.TOP_LEVEL.get(key)
        if kind is None and key not in self._option_keys:
            self._read_foreign_key(key, item)
            return
        if in_parameters != (key in keys.PARAMETERS):
            belongs = f"{key} belongs {'at the top level' if in_parameters else 'under parameters'}"
            if key == "name":
                self._fail(item.line, f"{belongs}. Did you mean model?")
                return
            if twin is not None and twin.value is not None:
                if item.value is not None and item.plain() != twin.plain():
                    self._fail(item.line, f"{belongs}, where line {twin.line} sets it. Keep one.")
                return
            self._warn(item.line, f"{belongs}. It is honoured all the same.")
        elif item.value is None and twin is not None:
            return
        if kind is None:
            takers = [backend for backend in self._plugins.backends if key in backend.options]
            self._read_option(key, key, item, takers)
            return
        try:
            value = self._typed(key, item, kind)
            if key == "repeat_penalty" and value == 0:  # it divides, so 0 can only mean "not set"
                value = None
            self._settings[key] = Setting(value, self._place(item.line), self._resolved(key, value))
        except ValueError as error:
            self._fail(item.line, str(error))

    def _resolved(self, key: str, value: Any) -> Any:
        """A path counts from the file that has it, also for a config that inherits it."""
        folder = self._path.parent
        if key in ("mmproj", "lora_adapter"):
            return resolve_path(value, folder) if value else None
        if key == "lora_adapters" and value:
            return [resolve_path(each, folder) for each in value]
        if key != "chat_template" or not value:
            return value
        if (file := template_file(value, folder)) is None:
            return BUILTIN_TEMPLATES.get(value.lower(), value)
        try:
            return read_text(file)
        except (OSError, ValueError, ConfigError):
            raise ValueError(
                f"chat_template is not Jinja, one of {', '.join(BUILTIN_TEMPLATES)}, "
                f"or a readable file: {file}"
            ) from None

    def _read_foreign_key(self, key: str, item: Located) -> None:
        if item.value is None or key.startswith("x-"):
            return
        if key in keys.SECTIONS:
            self._fail(item.line, f"{key} belongs at the top level.")
        elif localai_keys.is_localai_key(key):
            self._localai[key] = item
        else:
            known = [*keys.TOP_LEVEL, *keys.PARAMETERS, *keys.SECTIONS, *self._option_keys]
            self._fail(item.line, _unknown(key, [*known, *localai_keys.KEYS]))

    def _read_option(self, name: str, key: str, item: Located, takers: list[Backend]) -> None:
        """Gives the value to each backend that accepts it. It is an error only if none does."""
        values: dict[str, Any] = {}
        refusals = []
        is_path = all(backend.options[key] is Path for backend in takers)
        for backend in takers:
            try:
                kind = str if is_path else backend.options[key]
                values[backend.name] = self._typed(key, item, kind)
            except ValueError as error:
                refusals.append(str(error))
        if values:
            shown = next(iter(values.values()))
            if is_path:
                whole = str(resolve_path(shown, self._path.parent)) if shown else None
                values = dict.fromkeys(values, whole)
            place = self._place(item.line)
            self._settings[name] = Setting(shown, place, by_backend=values, is_path=is_path)
        else:
            self._fail(item.line, refusals[0])

    def _read_backend_options(self, name: str, section: Located) -> None:
        given = self._section(f"backend_options.{name}", section)
        if (backend := self._plugins.find(name)) is None:
            installed = [each.name for each in self._plugins.backends]
            problem = f"backend_options.{name}: no such backend is installed."
            if meant := difflib.get_close_matches(name, installed, n=1, cutoff=0.85):
                self._fail(section.line, f"{problem} Did you mean {meant[0]}?")
            else:
                self._warn(section.line, problem)
            return
        for key, item in given.items():
            if key in backend.options:
                self._read_option(f"{backend.name}.{key}", key, item, [backend])
            elif key in keys.TOP_LEVEL or key in keys.PARAMETERS:
                self._fail(item.line, f"{key} does not belong under backend_options. Move it out.")
            elif item.value is not None:
                self._fail(item.line, f"{backend.name}: {_unknown(key, backend.options)}")


def _unknown(key: str, known: Collection[str]) -> str:
    meant = keys.key_meant(key, known)
    remedy = f"Did you mean {meant}?" if meant else "Remove it, or make it a comment."
    return f"there is no key {key[:80]!r}. {remedy}"


def _turns(turn: str, opening: str) -> str:
    """A template that `chat_template` can name. `start_tokens` is the BOS, if there is one."""
    return (
        "{{ start_tokens }}{% for message in messages %}{{ " + turn + " }}{% endfor %}"
        "{% if add_generation_prompt %}{{ " + opening + " }}{% endif %}"
    )


BUILTIN_TEMPLATES = {
    "chatml": _turns(
        r"'<|im_start|>' + message.role + '\n' + message.content + '<|im_end|>\n'",
        r"'<|im_start|>assistant\n'",
    ),
    "llama3": _turns(
        r"'<|start_header_id|>' + message.role + '<|end_header_id|>\n\n'"
        r" + message.content | trim + '<|eot_id|>'",
        r"'<|start_header_id|>assistant<|end_header_id|>\n\n'",
    ),
    "zephyr": _turns(
        r"'<|' + message.role + '|>\n' + message.content + eos_token + '\n'",
        r"'<|assistant|>\n'",
    ),
}
