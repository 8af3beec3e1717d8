"""A small stand-in for Hugging Face, which also serves plain files under /files."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "0" * 40


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {}  # name -> {path: bytes}
        self.files = {}
        self.gated = set()
        self.cut_at_half = False
        self.ranges = []
        self.sent = 0  # how many downloads have begun
        self.second_half = threading.Event()  # clear it to hold downloads at their middle
        self.second_half.set()
        threading.Thread(
            target=self.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True
        ).start()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        hub, parts = self.server, unquote(urlsplit(self.path).path).strip("/").split("/")
        is_api = parts[:2] == ["api", "models"]
        name = "/".join(parts[2:4] if is_api else parts[:2])
        if "blob" in parts:
            self._send(200, b"<!DOCTYPE html>", {"Content-Type": "text/html"})
        elif parts[0] == "files" and parts[-1] in hub.files:
            self._send_file(hub.files[parts[-1]])
        elif name not in hub.repositories or (
            is_api and parts[4:5] == ["revision"] and parts[5] != "main"
        ):
            self._send(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        elif is_api:
            siblings = [
                {"rfilename": path, "size": len(data)}
                for path, data in hub.repositories[name].items()
            ]
            self._send(200, json.dumps({"id": name, "sha": COMMIT, "siblings": siblings}).encode())
        elif name in hub.gated:
            self._send(403, b"{}", {"X-Error-Code": "GatedRepo"})
        elif (data := hub.repositories[name].get("/".join(parts[4:]))) is not None:
            self._send_file(data)
        else:
            self._send(404, b"{}", {"X-Error-Code": "EntryNotFound"})

    def _send_file(self, data):
        headers = {"X-Repo-Commit": COMMIT, "ETag": f'"{hashlib.sha256(data).hexdigest()}"'}
        start = int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")[0])
        if start:
            self.server.ranges.append(start)
            headers["Content-Range"] = f"bytes {start}-{len(data) - 1}/{len(data)}"
        sent = max(0, len(data) // 2 - start) if self.server.cut_at_half else None
        self._send(206 if start else 200, data[start:], headers, sent)

    def _send(self, status, body, headers=(), sent=None):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command != "GET":
            return
        body, is_file = body[:sent], "ETag" in dict(headers)
        self.server.sent += is_file
        with contextlib.suppress(ConnectionError):
            self.wfile.write(body[: len(body) // 2])
            if is_file:
                self.server.second_half.wait()
            self.wfile.write(body[len(body) // 2 :])
