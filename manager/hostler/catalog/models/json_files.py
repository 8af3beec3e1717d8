"""Reads a model's JSON files, and explains those that turn out not to be JSON."""

import json
from pathlib import Path
from typing import Any

from hostler.catalog.models.impostors import explain, first_bytes, invalid

MAX_JSON_BYTES = 100 * 2**20  # the safetensors format's own limit for a header


def read_optional(path: Path) -> dict[str, Any]:
    return dict(read_json(path)) if path.exists() else {}


def read_json(path: Path, kind: type = dict) -> Any:
    head = first_bytes(path)
    try:
        if path.stat().st_size > MAX_JSON_BYTES:
            raise ValueError("it is too large")
        value = json.loads(path.read_bytes())
        if not isinstance(value, kind):
            raise ValueError(f"it holds a {type(value).__name__}")
    except (ValueError, RecursionError) as error:
        problem = f"is not valid JSON: {error}. Fix it, or download it again."
        # `explain` takes anything that starts like JSON for a server's error message.
        if not head.lstrip().startswith(b"{"):
            problem = explain(head) or problem
        raise invalid(f"{path} {problem}") from None
    return value
