"""Which responses can be recalled, and by whom."""

import pytest

from hostler.rest.openai.response_store import ResponseStore, Stored, item_id, new_response_id
from hostler_sdk import HostlerError
from tests.support.server import error_of

ENTRY = Stored(b"x" * 10_000, {})


def holds(store, response_id):
    try:
        return store.response("me", response_id) is not None
    except HostlerError:
        return False


def test_the_response_that_was_used_longest_ago_makes_room():
    store = ResponseStore(max_bytes=2 * ENTRY.size)
    store.add("me", "a", ENTRY)
    store.add("me", "b", ENTRY)
    store.response("me", "a")
    store.add("me", "c", ENTRY)
    assert [holds(store, each) for each in "abc"] == [True, False, True]


def test_a_response_expires_unless_it_is_used():
    now = 0
    store = ResponseStore(max_seconds=10, clock=lambda: now)
    store.add("me", "a", ENTRY)
    store.add("me", "b", ENTRY)
    now = 8
    store.response("me", "a")
    now = 11
    assert [holds(store, each) for each in "ab"] == [True, False]


def test_an_item_is_found_through_its_response():
    store, response_id = ResponseStore(), new_response_id()
    kept, other = item_id("msg", response_id, 12), item_id("msg", response_id, 1)
    store.add("me", response_id, Stored(b"", {kept: b"{}"}))
    assert store.item("me", kept) == b"{}"
    with pytest.raises(HostlerError, match=other):
        store.item("me", other)


def test_only_the_same_key_recalls_a_response_and_only_if_it_was_stored(start):
    server = start(HOSTLER_API_KEY="one,two")
    basics = {"model": server.script(), "input": "hi", "max_output_tokens": 2}

    def post(headers, **fields):
        return server.http.post("/v1/responses", json=basics | fields, headers=headers)

    def recalls(headers, response):
        reference = {"type": "item_reference", "id": response["output"][0]["id"]}
        return post(headers, previous_response_id=response["id"]), post(headers, input=[reference])

    one, two = {"Authorization": "Bearer one"}, {"Authorization": "Bearer two"}
    stored, unstored = post(one).json(), post(one, store=False).json()
    assert (stored["store"], unstored["store"]) == (True, False)
    for headers in (one, {"X-Api-Key": "one", "Authorization": "Bearer unused"}):
        assert [reply.status_code for reply in recalls(headers, stored)] == [200, 200]
    for headers, response in ((two, stored), (one, unstored)):
        errors = [error_of(each, 404, "response_not_found") for each in recalls(headers, response)]
        assert [error["param"] for error in errors] == ["previous_response_id", "input"]
