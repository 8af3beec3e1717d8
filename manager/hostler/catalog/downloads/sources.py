"""Pure functions from what the user typed, and a repository's file list, to what to download."""

import re
from dataclasses import dataclass
from pathlib import PurePosixPath
from urllib.parse import unquote, urlsplit

from hostler.catalog.models.gguf_header import model_name, parts_of
from hostler_sdk import HostlerError

_REPOSITORY = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::(\w[\w.-]*))?", re.ASCII)
_HUB_PREFIX = re.compile(r"(?:hf|huggingface)://|(?:hf|huggingface)\.co/")
_HUB_HOSTS = ("huggingface.co", "hf.co", "www.huggingface.co")
_QUANTIZATION = re.compile(
    r"(?:^|[-._])((?:UD-)?(?:[IT]?Q\d\w*|BF16|FP?(?:16|32)|MXFP4\w*))$", re.IGNORECASE
)
_PREFERRED = ("Q4_K_M", "Q4_K_S", "Q4_0", "Q5_K_M", "Q6_K", "Q8_0")
_SMALL_FILES = (".json", ".jinja", ".txt", ".model", ".tiktoken", ".py")


@dataclass(frozen=True)
class HubSource:
    repository: str
    tag: str = ""  # a quantisation, a GGUF's name, or a branch
    revision: str | None = None
    file: str = ""

    @property
    def name(self) -> str:
        return f"{self.repository}:{self.tag}" if self.tag else self.repository


@dataclass(frozen=True)
class UrlSource:
    url: str
    name: str
    file: str


def parse_source(text: str) -> HubSource | UrlSource | None:
    if prefix := _HUB_PREFIX.match(text):
        text = text[prefix.end() :]
        if text.count("/") > 1:
            organisation, repository, file = text.split("/", 2)
            text = f"https://hf.co/{organisation}/{repository}/"
            text += (
                file if file.startswith(("blob/", "resolve/", "tree/")) else f"resolve/main/{file}"
            )
    if match := _REPOSITORY.fullmatch(text):
        return None if ".." in text else HubSource(match[1], match[2] or "")
    try:
        url = urlsplit(text)
    except ValueError:
        return None
    path = [unquote(part) for part in url.path.split("/") if part]
    if url.scheme not in ("http", "https") or not url.hostname or not path:
        return None
    if any(
        part in (".", "..") or not part.isprintable() or ".." in part.split("/") for part in path
    ):
        return None
    if url.hostname in _HUB_HOSTS and _REPOSITORY.fullmatch(repository := "/".join(path[:2])):
        if len(path) > 4 and path[2] in ("blob", "resolve") and path[-1].lower().endswith(".gguf"):
            return HubSource(repository, tag_of(path[-1]), path[3], "/".join(path[4:]))
        branch = path[3] if len(path) > 3 and path[3] != "main" else ""
        return HubSource(repository, branch, branch or None)
    if "/" in path[-1]:
        return None
    # The host and the whole path, so that two files called model.gguf stay apart.
    name = "/".join([url.hostname, *path[:-1], model_name(path[-1])])
    return UrlSource(text, name, path[-1])


def tag_of(file: str) -> str:
    name = model_name(PurePosixPath(file).name)
    return found[1].upper() if (found := _QUANTIZATION.search(name)) else name


def choose_files(source: HubSource, files: list[str]) -> tuple[str, list[str]] | None:
    """The model's own path and all files to fetch; None if the tag names no GGUF."""
    weights = [file for file in files if file.endswith(".safetensors") and "/" not in file]
    if (
        weights
        and "config.json" in files
        and not source.file
        and (not source.tag or source.revision)
    ):
        if any(file.startswith("model") for file in weights):  # others are copies in another layout
            weights = [file for file in weights if file.startswith("model")]
        module = re.compile(r"(\d+_\w+|additional_chat_templates)/[^/]+\.(json|jinja|safetensors)")
        small = [
            file
            for file in files
            if ("/" not in file and file.endswith(_SMALL_FILES)) or module.fullmatch(file)
        ]
        return ".", small + weights
    if (first := _choose_gguf(source, ggufs_in(files))) is None:
        return None
    path = PurePosixPath(first)
    return first, [str(path.with_name(name)) for name in parts_of(path.name)]


def ggufs_in(files: list[str]) -> list[str]:
    """One file for each GGUF model: the first part of a split one, and no vision projectors."""
    names = {file: PurePosixPath(file).name for file in files if file.lower().endswith(".gguf")}
    return [
        file
        for file, name in names.items()
        if parts_of(name)[0] == name and "mmproj" not in name.lower()
    ]


def _choose_gguf(source: HubSource, ggufs: list[str]) -> str | None:
    if source.file:
        path = PurePosixPath(source.file)
        first = str(path.with_name(parts_of(path.name)[0]))
        return first if first in ggufs else None
    for tag in [source.tag] if source.tag else _PREFERRED:
        wanted = model_name(tag).lower()
        matches = [
            f
            for f in ggufs
            if wanted in (tag_of(f).lower(), model_name(PurePosixPath(f).name).lower())
        ]
        if len(matches) > 1:
            names = ", ".join(model_name(PurePosixPath(file).name) for file in matches)
            raise HostlerError(
                "invalid_request",
                f"{source.repository} has several {tag} files. As the tag, give one of: {names}",
            )
        if matches:
            return matches[0]
    return ggufs[0] if len(ggufs) == 1 and not source.tag else None
