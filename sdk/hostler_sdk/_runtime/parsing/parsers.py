"""Splits an answer into thinking, text and tool calls, the same however it is cut into pieces."""

import enum
import secrets
from collections.abc import Iterable, Mapping
from typing import Any

from hostler_sdk._runtime.parsing.arguments import ArgumentReader, reader_for
from hostler_sdk._runtime.parsing.formats import USUAL_THINKING, AnswerFormat, Thinking
from hostler_sdk._runtime.parsing.markers import (
    NAME,
    TAG,
    Finding,
    Markers,
    Reading,
    read,
    shared_start,
    squeeze,
)
from hostler_sdk._runtime.parsing.text import StopFilter
from hostler_sdk.v1.backend_pb2 import GenerateChunk


class Stage(enum.Enum):
    START = enum.auto()  # between parts: any may begin
    THINKING = enum.auto()
    TEXT = enum.auto()
    ARGUMENTS = enum.auto()
    AFTER_CALL = enum.auto()


class AnswerParser:
    def __init__(
        self,
        form: AnswerFormat,
        tools: Mapping[str, Mapping[str, Any]],
        *,
        stage: Stage,
        thinking: Thinking | None = None,
        stops: Iterable[str] = (),
        verbatim: bool = False,
    ) -> None:
        """`tools` has each one's parameters, and `thinking` is the block that the prompt opened.

        With `verbatim`, the text is under a constraint, and nothing in it is a marker.
        """
        self.stage = stage
        self.calls = 0
        self.stops = StopFilter(stops)
        self.has_thought = stage is Stage.THINKING
        # For the guide: how many markers have passed, and what came with the latest in its token.
        self.markers_passed = 0
        self.after_marker = ""
        self.begun_call: str | None = None  # set once the text can only be a call's start

        self._form, self._tools, self._verbatim = form, tools, verbatim
        self._calls = form.calls if tools else None
        self.thinking = thinking
        usual = () if verbatim else USUAL_THINKING
        self._thinkings = {each.opening: each for each in (*usual, form.thinking) if each}
        self._markers: dict[object, Markers] = {}
        self._reader: ArgumentReader | None = None
        self._held = ""
        self._skips_space = stage is Stage.THINKING or (verbatim and bool(tools))
        self._last = False
        self._thoughts: list[str] = []
        self._texts: list[str] = []
        self._chunk = GenerateChunk()

    @property
    def ends_with_a_call(self) -> bool:
        return self.calls > 0 and self.stage is not Stage.ARGUMENTS

    def feed(self, text: str) -> GenerateChunk:
        self._held += text
        while self.stops.matched is None and self._step():
            pass
        chunk, self._chunk = self._chunk, GenerateChunk()
        chunk.reasoning, chunk.text = "".join(self._thoughts), "".join(self._texts)
        self._thoughts.clear()
        self._texts.clear()
        return chunk

    def finish(self, *, cut: bool) -> GenerateChunk:
        """What was held back. `cut` says that the model did not end the answer itself."""
        self._last = True
        chunk = self.feed("")
        chunk.text += self.stops.flush()
        ends_in_arguments = self.stage is Stage.ARGUMENTS and not cut
        if ends_in_arguments and self._reader is not None and (ending := self._reader.close()):
            chunk.tool_calls.add(index=self.calls - 1, arguments=ending)
            self.stage = Stage.AFTER_CALL
        return chunk

    def _step(self) -> bool:
        """Use up what can be of the held text. Returns whether the stage has changed."""
        if self.stage is Stage.ARGUMENTS:
            return self._read_arguments()
        if self.stage is Stage.AFTER_CALL:
            return self._read_after_call()
        if self.stage is Stage.START:
            return self._read_start()
        return self._read_prose()

    # The markers that can end each stage.

    def _exits(self) -> Markers:
        key = self.stage, self.thinking, self.has_thought
        if key not in self._markers:
            self._markers[key] = Markers(self._exit_list(), self._tools)
        return self._markers[key]

    def _exit_list(self) -> list[str]:
        form, calls = self._form, self._calls
        if self.stage is Stage.THINKING:
            return [self.thinking.closing] if self.thinking else []
        if self.stage is Stage.AFTER_CALL:
            return list(calls.next_headings) if calls else []
        if self.stage is Stage.TEXT and self._verbatim:
            return []
        has_channels = bool(form.text_openings)
        if self.stage is Stage.START:
            # Without channels, a second block of thinking is only text.
            exits = list(self._thinkings) if has_channels or not self.has_thought else []
            exits += [*form.text_openings, *(calls.headings if calls else ())]
        else:
            exits = [form.thinking.closing] if form.thinking and has_channels else []
        if calls:
            exits += calls.headings_after_text
        # The turn's last tag is the end token, which never gets here. Those before it do.
        is_needed = len(TAG.findall(form.turn_end)) > 1 or any(
            shared_start(form.turn_end, each) for each in exits
        )
        if is_needed and TAG.match(form.turn_end.lstrip()) and not self._verbatim:
            exits.append(form.turn_end)
        return exits

    # The stages.

    def _read_start(self) -> bool:
        finding = self._exits().at(self._held, 0, last=self._last)
        if finding is not None:
            if finding.reading is not None:
                self._pass(finding.reading)
                return True
            if self._awaits(finding):
                return False
        self.stage = Stage.TEXT
        return True

    def _read_prose(self) -> bool:
        if self._skips_space:
            self._held = self._held.lstrip()
            self._skips_space = not self._held
        exits, held = self._exits(), self._held
        finding = exits.search(held, last=self._last)
        if finding is not None and (finding.reading is not None or self._awaits(finding)):
            prose = held[: finding.start].rstrip()
        else:
            # White space is held, since a marker may follow.
            prose = held.rstrip() if exits and not self._last else held
            finding = None
        self._emit(prose)
        if finding is None or finding.reading is None:
            self._held = "" if self._last else held[len(prose) :]
            return False
        if self.stops.matched is None:
            self._pass(finding.reading)
        return True

    def _awaits(self, finding: Finding) -> bool:
        """Whether to hold back what may be the start of a marker; or at the end, to drop it."""
        if self._last:
            return any(TAG.search(each.spelled) for each in finding.candidates)
        triggers = self._calls.triggers if self._calls else ()
        only_calls = all(NAME in each.marker for each in finding.candidates)
        spelled = finding.candidates[0].spelled
        if only_calls and any(trigger in squeeze(spelled) for trigger in triggers):
            self.begun_call = spelled
        return True

    def _emit(self, prose: str) -> None:
        if self.stage is Stage.THINKING:
            self._thoughts.append(prose)
        else:
            self._texts.append(self.stops.feed(prose))

    def _pass(self, reading: Reading) -> None:
        self._held = self.after_marker = self._held[reading.end :]
        self._skips_space = True
        if reading.name:
            self._begin_call(reading)
            return
        self.markers_passed += 1
        if self.stage is Stage.START and reading.marker in self._thinkings:
            self.stage, self.thinking = Stage.THINKING, self._thinkings[reading.marker]
            self.has_thought = True
        elif self.stage is Stage.START and reading.marker in self._form.text_openings:
            self.stage = Stage.TEXT
        else:
            self.stage = Stage.START

    def _begin_call(self, heading: Reading) -> None:
        assert self._calls is not None
        if self.stage is not Stage.AFTER_CALL:
            self.begun_call = heading.spelled + self.after_marker
        self._texts.append(self.stops.flush())
        call_id = f"call_{secrets.token_hex(12)}"
        self._chunk.tool_calls.add(index=self.calls, id=call_id, name=heading.name)
        self._reader = reader_for(self._calls.arguments, self._tools[heading.name])
        self.calls += 1
        self.stage = Stage.ARGUMENTS

    def _read_arguments(self) -> bool:
        assert self._reader is not None
        arguments, self._held = self._reader.read(self._held)
        if arguments and self._chunk.tool_calls:
            self._chunk.tool_calls[-1].arguments += arguments
        elif arguments:
            self._chunk.tool_calls.add(index=self.calls - 1, arguments=arguments)
        if self._reader.done:
            self.stage = Stage.AFTER_CALL
        return self._reader.done

    def _read_after_call(self) -> bool:
        assert self._calls is not None
        finding = self._exits().at(self._held, 0, last=self._last)
        if finding is not None and finding.reading is not None:
            self._pass(finding.reading)
            return True
        closings = [
            read(closing, self._held, 0, self._tools, last=self._last)
            for closing in self._calls.closings
        ]
        if finding is not None or any(closing.may_go_on for closing in closings):
            return False
        self._held = self._held[max((closing.end for closing in closings), default=0) :]
        self.stage, self.begun_call = Stage.TEXT, None
        return True
