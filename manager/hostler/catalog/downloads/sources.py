"""Pure functions from what the user typed, and a repository's file list, to what to download."""

import hashlib
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from urllib.parse import parse_qsl, unquote, urlsplit

from hostler.backends.registry import first_answer
from hostler.catalog.models.gguf_header import model_name, parts_of
from hostler.catalog.models.projectors import Projectors, is_projector
from hostler_sdk import Backend, HostlerError, RepositoryModel

_REPOSITORY = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::(\w[\w.-]*))?", re.ASCII)
_HUB_PREFIX = re.compile(r"(?:hf|huggingface)://|(?:www\.)?(?:hf|huggingface)\.co/")
_HUB_HOSTS = ("huggingface.co", "hf.co", "www.huggingface.co")
QUANTIZATION = re.compile(r"(?:UD-)?(?:[IT]?Q\d\w*|BF16|FP?(?:16|32)|MXFP4\w*)", re.IGNORECASE)
_IN_A_NAME = re.compile(rf"(?:^|[-._])({QUANTIZATION.pattern})(?=[-.]|$)", re.IGNORECASE)
_PREFERRED = ("Q4_K_M", "Q4_K_S", "Q4_0", "Q5_K_M", "Q6_K", "Q8_0")
_NOT_THE_MODEL = re.compile(
    r"^(eagle3?|mtp|draft|dflash)[-_]|(^|[-_.])imatrix\.gguf$", re.IGNORECASE
)
SMALL_FILES = (".json", ".jinja", ".txt", ".model", ".tiktoken", ".py")
# The address of such a file means its whole repository. Any other may be a model by itself.
_OF_A_FOLDER = (*SMALL_FILES, ".bin", ".pt", ".pth", ".md", "")
_WEIGHTS_OF_A_FOLDER = re.compile(
    r"^(output|consolidated)|(^|_)model|-of-\d|gptq|awq", re.IGNORECASE
)
# What a model needs from subfolders: sentence-transformers modules, and named chat templates.
_MODULE_FILE = re.compile(r"(\d+_\w+|additional_chat_templates)/[^/]+\.(json|jinja|safetensors)")


@dataclass(frozen=True)
class HubSource:
    repository: str
    tag: str = ""  # a quantisation, a GGUF's or a voice's name, or a branch
    revision: str | None = None
    file: str = ""
    stored_as: str = ""  # a name of its own, such as a short one

    @property
    def name(self) -> str:
        return self.stored_as or (f"{self.repository}:{self.tag}" if self.tag else self.repository)


def already_pulled(name: str) -> HubSource:
    """For a repair or an update, which go by the model's own record of where it is from."""
    return HubSource("", stored_as=name)


@dataclass(frozen=True)
class UrlSource:
    url: str
    name: str
    file: str

    @property
    def public_url(self) -> str:
        """Without the user name, password and query, which may be secrets."""
        url = urlsplit(self.url)
        return url._replace(netloc=url.netloc.rpartition("@")[2], query="", fragment="").geturl()


def parse_source(text: str) -> HubSource | UrlSource | None:
    text = _expand_hub_prefix(text)
    if match := _REPOSITORY.fullmatch(text):
        if ".." in text:
            return None
        return HubSource(repository=match[1], tag=_tag_in(match))
    try:
        url = urlsplit(text)
        port = url.port
    except ValueError:
        return None
    path = [unquote(part) for part in url.path.split("/") if part]
    if url.scheme not in ("http", "https") or not url.hostname or not path:
        return None
    if not all(_is_safe_segment(part) for part in path):
        return None
    repository = "/".join(path[:2])
    if url.hostname in _HUB_HOSTS and (match := _REPOSITORY.fullmatch(repository)):
        return (
            HubSource(match[1], _tag_in(match)) if match[2] else _hub_source(repository, path[2:])
        )
    *folders, file = path
    if "/" in file:
        return None
    # The name has the host and the whole path, so that two files called model.gguf stay apart.
    rest = "/".join([*folders, model_name(file)])
    name = f"{url.hostname}:{port}/{rest}" if port else f"{url.hostname}/{rest}"
    # A query may hold a secret, so the name has only its hash.
    if query := [
        pair for pair in parse_qsl(url.query, keep_blank_values=True) if pair[0] != "download"
    ]:
        name += f"-{hashlib.sha256(repr(sorted(query)).encode()).hexdigest()[:8]}"
    return UrlSource(text, name, file)


def _tag_in(match: re.Match[str]) -> str:
    return "" if match[2] in (None, "latest") else match[2]


def _expand_hub_prefix(text: str) -> str:
    """Turns hf://org/repo into org/repo, and hf://org/repo/FILE into that file's URL."""
    prefix = _HUB_PREFIX.match(text)
    if prefix is None:
        return text
    text = re.split("[?#]", text[prefix.end() :])[0].rstrip("/")
    if text.count("/") < 2:
        return text
    organisation, repository, rest = text.split("/", 2)
    if not rest.startswith(("blob/", "resolve/", "tree/")):
        rest = f"resolve/main/{rest}"
    return f"https://hf.co/{organisation}/{repository}/{rest}"


def _is_safe_segment(segment: str) -> bool:
    """Segments become file names, and a decoded one may hold slashes, as ..%2F does."""
    return segment != "." and ".." not in segment.split("/") and segment.isprintable()


def _hub_source(repository: str, rest: list[str]) -> HubSource:
    """`rest` is the URL's path after the repository, such as blob/REVISION/FILE or tree/BRANCH."""
    if len(rest) < 2:
        return HubSource(repository)
    view, revision, *file = rest
    if view in ("blob", "resolve") and file and file[-1].lower().endswith(".gguf"):
        return HubSource(repository, tag=tag_of(file[-1]), revision=revision, file="/".join(file))
    if view in ("blob", "resolve") and file and _may_be_a_model(PurePosixPath(*file)):
        return HubSource(repository, tag=PurePosixPath(file[-1]).stem, revision=revision)
    if revision == "main":
        return HubSource(repository)
    return HubSource(repository, tag=revision, revision=revision)


def _may_be_a_model(file: PurePosixPath) -> bool:
    if file.suffix == ".safetensors":
        return len(file.parts) == 1 and not _WEIGHTS_OF_A_FOLDER.search(file.stem)
    return file.suffix not in _OF_A_FOLDER


def tag_of(file: str) -> str:
    """It tells the file from its repository's others: the quantisation, if nothing follows that."""
    name, quantization = _model_name_of(file), quantization_in(file)
    return quantization if quantization and name.upper().endswith(quantization) else name


def quantization_in(file: str) -> str:
    return str(["", *_IN_A_NAME.findall(_model_name_of(file))][-1]).upper()


def _model_name_of(file: str) -> str:
    return model_name(PurePosixPath(file).name)


def choose_files(
    source: HubSource, files: list[str], backends: Iterable[Backend] = ()
) -> tuple[str, list[str]] | None:
    """The model's own path and all files to fetch; None if the tag names no model."""
    weights = [file for file in files if file.endswith(".safetensors") and "/" not in file]
    wants_gguf = source.file or (source.tag and not source.revision)
    claimed = plugins_models_in(files, backends)
    is_a_plugins_folder = any(model.path == "." for model in claimed)
    if weights and "config.json" in files and not wants_gguf and not is_a_plugins_folder:
        # Beside model*.safetensors, any others are the same weights in another layout.
        standard_weights = [file for file in weights if file.startswith("model")]
        small_files = [file for file in files if _accompanies_weights(file)]
        return ".", small_files + (standard_weights or weights)
    if not source.file and (own := _choose_among(source, claimed)):
        return own.path, list(own.files)
    first = _choose_gguf(source, files if source.file else ggufs_in(files))
    if first is None:
        return None
    path, projectors = PurePosixPath(first), Projectors(files)
    projector = projectors.of(first) or projectors.only()
    parts = [str(path.with_name(name)) for name in parts_of(path.name)]
    return first, [*parts, *filter(None, [projector])]


def plugins_models_in(files: list[str], backends: Iterable[Backend]) -> Sequence[RepositoryModel]:
    return first_answer(backends, lambda backend: backend.models_in(files)) or ()


def _choose_among(source: HubSource, models: Sequence[RepositoryModel]) -> RepositoryModel | None:
    tag = source.tag.lower()
    for model in models:
        if model.tag and tag in (model.tag.lower(), PurePosixPath(model.path).name.lower()):
            return model
    names_no_model = not tag or tag == (source.revision or "").lower()
    usual = [model for model in models if not model.tag] or models
    return usual[0] if len(usual) == 1 and names_no_model else None


def _accompanies_weights(file: str) -> bool:
    if "/" in file:
        return _MODULE_FILE.fullmatch(file) is not None
    return file.endswith(SMALL_FILES)


def ggufs_in(files: list[str]) -> list[str]:
    """One file for each GGUF model: the first part of a split one, and no projectors or drafts."""
    names = {file: PurePosixPath(file).name for file in files if file.lower().endswith(".gguf")}
    firsts = [
        file for file, name in names.items() if name == parts_of(name)[0] and not is_projector(name)
    ]
    return [file for file in firsts if not _NOT_THE_MODEL.search(names[file])] or firsts


def _choose_gguf(source: HubSource, ggufs: list[str]) -> str | None:
    if source.file:
        path = PurePosixPath(source.file)
        first = str(path.with_name(parts_of(path.name)[0]))
        return first if first in ggufs else None
    own_tag = "" if source.tag == source.revision else source.tag  # a branch's name is none
    tags = [own_tag] if own_tag else _PREFERRED
    for tag in tags:
        wanted = model_name(tag).lower()
        matches = [
            file for file in ggufs if wanted in (tag_of(file).lower(), _model_name_of(file).lower())
        ]
        for spelling in (f"ud-{wanted}", wanted):  # and then with a suffix, as in -imat
            matches = matches or [
                file for file in ggufs if quantization_in(file).lower() == spelling
            ]
        if len(set(map(_model_name_of, matches))) == 1:  # the same weights, whole and in parts
            return min(matches, key=lambda file: len(parts_of(PurePosixPath(file).name)))
        if len(matches) > 1:
            names = ", ".join(_model_name_of(file) for file in matches)
            raise HostlerError(
                "invalid_request",
                f"{source.repository} has several {tag} files. As the tag, give one of: {names}",
            )
    return ggufs[0] if len(ggufs) == 1 and not own_tag else None
