"""Downloads a GGUF, split or not, from a plain URL, and resumes one that was cut."""

import os
from pathlib import Path
from urllib.parse import quote, urlsplit

import httpx2
from huggingface_hub.utils.tqdm import tqdm

from hostler.catalog.downloads.sources import UrlSource
from hostler.catalog.downloads.store import Download
from hostler.catalog.models.gguf_header import parts_of
from hostler_sdk import HostlerError

_TIMEOUT_SECONDS = 60


def download_url(source: UrlSource, staged: Path) -> Download:
    url = urlsplit(source.url)
    files = parts_of(source.file)
    folder = url.path.rstrip("/").rpartition("/")[0]
    with httpx2.Client(follow_redirects=True, timeout=_TIMEOUT_SECONDS) as client:
        for file in files:
            if not (staged / file).exists():
                part = url if file == source.file else url._replace(path=f"{folder}/{quote(file)}")
                _fetch(client, part.geturl(), staged / file, source.name)
    # The recorded URL leaves out the user name, password and query, which may be secrets.
    host = url.netloc.rpartition("@")[2]
    public = url._replace(netloc=host, query="", fragment="").geturl()
    return Download(public, "", files[0], files)


def _fetch(
    client: httpx2.Client, url: str, target: Path, name: str, *, resume: bool = True
) -> None:
    """Downloads to NAME.partial, with the server's ETag or date for those bytes in NAME.version."""
    partial = target.with_name(f"{target.name}.partial")
    version = target.with_name(f"{target.name}.version")
    can_resume = resume and partial.exists() and version.exists()
    offset = partial.stat().st_size if can_resume else 0
    headers = {"Accept-Encoding": "identity"}  # a range must count the same bytes as the file
    if offset:
        # With If-Range, the server sends a changed file whole. Without it, the new file's end
        # would be joined to the old file's start.
        headers |= {"Range": f"bytes={offset}-", "If-Range": version.read_text()}
    with client.stream("GET", url, headers=headers) as response:
        if offset and response.status_code == httpx2.codes.REQUESTED_RANGE_NOT_SATISFIABLE:
            _fetch(client, url, target, name, resume=False)
            return
        if response.status_code not in (200, 206):
            raise HostlerError(
                "model_not_found",
                f"Cannot pull {name}: the server answered {response.status_code}.",
            )
        if "text/html" in response.headers.get("Content-Type", "") and "/blob/" in url:
            raw_view = "/raw/" if "github" in url or "gitlab" in url else "/resolve/"
            raw = url.replace("/blob/", raw_view, 1)
            raise HostlerError("model_invalid", f"That URL is the page about the file. Pull {raw}")
        if response.status_code == 200:  # the whole file, even if a range was asked for
            offset = 0
        version.unlink(missing_ok=True)
        if validator := response.headers.get("ETag") or response.headers.get("Last-Modified"):
            version.write_text(validator)
        total = offset + int(response.headers.get("Content-Length", 0))
        bar = tqdm(  # type: ignore[no-untyped-call]
            desc=target.name, total=total or None, initial=offset, unit="B", unit_scale=True
        )
        with bar, partial.open("ab" if offset else "wb") as file:
            for chunk in response.iter_bytes():
                file.write(chunk)
                bar.update(len(chunk))
            # A file under its final name is taken as complete, so its bytes must be on the disk
            # before the rename, in case the power fails.
            file.flush()
            os.fsync(file.fileno())
    partial.rename(target)
    version.unlink(missing_ok=True)
