"""Downloads a GGUF, split or not, from a plain URL, and resumes one that was cut."""

import os
import re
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
    url, files = urlsplit(source.url), parts_of(source.file)
    folder = url.path.rstrip("/").rpartition("/")[0]
    with httpx2.Client(follow_redirects=True, timeout=_TIMEOUT_SECONDS) as client:
        for file in files:
            if not (staged / file).exists():
                part = url if file == source.file else url._replace(path=f"{folder}/{quote(file)}")
                _fetch(client, part.geturl(), staged / file, source.name)
    # Without the user name, password and query, which may be secrets.
    public = url._replace(netloc=url.netloc.rpartition("@")[2], query="", fragment="").geturl()
    return Download(public, "", files[0], files)


def _fetch(
    client: httpx2.Client, url: str, target: Path, name: str, *, resume: bool = True
) -> None:
    partial, version = (
        target.with_name(f"{target.name}.{suffix}") for suffix in ("partial", "version")
    )
    headers = {"Accept-Encoding": "identity"}
    have = partial.stat().st_size if resume and partial.exists() and version.exists() else 0
    if have:
        # With If-Range, a file that has changed comes whole instead of being joined to the old start.
        headers |= {"Range": f"bytes={have}-", "If-Range": version.read_text()}
    with client.stream("GET", url, headers=headers) as response:
        if have and response.status_code == 416:
            _fetch(client, url, target, name, resume=False)
            return
        if response.status_code not in (200, 206):
            raise HostlerError(
                "model_not_found",
                f"Cannot pull {name}: the server answered {response.status_code}.",
            )
        if "text/html" in response.headers.get("Content-Type", "") and "/blob/" in url:
            raw = re.sub(
                "/blob/",
                "/raw/" if "github" in url or "gitlab" in url else "/resolve/",
                url,
                count=1,
            )
            raise HostlerError("model_invalid", f"That URL is the page about the file. Pull {raw}")
        have = have if response.status_code == 206 else 0
        version.unlink(missing_ok=True)
        if validator := response.headers.get("ETag") or response.headers.get("Last-Modified"):
            version.write_text(validator)
        total = have + int(response.headers.get("Content-Length", 0))
        bar = tqdm(desc=target.name, total=total or None, initial=have, unit="B", unit_scale=True)  # type: ignore[no-untyped-call]
        with bar, partial.open("ab" if have else "wb") as file:
            for chunk in response.iter_bytes():
                bar.update(file.write(chunk))
            file.flush()
            os.fsync(file.fileno())
    partial.rename(target)
    version.unlink(missing_ok=True)
