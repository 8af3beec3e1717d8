"""A backend whose context cannot grow is loaded again for a request that needs more."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from hostler.planning.contexts import sizes_that_hold
from tests.support import models
from tests.support.server import error_of, text_of

TRAINED = 20000


@pytest.mark.parametrize(
    ("tokens", "limit", "expected"),
    [(8193, 40960, [16384, 10240]), (30000, 40960, [40960, 34816]), (99, 99, [99]), (100, 99, [])],
)
def test_a_new_context_leaves_room_within_the_limit(tokens, limit, expected):
    assert sizes_that_hold(tokens, limit) == expected


@pytest.fixture
def serve(start, tmp_path):
    def with_config(**keys):
        models.tiny_model(tmp_path / "tiny", max_position_embeddings=TRAINED, num_hidden_layers=1)
        (tmp_path / "tiny.yaml").write_text(json.dumps({"backend": "transformers", **keys}))
        return start()

    return with_config


def test_a_long_prompt_is_served_and_those_that_wait_are_kept(serve):
    server = serve()
    error_of(server.complete("tiny", [5] * TRAINED), 400, "context_length_exceeded")
    assert server.status("tiny")["loaded"]["context_size"] == 8192
    with ThreadPoolExecutor(6) as pool:
        prompts = [[5] * length for length in (10, 8200, 10, 8300, 10, 10)]
        for reply in pool.map(lambda prompt: server.complete("tiny", prompt), prompts):
            text_of(reply)
    status = server.status("tiny")
    assert (status["loaded"]["context_size"], status["crashes"]) == (16384, 0)
    assert "so the model was loaded again with 16384." in " ".join(status["report"]["warnings"])
    assert len(server.logged(event="model loaded")) == 2
    server.admin("unload", "tiny")
    assert server.admin("load", "tiny").json()["loaded"]["context_size"] == 8192


def test_a_longer_prompt_that_comes_during_a_reload_is_served_too(serve):
    server = serve()
    with ThreadPoolExecutor() as pool:
        first = pool.submit(server.complete, "tiny", [5] * 8200)
        server.wait_for("a request needs a context")
        text_of(server.complete("tiny", [5] * 16400, max_tokens=1))
        text_of(first.result())


def test_the_configs_context_stays(serve):
    server = serve(context_size=8192)
    error_of(server.complete("tiny", [5] * 8200), 400, "context_length_exceeded")
    assert len(server.logged(event="model loaded")) == 1
