"""`protocol: openai` in a backend.yaml."""

import json
import sys

import psutil
import pytest

from hostler.backends.manifests import read_manifest
from hostler.yaml_reader import ConfigError
from tests.support import models
from tests.support.programs import code_blocks
from tests.support.server import error_of, text_of, wait_until_gone

# It follows TabbyAPI's way with its key, its flags and its events.
TABBY = """
import argparse, json, pathlib, re, subprocess, http.server
parser = argparse.ArgumentParser()
for flag in ("host", "port", "model-name", "max-seq-len", "cache-size"):
    parser.add_argument("--" + flag, required=True)
options = parser.parse_args()
key = re.search('api_key: "(.+)"', pathlib.Path("api_tokens.yml").read_text())[1]
worker = subprocess.Popen(["sleep", "1000"], start_new_session=True)

class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        assert self.headers["Authorization"] == "Bearer " + key
        self.do_GET()
        usage = {"prompt_tokens": 5, "completion_tokens": 2}
        for delta, reason in (({"content": options.max_seq_len}, None), ({}, "stop")):
            event = {"choices": [{"delta": delta, "finish_reason": reason}], "usage": usage}
            self.wfile.write(f": ping\\r\\n\\r\\ndata: {json.dumps(event)}\\r\\n\\r\\n".encode())

http.server.HTTPServer((options.host, int(options.port)), Handler).serve_forever()
"""


def register(folder, **keys):
    (home := folder / ".backends/other").mkdir(parents=True)
    (home / "backend.yaml").write_text(json.dumps({"name": "other", "protocol": "openai", **keys}))
    return home / "backend.yaml"


def test_any_server_serves_on_a_loopback_port(tmp_path, gguf, llama_server, start):
    flags = ["-m", "{model}", "--port", "{port}", "--api-key", "{key}", "-c", "{context_size}"]
    register(
        tmp_path,
        command=[llama_server, *flags, "--seed={lot}"],
        formats=["GGUF"],
        priority=99,
        options={"lot": "integer"},
    )
    models.link(gguf, tmp_path / "a {key} b.gguf")
    server = start()
    reply = server.chat("a {key} b", temperature=0)
    assert (bool(text_of(reply)), reply.headers["X-Hostler-Backend"]) == (True, "other")
    assert reply.json()["usage"]["prompt_tokens"] > 20
    error_of(server.chat("a {key} b", top_k=3), 400, "unsupported")


def test_the_manuals_example_works_and_its_whole_tree_ends(tmp_path, start):
    (home := tmp_path / ".backends/tabby").mkdir(parents=True)
    (home / "backend.yaml").write_text(code_blocks("docs/relays.md", "yaml")[-1])
    (home / "start.sh").write_text(code_blocks("docs/relays.md", "sh")[-1])
    (home / "start.sh").chmod(0o755)
    (python := tmp_path / ".home/tabbyAPI/venv/bin/python").parent.mkdir(parents=True)
    python.symlink_to(sys.executable)
    (tmp_path / ".home/tabbyAPI/main.py").write_text(TABBY)
    models.fake_folder(tmp_path / "packed", {"layer.trellis": [2, 2]}, model_type="llama")
    server = start(HOME=tmp_path / ".home")
    assert text_of(server.chat("packed")) == "8192"
    tool = {"type": "function", "function": {"name": "clock"}}
    forced = error_of(
        server.chat("packed", tools=[tool], tool_choice="required"), 400, "unsupported"
    )
    assert "did not make the model call a tool" in forced["message"]

    tree = psutil.Process(server.status("packed")["pid"]).children(recursive=True)
    assert len(tree) == 2
    server.admin("unload", "packed")
    wait_until_gone([each.pid for each in tree])


@pytest.mark.parametrize(
    ("keys", "problem"),
    [
        ({"command": ["x"]}, 'either "{port}" or "{socket}"'),
        ({"command": ["x", "{prot}"]}, "{prot} is not one of model"),
        ({"command": ["{model}", "{port}"]}, "must name the program"),
        ({"command": ["x", "{port}"], "options": {"a": "string"}}, "a would do nothing"),
        ({"command": ["x", {"port": None}]}, 'in "quotes"'),
        ({"command": ["x", "{port}"], "health": "http://far/"}, "like /health"),
        ({"command": ["x"], "protocol": "hostler", "gpu": True}, "it needs protocol: openai"),
    ],
)
def test_a_manifest_that_could_not_work_says_why(tmp_path, keys, problem):
    with pytest.raises(ConfigError) as raised:
        read_manifest(register(tmp_path, formats=["GGUF"], **keys))
    assert problem in str(raised.value)
