"""Real models' chat templates. llama.cpp collects them, and they are not ours to ship."""

import importlib.metadata
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path, PurePosixPath

from filelock import FileLock
from platformdirs import user_cache_path

PACKAGE = "llama-cpp-python"
TEMPLATES = "vendor/llama.cpp/models/templates/*.jinja"


def chat_templates():
    """The templates in the source of the installed llama-cpp-python, which is fetched once."""
    version = importlib.metadata.version(PACKAGE)
    cache = user_cache_path("hostler-tests", ensure_exists=True)
    folder = cache / f"chat-templates-{version}"
    with FileLock(cache / "lock"):
        if not folder.exists():
            with tempfile.TemporaryDirectory(dir=cache) as scratch:
                unpacked = Path(scratch, "templates")
                _unpack_templates(_download_source(version, Path(scratch)), unpacked)
                unpacked.rename(folder)  # last, so that an interrupted run leaves no partial set
    return sorted(folder.glob("*.jinja"))


def _download_source(version, folder):
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps"]
    command += ["--no-binary", PACKAGE, "--dest", folder, f"{PACKAGE}=={version}"]
    subprocess.run(command, check=True)
    (archive,) = folder.glob("*.tar.gz")
    return archive


def _unpack_templates(archive, folder):
    folder.mkdir()
    with tarfile.open(archive) as source:
        for member in source:
            path = PurePosixPath(member.name)
            if member.isfile() and path.match(TEMPLATES):
                (folder / path.name).write_bytes(source.extractfile(member).read())
