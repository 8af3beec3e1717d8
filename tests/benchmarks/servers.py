"""Starts the servers that the benchmark compares, each on loopback with the same GGUF."""

import contextlib
import os
import signal
import socket
import subprocess
import tempfile
import time
import urllib.request
from pathlib import Path

MODEL = "model"
TUNED = "-np 8 -kvu --spec-type ngram-simple --spec-ngram-simple-size-n 4 --spec-ngram-simple-size-m 8".split()


@contextlib.contextmanager
def _running(start, gguf, health_path):
    """`start(folder, port)` gives a command and its environment. The folder holds only the model."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile() as log:
        Path(scratch, f"{MODEL}.gguf").symlink_to(gguf.resolve())
        command, variables = start(scratch, port)
        process = subprocess.Popen(
            command, env=os.environ | variables, stdout=log, stderr=log, start_new_session=True
        )
        try:
            url = f"http://127.0.0.1:{port}"
            if not _comes_up(process, url + health_path):
                log.seek(0)
                raise RuntimeError(
                    f"{command[0]} did not start:\n{log.read().decode(errors='replace')[-2000:]}"
                )
            yield url
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)
            process.wait()


def _comes_up(process, url):
    deadline = time.monotonic() + 120
    while process.poll() is None and time.monotonic() < deadline:
        try:
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
                url, timeout=5
            ).close()
        except OSError:
            time.sleep(0.1)
        else:
            return True
    return False


def hostler(python, gguf, *, cold):
    def start(folder, port):
        flags = ["--models", folder, "--http", f"127.0.0.1:{port}", "--grpc", "127.0.0.1:0"]
        return [str(python), "-m", "hostler", "serve", *flags], {}

    return _running(start, gguf, "/readyz")


def llama_server(binary, flags, gguf, *, cold):
    def start(folder, port):
        model = ["--models-dir", folder] if cold else ["-m", str(gguf)]
        return [
            str(binary),
            *model,
            "-c",
            "8192",
            "--host",
            "127.0.0.1",
            "--port",
            str(port),
            *flags,
        ], {}

    return _running(start, gguf, "/health")


@contextlib.contextmanager
def ollama(binary, gguf, *, cold):
    with tempfile.TemporaryDirectory() as home:
        variables = {
            "HOME": home,
            "OLLAMA_MODELS": home,
            "OLLAMA_NO_CLOUD": "1",
            "OLLAMA_CONTEXT_LENGTH": "8192",
        }

        def start(folder, port):
            variables["OLLAMA_HOST"] = f"127.0.0.1:{port}"
            return [str(binary), "serve"], variables

        with _running(start, gguf, "/") as url:
            recipe = Path(home, "Modelfile")
            recipe.write_text(f"FROM {gguf.resolve()}\n")
            subprocess.run(
                [binary, "create", MODEL, "-f", recipe],
                env=os.environ | variables,
                check=True,
                capture_output=True,
            )
            yield url
