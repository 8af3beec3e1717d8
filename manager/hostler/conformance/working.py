"""Checks of a backend at work: health, cancellation, concurrency and bad input."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial

import grpc

from hostler.conformance.probe import (
    TOO_SHORT,
    TRIES,
    BreachError,
    NotApplicableError,
    Probe,
    expect,
)
from hostler.samples import hum
from hostler_sdk._shared.status import error_from
from hostler_sdk.v1 import backend_pb2 as pb

_LONG_TOKENS = 96
_POLL_SECONDS = 0.02
_LONG_ENOUGH_SECONDS = 0.3
_OPENINGS = (
    ("One, two, three,", "Monday, Tuesday,", "The capital of France is", "a b c d e"),
    ("10 20 30 40", "January, February,", "Twinkle, twinkle, little", "Thank you very"),
    ("first, second, third,", "2001, 2002, 2003,", "To be, or not to", "The United States of"),
)
_ODD_TEXTS = ("", " ", "naïve 日本語 🚂", "a\x00b\r\n\t", "{{ 7 * 7 }} {0} %s \\ \" '")


def _work(probe: Probe, text: str, amount: int) -> object:
    """Whichever kind of work the backend does."""
    if probe.generates:
        return probe.answer(probe.request(amount, text)).text
    if probe.has(pb.CAPABILITY_TRANSCRIBE):
        return probe.transcript(hum(1 + amount / 10), prompt=text)
    if probe.has(pb.CAPABILITY_SPEAK):
        return probe.speech(" ".join([text] * (1 + amount // 24)))
    if probe.has(pb.CAPABILITY_EMBED):
        return probe.call("Embed", pb.EmbedRequest(inputs=[text] * amount))
    return probe.call("Rerank", pb.RerankRequest(query=text, documents=[text] * amount))


def health(probe: Probe) -> None:
    before = probe.status().progress
    with ThreadPoolExecutor(1) as pool:
        work = pool.submit(_work, probe, probe.prompt, _LONG_TOKENS)
        while wait([work], _POLL_SECONDS).not_done:
            probe.status()
    work.result()
    expect(
        probe.status().progress > before,
        "Status.progress did not grow during a request, so slow work would look like a hang.",
        "Add to it at each step of work.",
    )


def cancellation(probe: Probe) -> None:
    request = probe.request(_LONG_TOKENS)
    remedy = (
        "Stop working when the call is cancelled. A Python engine must return from each step soon."
    )

    def progress_of(work: Callable[[], object]) -> int:
        """How far Status.progress moves from the start of `work` until the backend is idle."""
        before = probe.status().progress
        work()
        deadline = time.monotonic() + probe.patience
        while (status := probe.status()).active_requests:
            expect(
                time.monotonic() < deadline,
                f"A request was still active {probe.patience:g} s after its end.",
                remedy,
            )
            time.sleep(_POLL_SECONDS)
        return status.progress - before

    def leave_early() -> None:
        call = probe.start(request)
        next(call, None)
        call.cancel()

    started = time.monotonic()
    whole = progress_of(lambda: probe.answer(request))
    seconds = time.monotonic() - started
    # On a busy machine a cancellation can arrive late.
    stops_early = any(progress_of(leave_early) < 0.9 * whole for _ in range(TRIES))
    probe.answer(probe.request(1))  # it must still serve
    if seconds < _LONG_ENOUGH_SECONDS or whole < 8:
        raise NotApplicableError(TOO_SHORT)
    expect(stops_early, "A cancelled request was computed to its end.", remedy)


def concurrency(probe: Probe) -> None:
    places = probe.loaded.concurrency
    if places < 2:
        raise NotApplicableError("it takes one request at a time")
    work = partial(_work, probe, amount=6)
    for prompts in _OPENINGS:
        alone = list(map(work, prompts))
        with ThreadPoolExecutor(min(places, len(prompts))) as pool:
            together = list(pool.map(work, prompts))
        answers = zip(prompts, alone, together, strict=True)
        changed = [(prompt, own, mixed) for prompt, own, mixed in answers if own != mixed]
        # Batching changes rounding, which may flip a close choice of token. It does not change
        # half of the answers in every one of the sets, as state shared between requests does.
        if len(changed) < len(prompts) / 2 or not probe.repeatable:
            return
    prompt, own, mixed = changed[0]
    raise BreachError(
        f"{prompt!r} got {own!r} alone, and {mixed!r} beside other requests.\n"
        "Keep each request's state apart from the others', or set concurrency to 1."
    )


def errors(probe: Probe) -> None:
    for text in _ODD_TEXTS:
        try:
            probe.refusal(partial(_work, probe, text, 2))
        except grpc.RpcError as error:
            raise BreachError(
                f"The input {text!r} failed with: {error_from(error).message}\n"
                "Answer it, or refuse it with INVALID_ARGUMENT; "
                'in Python, raise HostlerError("invalid_request", ...).'
            ) from None
    _work(probe, probe.prompt, 1)  # it must still serve
