"""Builds and removes private environments. hostler itself is copied in, never fetched."""

import contextlib
import copy
import functools
import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from importlib import metadata
from pathlib import Path, PurePosixPath
from typing import IO, cast

import filelock
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from hostler import hardware
from hostler.backends.compiling import run_pip
from hostler.backends.environments import (
    RECORD,
    Environment,
    copied_code,
    is_installed,
    place_of,
    plugin_modules,
    record_for,
)
from hostler.backends.registry import describe_exception
from hostler.common.own_files import delete
from hostler.common.units import format_bytes
from hostler_sdk import Backend, Build, HostlerError, Skip, Tool

_SDK_NEEDS = (
    "cryptography",
    "grpcio",
    "grpcio-health-checking",
    "grpcio-status",
    "jinja2",
    "llguidance",
    "markdown-it-py",
    "numpy",
    "pi-heif",
    "pillow",
    "pluggy",
    "protobuf",
    "pypdf",
)
# In an environment's folder: that folder's name, which a copy lacks, and then what was built there.
_CONTENTS = ".hostler-contents"


def install(
    backend: Backend, more: Sequence[str], python: str | None, *, gpu: bool = False
) -> bool:
    """Returns True if it built a new environment, and False if copying the code was enough.

    `more`, `python` and `gpu` are remembered for later installs. A failed build changes nothing.
    """
    if not backend.engine or plugin_modules(backend) <= {"hostler", "hostler_sdk"}:
        raise HostlerError(
            "invalid_request", f"{backend.name} is a command, so it needs no Python environment."
        )
    current = Environment(place_of(backend.name), backend)
    with _locked(current.folder):
        known = current.record
        # A requirement given now replaces the remembered one for the same package.
        by_package = {
            canonicalize_name(_parse(text).name): text for text in (*known.get("with", ()), *more)
        }
        more = list(by_package.values())
        python = python or known.get("python")
        requirements = requirements_for(backend, more)
        wanted: dict[str, object] = {"requirements": requirements, "with": more, "python": python}
        asked_for_gpu, gpu = gpu, gpu or bool(known.get("gpu"))
        builds = backend.builds(hardware.probe(), gpu=gpu)
        if gpu:
            wanted |= {"gpu": True, "choices": known.get("choices")}
        if not isinstance(builds, Skip) and builds[0].more_requirements and not gpu:
            wanted["more_requirements"] = list(builds[0].more_requirements)
        if asked_for_gpu and not isinstance(builds, Skip):
            # A toolkit that has been installed since, or other flags, call for a new build.
            wanted["choices"] = [[each.name, each.variables.get("CMAKE_ARGS")] for each in builds]
        record = json.dumps({"format": 1, "fingerprint": current.fingerprint, **wanted})
        same_packages = wanted.items() <= known.items()
        # After a change of driver or card, the same command must be able to build again.
        if same_packages and current.python.exists() and not (gpu and _why_no_gpu(current)):
            _copy_code(current)  # an upgrade that changed only code need not fetch torch again
            # Written last, so that an interrupted copy still shows as stale.
            (current.folder / RECORD).write_text(record)
            return False
        if isinstance(builds, Skip):
            what = f"{backend.name} for a GPU" if gpu else backend.name
            message = f"Cannot install {what}: {builds.reason}. {builds.remedy}"
            raise HostlerError("invalid_request", message.strip())
        fill = functools.partial(_build, backend, python or sys.executable, requirements, gpu)
        _replace(current.folder, builds, fill, record)
    return True


def install_tool(tool: Tool, more: Sequence[str] = (), python: str | None = None) -> bool:
    """False if it was there already."""

    def fill(folder: Path, build: Build) -> None:
        _make_environment(folder, python or sys.executable)
        _install_packages(folder, build, [*tool.requirements, *map(str, map(_parse, more))])
        if tool.source:
            _unpack_source(folder, tool)

    with _locked(place := place_of(tool.name)):
        if is_installed(tool) and not more and not python:
            return False
        _replace(place, tool.builds, fill, json.dumps(record_for(tool)))
    return True


def size_of_install(wanted: Backend | Tool, *, gpu: bool = False) -> tuple[int, int]:
    """The disk that it takes with its first build, and with its largest. 0 if it does not say."""
    if isinstance(wanted, Tool):
        builds: Sequence[Build] | Skip = wanted.builds
    else:
        builds = wanted.builds(hardware.probe(), gpu=gpu)
    sizes = [0] if isinstance(builds, Skip) else [build.size_bytes for build in builds]
    return wanted.install_bytes + sizes[0], wanted.install_bytes + max(sizes)


def describe_install(wanted: Backend | Tool) -> str:
    what = wanted.description if isinstance(wanted, Tool) else f"the backend {wanted.name}"
    least, most = size_of_install(wanted)
    if not least:
        return what
    at_worst = f", or {format_bytes(most)} if its small build cannot be had" * (most > least)
    return f"{what} (about {format_bytes(least)} of disk{at_worst})"


def _replace(
    place: Path, builds: Sequence[Build], fill: Callable[[Path, Build], None], record: str
) -> None:
    """With the first build that works."""
    for build in builds:
        # A virtual environment holds its own absolute path, so it cannot be built elsewhere and
        # moved. It is built where it will stay, and the link is switched once it works.
        folder = Path(tempfile.mkdtemp(prefix=f"{place.name}@", dir=place.parent))
        try:
            (folder / _CONTENTS).write_text(folder.name)
            fill(folder, build)
            (folder / RECORD).write_text(record)
            _record_contents(folder)
            _adopt(place)
            # Renaming a new link over the old one leaves no moment without an environment.
            link = folder / "link"
            link.symlink_to(folder.name)
            link.replace(place)
            return
        except HostlerError as error:
            if build is builds[-1]:
                raise HostlerError(error.code, f"{error.message}\n{build.remedy}".strip()) from None
            print(error.message, file=sys.stderr)
        finally:
            _delete_unused(place)


def _why_no_gpu(environment: Environment) -> str:
    backend = copy.copy(environment.backend)
    backend._site_packages = environment.site_packages
    try:
        return "" if backend.devices() else "the engine finds no GPU"
    except Exception as error:
        return f"the engine fails to list its devices ({describe_exception(error)})"


def uninstall(name: str) -> None:
    place = place_of(name)
    if "/" in name or not place.is_symlink():
        raise HostlerError(
            "invalid_request",
            f"{name} has no private environment. Remove a plugin with pip uninstall.",
        )
    with _locked(place):
        _adopt(place)
        place.unlink()
        _delete_unused(place)


def requirements_for(backend: Backend, more: Iterable[str] = ()) -> list[str]:
    """The SDK's, those of the plugin's own distribution, and the engine's."""
    wanted = [each for each in _declared("hostler") if canonicalize_name(each.name) in _SDK_NEEDS]
    # Only the runtime's own decoding uses llguidance, so an engine that has its own may bound it.
    if any(_parse(each).name == "llguidance" for each in backend.requirements):
        wanted = [each for each in wanted if each.name != "llguidance"]
    modules = plugin_modules(backend)
    owners = set()
    for point in metadata.entry_points(group="hostler"):
        if point.dist and point.module.partition(".")[0] in modules:
            owners.add(point.dist.name)
    for owner in owners - {"hostler"}:
        wanted += _declared(owner)
    wanted += map(_parse, (*backend.requirements, *more))
    return sorted({str(each) for each in wanted if canonicalize_name(each.name) != "hostler"})


def _parse(text: str) -> Requirement:
    try:
        return Requirement(text)
    except InvalidRequirement:
        message = (
            f"{text!r} is not a requirement. Write one like torch==2.13.0 or 'name @ file:///path'."
        )
        raise HostlerError("invalid_request", message) from None


def _declared(distribution: str) -> list[Requirement]:
    """What a distribution requires on this machine, without its extras."""
    declared = map(Requirement, metadata.requires(distribution) or ())
    return [each for each in declared if each.marker is None or each.marker.evaluate({"extra": ""})]


def _build(
    backend: Backend, python: str, requirements: list[str], gpu: bool, folder: Path, build: Build
) -> None:
    _make_environment(folder, python)
    environment = Environment(folder, backend)
    _copy_code(environment)
    # This metadata makes pip count the copy as an installed hostler. Without it, a package that
    # depends on hostler would make pip fetch whatever has that name on an index.
    version = metadata.version("hostler")
    info = environment.site_packages / f"hostler-{version}.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: hostler\nVersion: {version}\n")
    _install_packages(folder, build, [f"hostler=={version}", *requirements])
    _load_at_start(environment.site_packages, build.libraries)
    imports = "import pkgutil, sys; sys.tracebacklimit = 0; pkgutil.resolve_name(sys.argv[1])"
    _run(
        [str(environment.python), "-I", "-c", imports, backend.engine],
        "The engine does not import there, for the reason above. "
        "Add what it lacks with --with. Nothing was changed.",
    )
    if gpu and (reason := _why_no_gpu(environment)):
        message = f"With {build.name}, {reason}. Check the GPU's driver. Nothing was changed."
        raise HostlerError("invalid_request", message)
    if backend.self_test:
        _run(
            [str(environment.python), "-I", "-m", backend.self_test, *["--gpu"] * gpu],
            f"With {build.name or 'this build'}, the engine fails its self-test, for the reason "
            "above. Nothing was changed.",
        )


def _load_at_start(site_packages: Path, patterns: Sequence[str]) -> None:
    """Python runs a .pth file's line of imports as it starts."""
    if paths := [str(path) for each in patterns for path in sorted(site_packages.glob(each))]:
        line = f"import ctypes; list(map(ctypes.CDLL, {paths!a}))\n"
        (site_packages / "hostler_libraries.pth").write_text(line)


def _make_environment(folder: Path, python: str) -> None:
    new_enough = "import sys; sys.exit(sys.version_info < (3, 11))"
    _run(
        [python, "-c", new_enough],
        f"{python} is not Python 3.11 or later. Name another with --python.",
    )
    folder.chmod(0o755)  # mkdtemp made it private, and another user may run the server
    _run([python, "-m", "venv", str(folder)], f"{python} cannot make a virtual environment.")


def _install_packages(folder: Path, build: Build, requirements: list[str]) -> None:
    # The engine's first import compiles what it uses. pip would take a minute over all of torch.
    install = ["install", "--no-compile"]
    if build.requirement:
        first = ["--verbose", "--no-deps", *build.pip_options, build.requirement]
        _pip(folder, [*install, *first], build.name, build.variables)
    requirements = [*requirements, *build.more_requirements]
    _pip(folder, [*install, *requirements], f"the packages of {_owner(folder)}", build.variables)


def _unpack_source(folder: Path, tool: Tool) -> None:
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        only_source = f"--no-binary={_parse(tool.source).name}"
        download = ["download", "--no-deps", only_source, f"--dest={scratch}", tool.source]
        _pip(folder, download, f"the source of {tool.source}", {})
        with tarfile.open(next(Path(scratch).iterdir())) as archive:
            for member in archive:
                path = PurePosixPath(*PurePosixPath(member.name).parts[1:])
                root = next(filter(path.is_relative_to, tool.source_paths), None)
                if root and ".." not in path.parts and member.isfile():
                    target = folder / "source" / path.relative_to(PurePosixPath(root).parent)
                    target.parent.mkdir(parents=True, exist_ok=True)
                    target.write_bytes(cast(IO[bytes], archive.extractfile(member)).read())


def _owner(folder: Path) -> str:
    return folder.name.partition("@")[0]


def _pip(folder: Path, arguments: list[str], what: str, variables: Mapping[str, str]) -> None:
    pip = [str(folder / "bin/python"), "-I", "-m", "pip", "--disable-pip-version-check"]
    log = folder.with_name(f".{_owner(folder)}.log")
    run_pip([*pip, *arguments], _variables(variables), what, log)


def _copy_code(environment: Environment) -> None:
    for source in copied_code(environment.backend):
        target = environment.site_packages / source.name
        # Copied aside and then renamed into place, so that a full disk cannot leave half a copy.
        with tempfile.TemporaryDirectory(dir=environment.folder) as scratch:
            fresh = Path(scratch, "new")
            if source.is_dir():
                shutil.copytree(source, fresh, ignore=shutil.ignore_patterns("__pycache__"))
            else:
                shutil.copy(source, fresh)
            if target.exists():  # a rename cannot replace a folder that has files
                target.rename(Path(scratch, "old"))
            fresh.rename(target)


def _variables(more: Mapping[str, str]) -> dict[str, str]:
    return {key: value for key, value in os.environ.items() if key != "PYTHONPATH"} | dict(more)


def _run(command: list[str], failure: str) -> None:
    try:
        subprocess.run(command, stdout=sys.stderr, env=_variables({}), check=True)
    except (OSError, subprocess.CalledProcessError):
        raise HostlerError("invalid_request", failure) from None


def _record_contents(folder: Path) -> None:
    names = [folder.name, *(path.name for path in folder.iterdir())]
    (folder / _CONTENTS).write_text("\n".join(names))


def _adopt(place: Path) -> None:
    """55f6317 recorded no contents. Its environment is known by the link that leads to it."""
    folder = place.resolve()
    if (folder / RECORD).exists() and not (folder / _CONTENTS).exists():
        of_a_venv = ("bin", "etc", "include", "lib", "lib64", "man", "share", "pyvenv.cfg")
        (folder / _CONTENTS).write_text("\n".join([folder.name, RECORD, ".gitignore", *of_a_venv]))


def _delete_unused(place: Path) -> None:
    """Deletes the environments that the link does not lead to: replaced ones and failed builds."""
    for folder in place.parent.glob(f"{place.name}@*"):
        if folder.resolve() == place.resolve():
            continue
        record = folder / _CONTENTS
        own_name, *built = record.read_text().split("\n") if record.exists() else [""]
        if own_name == folder.name and not folder.is_symlink():
            # A build that failed has no list, and was never anyone's to add to.
            for path in [folder / name for name in built] or list(folder.iterdir()):
                if path.is_dir() and not path.is_symlink():
                    shutil.rmtree(path)
                elif path != record:
                    path.unlink(missing_ok=True)
            delete([record], folder)
        if folder.exists():
            print(f"Kept {folder}, which has files that hostler did not write.", file=sys.stderr)


@contextlib.contextmanager
def _locked(place: Path) -> Iterator[None]:
    """One change to a backend at a time, or one's clean-up would delete another's running build."""
    if place.exists() and not place.is_symlink():
        raise HostlerError("invalid_request", f"{place} is in the way. Rename it.")
    place.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(place.with_name(f".{place.name}.lock")):
        yield
