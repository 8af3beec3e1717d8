"""These tests run in an install without torch, with models that hostler itself has pulled."""

import pytest

from tests.support import models
from tests.support.server import Server, run_cli


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """It has the pulled models, and "glance": SmolVLM with two tiles to a picture."""
    pytest.importorskip("faster_whisper")
    pytest.importorskip("piper")
    folder = tmp_path_factory.mktemp("media")
    for name in (models.VISION, models.WHISPER, models.VOICE, models.RERANKER):
        result = run_cli(folder, "pull", name)
        assert result.returncode == 0, result.stderr
    (folder / "glance.yaml").write_text(
        f"image_max_tokens: 128\nparameters: {{model: {models.VISION}}}"
    )
    with Server(folder, "--max-loaded", 8, HOSTLER_PROMPT_CACHE="1GiB") as server:
        yield server
