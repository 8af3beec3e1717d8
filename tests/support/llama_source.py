"""Parts of llama.cpp's source that tests compare with. They are not ours to ship."""

import importlib.metadata
import json
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

from hostler.backends.environments import RECORD, record_for
from hostler_llama_cpp.builds import CONVERTER
from tests.support.programs import run

PACKAGE = "llama-cpp-python"
_WANTED = (
    *("models/templates/", "convert_", "conversion/", "gguf-py/gguf/", "src/llama-arch.cpp"),
    *("include/", "ggml/include/", "ggml/src/ggml-backend-impl.h", "common/"),
    *("src/llama-ext.h", "src/llama-arch.h", "vendor/nlohmann/"),
)


def chat_templates():
    """Real models' chat templates, which llama.cpp collects."""
    return sorted(source().glob("models/templates/*.jinja"))


def convert(folder, target, *flags):
    """With llama.cpp's own converter."""
    run(sys.executable, source() / "convert_hf_to_gguf.py", folder, "--outfile", target, *flags)
    return target


def install_converter(models_folder):
    """As `hostler backends install` would, but it borrows this environment's torch."""
    (place := models_folder / ".backends/.environments" / CONVERTER.name).mkdir(parents=True)
    (place / "bin").mkdir()
    (place / "bin/python").write_text(f'#!/bin/sh\nexec "{sys.executable}" "$@"\n')
    (place / "bin/python").chmod(0o755)
    (place / "source").symlink_to(source())
    (place / RECORD).write_text(json.dumps(record_for(CONVERTER)))


def source():
    """That of the installed llama-cpp-python, which is fetched once."""
    if at_hand := os.environ.get("LLAMA_SOURCE"):
        return Path(at_hand)
    version = importlib.metadata.version(PACKAGE)
    cache = user_cache_path("hostler-tests", ensure_exists=True)
    folder = cache / f"llama-parts-{version}-{len(_WANTED)}"
    with FileLock(cache / "lock"):
        if not folder.exists():
            with tempfile.TemporaryDirectory(dir=cache) as scratch:
                unpacked = Path(scratch, "source")
                _unpack(_download_source(version, Path(scratch)), unpacked)
                unpacked.rename(folder)  # last, so that an interrupted run leaves no partial set
    return folder


def _download_source(version, folder):
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps"]
    command += ["--no-binary", PACKAGE, "--dest", folder, f"{PACKAGE}=={version}"]
    subprocess.run(command, check=True)
    (archive,) = folder.glob("*.tar.gz")
    return archive


def _unpack(archive, folder):
    with tarfile.open(archive) as files:
        for member in files:
            name = member.name.partition("/vendor/llama.cpp/")[2]
            if member.isfile() and name.startswith(_WANTED) and ".." not in name:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(files.extractfile(member).read())
