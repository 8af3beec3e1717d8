"""From a request's input to token ids that fit the context."""

import bisect
import copy
import functools
import json
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from hostler_sdk._engine import Tokenizer
from hostler_sdk._runtime.parsing.formats import USUAL_THINKING
from hostler_sdk._runtime.parsing.text import encode_continuation
from hostler_sdk._runtime.prompting.pictures import ChatPictures
from hostler_sdk.shared.errors import HostlerError
from hostler_sdk.v1.backend_pb2 import Message

Messages = list[Message]

# Tokenizing megabytes only to refuse them would take seconds. Real text has about four per token.
_MAX_CHARACTERS_PER_TOKEN = 64
_ALWAYS_COUNTED_CHARACTERS = 2**20
_PRIVATE_USE = range(0xF0000, 0x10FFFE)
_THINKING_TAGS = {tag for each in USUAL_THINKING for tag in (each.opening, each.closing)}


def max_characters(context_size: int) -> int:
    return max(context_size * _MAX_CHARACTERS_PER_TOKEN, _ALWAYS_COUNTED_CHARACTERS)


class PromptEncoder:
    _pictures: ChatPictures | None = None

    def __init__(self, tokenizer: Tokenizer, context_size: int, tags: Iterable[str] = ()) -> None:
        """`tags` are what the template writes. Some are tokens without being control tokens."""
        self._tokenizer = tokenizer
        self._context_size = context_size
        control = {text for text in tokenizer.control_tokens if len(text) > 1}
        encoded = {tag: encode_continuation(tokenizer, tag) for tag in set(tags) - control}
        added = {tag: tokens[0] for tag, tokens in encoded.items() if len(tokens) == 1}
        self._added_ids = frozenset(added.values())
        # Templates cut an answer at the end of its thinking, whether that is a token or not.
        self._control = _any_of(control | added.keys() | (_THINKING_TAGS & encoded.keys()))
        # Clients send an answer's thinking back inside its text, and templates look for it there.
        self._control_in_answers = _any_of(control | (added.keys() - _THINKING_TAGS))

    def showing(self, pictures: ChatPictures) -> "PromptEncoder":
        twin = copy.copy(self)
        twin._pictures = pictures
        return twin

    def plain(self, text: str) -> list[int]:
        tokens = self._encode(text, control=True)
        start = list(self._tokenizer.start_tokens)
        return tokens if tokens[: len(start)] == start else start + tokens

    def chat(self, render: Callable[[Any], str], conversation: Any) -> list[int]:
        """The template's control tokens count. Those that the conversation spells stay text."""
        tokens, start = self._chat(render, conversation), list(self._tokenizer.start_tokens)
        # Most templates write the start token themselves, a few after some white space.
        return tokens if set(start) <= set(tokens[: len(start) + 2]) else start + tokens

    def _chat(self, render: Callable[[Any], str], conversation: Any) -> list[int]:
        written = json.dumps(conversation, ensure_ascii=False)
        self._check_size(written)
        if not any(self._control.search(text) for text in _strings(conversation)):
            return self._encode(render(conversation), control=True)

        # A mark inside each spelling hides it until the template's own tokens have been found.
        used = set(written)
        mark = next((chr(code) for code in _PRIVATE_USE if chr(code) not in used), None)
        if mark is None:
            raise HostlerError("invalid_request", "The messages use every private-use character.")
        rendered = render(self._marked(conversation, mark, self._control))
        tokens: list[int] = []
        done = 0
        for start, end in self._stretches_between_control_tokens(rendered):
            if mark in rendered[start:end]:
                tokens += self._encode(rendered[done:start], control=True)
                tokens += self._encode_as_text(rendered[start:end], mark)
                done = end
        return tokens + self._encode(rendered[done:], control=True)

    def _encode_as_text(self, marked: str, mark: str) -> list[int]:
        tokens = self._encode(marked.replace(mark, ""), control=False)
        if self._added_ids.isdisjoint(tokens):
            return tokens
        # A tokenizer finds its added tokens whatever it is told, unless they come in two parts.
        first, *others = marked.split(mark)
        tokens = self._encode(first, control=False)
        for part in others:
            tokens += self._around_pictures(
                part, functools.partial(encode_continuation, self._tokenizer)
            )
        return tokens

    def _marked(self, value: Any, mark: str, spellings: re.Pattern[str]) -> Any:
        if isinstance(value, str):
            while spellings.search(value):  # again, for spellings that overlap
                value = spellings.sub(lambda found: found[0][0] + mark + found[0][1:], value)
            return value
        if isinstance(value, list):
            return [self._marked(item, mark, spellings) for item in value]
        if not isinstance(value, dict):
            return value
        is_answer = value.get("role") == "assistant"
        begins_thinking = str(value.get("content")).lstrip().startswith(tuple(_THINKING_TAGS))
        answer_key = "content" if is_answer and begins_thinking else "prefix"
        return {
            self._marked(key, mark, spellings): self._marked(
                item, mark, self._control_in_answers if key == answer_key else spellings
            )
            for key, item in value.items()
        }

    def _stretches_between_control_tokens(self, text: str) -> Iterable[tuple[int, int]]:
        start = 0
        for found in self._control.finditer(text):
            yield start, found.start()
            start = found.end()
        yield start, len(text)

    def _encode(self, text: str, *, control: bool) -> list[int]:
        self._check_size(text)
        encode = functools.partial(self._tokenizer.encode, control=control)
        return self._around_pictures(text, encode) if text else []

    def _around_pictures(self, text: str, encode: Callable[[str], list[int]]) -> list[int]:
        return encode(text) if self._pictures is None else self._pictures.encode(text, encode)

    def _check_size(self, text: str) -> None:
        if len(text) > max_characters(self._context_size):
            raise too_long(f"{len(text)} characters", self._context_size)


def _any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(spellings, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def _strings(value: Any) -> Iterable[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _strings(item)


def too_long(size: int | str, context_size: int) -> HostlerError:
    """Clients match this wording: Claude Code the first sentence, and LiteLLM the second.

    `size` is a count of tokens, or words for it.
    """
    tokens = size if isinstance(size, int) else 0
    excess = f"{tokens} tokens > {context_size - 1} maximum" if tokens else size
    return HostlerError(
        "context_length_exceeded",
        f"The prompt is too long: {excess}. "
        f"This model's maximum context length is {context_size} tokens, answer included. "
        "Shorten the prompt, or raise context_size in the model's config. "
        "With truncate, a chat's earlier turns are dropped to make room.",
        needed_context=tokens + 1 if tokens else 0,
    )


def drop_old_turns(messages: Messages, fits: Callable[[Messages], bool]) -> Messages:
    """Drop as few whole turns as will do. System messages and the last turn always stay."""
    starts: Sequence[int] = [n for n, message in enumerate(messages) if message.role == "user"]

    def kept_from(start: int) -> Messages:
        return [
            message for n, message in enumerate(messages) if n >= start or message.role == "system"
        ]

    def fits_from(start: int) -> bool:
        try:
            return fits(kept_from(start))
        except HostlerError as error:
            if error.code != "context_length_exceeded":
                raise
            return False

    if not starts or fits_from(0):
        return messages
    first_fitting = bisect.bisect_left(starts, True, key=fits_from)
    last_turn = len(starts) - 1
    return kept_from(starts[min(first_fitting, last_turn)])
