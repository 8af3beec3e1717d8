"""Drops the start of an input that is too long, for a request with `truncate`."""

import bisect
from collections.abc import Callable

from hostler_sdk._runtime.prompting.prompts import drop_old_turns, max_characters
from hostler_sdk.v1 import backend_pb2 as pb

Request = pb.GenerateRequest

_PICTURE_SIZE = 2000  # some 500 tokens; its file's size says nothing
_LARGEST_BLIND_SHARE = 0.9  # to keep after a refusal with no count, so that the tries are few


class Truncation:
    def __init__(self, request: Request, context_size: int) -> None:
        self._whole = self.request = request  # the second is what is left
        self._context_size = context_size
        # As in the built-in engines, the answer must fit too.
        wanted = request.max_tokens or context_size // 4
        self._limit = context_size - max(1, min(wanted, context_size // 2))

    @property
    def ignored(self) -> list[str]:
        if messages := len(self._whole.chat.messages) - len(self.request.chat.messages):
            return [f"messages[:{messages}]"]
        characters = len(self._whole.prompt) - len(self.request.prompt)
        return [f"prompt[:{characters}]"] if characters else []

    def cut_by_count(self, count: Callable[[Request], int]) -> None:
        """Keep as much as the server counts to fit."""
        most = max_characters(self._context_size)
        self._cut(lambda part: _size(part) <= most and count(part) <= self._limit)

    def cut_after_refusal(self, tokens: int | None) -> bool:
        """By the server's count of what it refused, if it gave one. False if no more can go."""
        least_known = max(tokens or 0, self._context_size)
        share = self._limit / least_known
        before = _size(self.request)
        target = before * (share if tokens else min(share, _LARGEST_BLIND_SHARE))
        self._cut(lambda part: _size(part) <= target)
        return _size(self.request) < before

    def _cut(self, fits: Callable[[Request], bool]) -> None:
        request = self.request
        if request.HasField("chat"):
            messages = list(request.chat.messages)
            kept = drop_old_turns(messages, lambda some: fits(_with_messages(request, some)))
            self.request = _with_messages(request, kept)
        elif not fits(request):
            starts = range(len(request.prompt) - 1)  # one character always stays
            start = bisect.bisect_left(starts, True, key=lambda n: fits(_from(request, n)))
            self.request = _from(request, start)


def _with_messages(request: Request, messages: list[pb.Message]) -> Request:
    part = Request()
    part.CopyFrom(request)
    del part.chat.messages[:]
    part.chat.messages.extend(messages)
    return part


def _from(request: Request, start: int) -> Request:
    part = Request()
    part.CopyFrom(request)
    part.prompt = request.prompt[start:]
    return part


def _size(request: Request) -> int:
    """In bytes of text, which grow in step with tokens."""
    pictures = [each for message in request.chat.messages for each in message.images]
    excess = sum(len(each.data) - _PICTURE_SIZE for each in pictures)
    return request.chat.ByteSize() - excess + len(request.prompt.encode())
