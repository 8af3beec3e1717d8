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
IK = {"ik": ["--jinja"], "ik-rtr": ["--jinja", "-rtr"]}


class Running:
    """`command(folder, port)` gives the command. The folder holds only the model."""

    def __init__(self, command, gguf, health_path):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        self._health = self.url + health_path
        self._scratch = tempfile.TemporaryDirectory()
        Path(self._scratch.name, f"{MODEL}.gguf").symlink_to(gguf.resolve())
        self._command = command(self._scratch.name, port)

    def __enter__(self):
        self._start()
        return self

    def __exit__(self, *_):
        self._stop()
        self._scratch.cleanup()

    def restart(self):
        self._stop()
        self._start()

    def _start(self):
        with tempfile.TemporaryFile() as log:
            self._process = subprocess.Popen(
                self._command, stdout=log, stderr=log, start_new_session=True
            )
            if not _comes_up(self._process, self._health):
                self._stop()
                log.seek(0)
                output = log.read().decode(errors="replace")[-2000:]
                raise RuntimeError(f"{self._command[0]} did not start:\n{output}")

    def _stop(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGTERM)
        self._process.wait()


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


def hostler(python, gguf, *, cold, config=""):
    def command(folder, port):
        if config:
            Path(folder, f"{MODEL}.yaml").write_text(config)
        flags = ["--models", folder, "--cache", f"{folder}/.cache"]
        flags += ["--http", f"127.0.0.1:{port}", "--grpc", "127.0.0.1:0"]
        return [str(python), "-m", "hostler", "serve", *flags, *([] if cold else [MODEL])]

    return Running(command, gguf, "/readyz")


def llama_server(binary, flags, gguf, *, cold):
    def command(folder, port):
        model = ["--models-dir", folder] if cold else ["-m", str(gguf)]
        address = ["--host", "127.0.0.1", "--port", str(port)]
        return [str(binary), *model, "-c", "8192", *address, *flags]

    return Running(command, gguf, "/health")
