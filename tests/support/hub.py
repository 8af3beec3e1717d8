"""A small stand-in for Hugging Face, which also serves plain files under /files."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


def commit_of(files):
    return hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {}  # name -> {path: bytes}
        self.revisions = {}  # other branches and commits, of any repository: name -> {path: bytes}
        self.files = {}
        self.gated = set()
        self.cut_at_half = False
        self.cuts = 0  # so many downloads are cut at their middle, and the later ones are not
        self.errors = []  # the statuses and headers of the next replies
        self.sizes = {}  # by path, where the listing claims another than the data has
        self.found = None  # a search's results; without any, it fails
        self.bytes_sent = 0
        self.ranges = []
        self.sent = 0  # how many downloads have begun
        self.second_half = threading.Event()  # clear it to hold downloads at their middle
        self.second_half.set()
        threading.Thread(
            target=self.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True
        ).start()

    def publish(self, name, folder):
        files = (path for path in folder.rglob("*") if path.is_file())
        self.repositories[name] = {str(f.relative_to(folder)): f.read_bytes() for f in files}


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        hub, parts = self.server, unquote(urlsplit(self.path).path).strip("/").split("/")
        is_api = parts[:2] == ["api", "models"]
        name = "/".join(parts[2:4] if is_api else parts[:2])
        files, revision = hub.repositories.get(name), "".join(parts[5:6] if is_api else parts[3:4])
        if files is not None and revision not in ("", "main", commit_of(files)):
            others = {commit_of(each): each for each in hub.revisions.values()} | hub.revisions
            files = others.get(revision)
        if hub.errors:
            status, headers = hub.errors.pop(0)
            self._send(status, b"{}", headers)
        elif parts == ["api", "models"] and hub.found is not None:
            self._send(200, json.dumps(hub.found).encode())
        elif "blob" in parts:
            self._send(200, b"<!DOCTYPE html>", {"Content-Type": "text/html"})
        elif parts[0] == "files" and parts[-1] in hub.files:
            self._send_file(hub.files[parts[-1]])
        elif files is None:
            self._send(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        elif is_api:
            siblings = [
                {
                    "rfilename": path,
                    "size": hub.sizes.get(path, len(data)),
                    "blobId": hashlib.sha1(data).hexdigest(),
                }
                for path, data in files.items()
            ]
            listing = {"id": name, "sha": commit_of(files), "siblings": siblings}
            self._send(200, json.dumps(listing).encode())
        elif name in hub.gated:
            self._send(403, b"{}", {"X-Error-Code": "GatedRepo"})
        elif (data := files.get("/".join(parts[4:]))) is not None:
            self._send_file(data, commit_of(files))
        else:
            self._send(404, b"{}", {"X-Error-Code": "EntryNotFound"})

    def _send_file(self, data, commit=""):
        headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha256(data).hexdigest()}"'}
        first, _, last = self.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")
        if last:  # a look at its start, which is no download
            part = data[: int(last) + 1]
            headers["Content-Range"] = f"bytes 0-{len(part) - 1}/{len(data)}"
            self._send(206, part, headers, is_download=False)
            return
        start, is_cut = int(first), self.server.cut_at_half or self.server.cuts > 0
        self.server.cuts -= 1
        if start:
            self.server.ranges.append(start)
            headers["Content-Range"] = f"bytes {start}-{len(data) - 1}/{len(data)}"
        sent = max(0, len(data) // 2 - start) if is_cut else None
        self._send(206 if start else 200, data[start:], headers, sent)

    def _send(self, status, body, headers=(), sent=None, is_download=True):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command != "GET":
            return
        body, is_file = body[:sent], is_download and "ETag" in dict(headers)
        self.server.bytes_sent += len(body)
        self.server.sent += is_file
        with contextlib.suppress(ConnectionError):
            self.wfile.write(body[: len(body) // 2])
            if is_file:
                self.server.second_half.wait()
            self.wfile.write(body[len(body) // 2 :])
