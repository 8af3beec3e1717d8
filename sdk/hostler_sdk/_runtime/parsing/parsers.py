"""Splits an answer into thinking, text and tool calls, the same however it is cut into pieces."""

import secrets
from collections.abc import Collection

from hostler_sdk._plugin import ToolFormat
from hostler_sdk._runtime.parsing.tool_formats import squeeze
from hostler_sdk.v1.backend_pb2 import GenerateChunk

THINKING_TAGS = {"<think>": "</think>", "[THINK]": "[/THINK]"}


def open_thinking_tag(prompt_end: str) -> str | None:
    """Some templates open the thinking block themselves."""
    return next((tag for tag in THINKING_TAGS if prompt_end.rstrip().endswith(tag)), None)


def _safe_length(text: str, marker: str) -> int:
    """How much of `text` is neither the start of `marker` nor white space before that."""
    earliest = max(0, len(text) - len(marker) + 1)
    start = next(n for n in range(earliest, len(text) + 1) if marker.startswith(text[n:]))
    return len(text[:start].rstrip())


class ThinkingParser:
    """Takes off a thinking block at the start of an answer, and the white space around it."""

    def __init__(self, opened: str | None = None, *, may_open: bool = True) -> None:
        self._closing = THINKING_TAGS[opened] if opened else ""
        self._undecided = may_open and not opened
        self._skip_space = bool(opened)
        self._held = ""

    @property
    def thinking(self) -> bool:
        return bool(self._closing)

    def feed(self, text: str) -> tuple[str, str]:
        """New reasoning, and new text after it."""
        text = self._held + text
        self._held = reasoning = ""
        if self._undecided:
            start = text.lstrip()
            if tag := next((tag for tag in THINKING_TAGS if start.startswith(tag)), None):
                text = start.removeprefix(tag)
                self._closing = THINKING_TAGS[tag]
                self._skip_space = True
            elif any(tag.startswith(start) for tag in THINKING_TAGS):
                self._held = text
                return "", ""
            self._undecided = False
        if self._closing:
            text = self._without_first_space(text)
            reasoning, closed, rest = text.partition(self._closing)
            if not closed:
                safe = _safe_length(text, self._closing)
                self._held = text[safe:]
                return text[:safe], ""
            text = rest
            self._closing = ""
            self._skip_space = True
        return reasoning.rstrip(), self._without_first_space(text)

    def _without_first_space(self, text: str) -> str:
        if self._skip_space:
            text = text.lstrip()
            self._skip_space = not text
        return text

    def flush(self) -> tuple[str, str]:
        held, self._held = self._held, ""
        return (held, "") if self.thinking else ("", held)


class ToolCallParser:
    """Finds calls in any ToolFormat. What begins like a call but names no tool stays text."""

    def __init__(
        self, style: ToolFormat, names: Collection[str], *, only_at_start: bool = False
    ) -> None:
        self.calls = 0
        # What has been read of a call's heading, from the trigger on.
        self.markup: str | None = None
        self._style = style
        self._names = names
        self._only_at_start = only_at_start or style.only_at_start
        self._watching = True
        self._held = ""
        self._depth = 0
        self._in_arguments = self._in_string = self._escaped = False

    @property
    def complete(self) -> bool:
        return self.calls > 0 and not self._in_arguments

    def feed(self, text: str, chunk: GenerateChunk) -> None:
        for character in text:
            if self._in_arguments:
                self._read_arguments(character, chunk)
            elif self.markup is not None:
                self._read_heading(self.markup + character, chunk)
            else:
                self._read_text(character, chunk)

    def flush(self, chunk: GenerateChunk) -> None:
        if not self.calls:
            chunk.text += self._held + (self.markup or "")
        self._held, self.markup = "", None

    def _read_text(self, character: str, chunk: GenerateChunk) -> None:
        text, trigger = self._held + character, self._style.trigger
        if self._watching and text.endswith(trigger):
            self._held, self.markup = text.removesuffix(trigger), trigger
            return
        safe = _safe_length(text, trigger) if self._watching else len(text)
        if safe and self._only_at_start:
            self._watching, safe = False, len(text)
        chunk.text += text[:safe]
        self._held = text[safe:]

    def _read_heading(self, markup: str, chunk: GenerateChunk) -> None:
        style, read = self._style, squeeze(markup)
        self.markup = markup
        lead = style.separator if self.calls else style.opening
        headings = {squeeze(lead + name + style.middle): name for name in self._names}
        if read in headings:
            chunk.tool_calls.add(
                index=self.calls, id=f"call_{secrets.token_hex(12)}", name=headings[read]
            )
            self.calls += 1
            self._in_arguments = True
            self._held = self.markup = ""
        elif not self.calls and not any(heading.startswith(read) for heading in headings):
            chunk.text += self._held + markup[0]
            self._held, self.markup = "", None
            self._watching = not self._only_at_start
            self.feed(markup[1:], chunk)

    def _read_arguments(self, character: str, chunk: GenerateChunk) -> None:
        if not self._depth and character.isspace():
            return
        if self._in_string:
            self._in_string = self._escaped or character != '"'
            self._escaped = not self._escaped and character == "\\"
        else:
            self._in_string = character == '"'
            self._depth += (character in "{[") - (character in "}]")
        if not chunk.tool_calls:
            chunk.tool_calls.add(index=self.calls - 1)
        chunk.tool_calls[-1].arguments += character
        self._in_arguments = self._depth > 0


class AnswerParser:
    """Thinking first, then text and calls."""

    def __init__(self, thinking: ThinkingParser, tools: ToolCallParser | None = None) -> None:
        self.thinking = thinking
        self.tools = tools

    def feed(self, text: str, *, last: bool = False) -> GenerateChunk:
        reasoning, text = self.thinking.feed(text)
        if last:
            held_reasoning, held_text = self.thinking.flush()
            reasoning, text = reasoning + held_reasoning, text + held_text
        if self.tools is None:
            return GenerateChunk(reasoning=reasoning, text=text)
        chunk = GenerateChunk(reasoning=reasoning)
        self.tools.feed(text, chunk)
        if last:
            self.tools.flush(chunk)
        return chunk
