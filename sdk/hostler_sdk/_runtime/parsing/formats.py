"""How a family of models writes its answers. The parser and the grammar both follow from this."""

from dataclasses import dataclass

from hostler_sdk._plugin import ToolFormat
from hostler_sdk._runtime.parsing.markers import NAME, TAG, squeeze


@dataclass(frozen=True)
class Thinking:
    opening: str
    closing: str


# Many models think in these, though their templates never write any thinking.
USUAL_THINKING = (Thinking("<think>", "</think>"), Thinking("[THINK]", "[/THINK]"))


@dataclass(frozen=True)
class Notation:
    """Arguments written as one literal: JSON, unless a field says otherwise."""

    python: bool = False  # (city='Rome')
    quote: str = ""  # {city:QUOTE Rome QUOTE}, where strings have no escapes

    @property
    def is_json(self) -> bool:
        return not self.python and not self.quote


@dataclass(frozen=True)
class Tags:
    """Arguments written one by one: a marker with KEY in it, the value, and `value_end`."""

    before_string: str
    before_other: tuple[str, ...]  # only where the marker names the value's type
    value_end: str
    wrapping: tuple[str, str] | None = None  # around a string with markup in it, as XML's CDATA

    @property
    def spaces_around_value(self) -> tuple[str, str]:
        """The template's own. Any other white space belongs to the value."""
        before = self.before_string.removeprefix(self.before_string.rstrip())
        return before, self.value_end.removesuffix(self.value_end.lstrip())


@dataclass(frozen=True, kw_only=True)
class Calls:
    """The calls read: heading ARGUMENTS (next_heading ARGUMENTS)* closing."""

    origin: str  # for the load report
    headings: tuple[str, ...]  # of a first call, up to its arguments; each has NAME in it
    headings_after_text: tuple[str, ...] = ()
    next_headings: tuple[str, ...] = ()
    closings: tuple[str, ...] = ()  # to the end of the turn; a model may stop anywhere in one
    before_text: str | None = None  # if text may follow the calls: the marker between them
    arguments: Notation | Tags = Notation()
    triggers: tuple[str, ...] = ()  # once a heading has one of these, it is held to the grammar
    example: str = ""
    id_length: int = 0  # if not 0, the template wants ids of so many letters and digits


@dataclass(frozen=True, kw_only=True)
class AnswerFormat:
    thinking: Thinking | None = None  # if the template shows that the model thinks
    text_openings: tuple[str, ...] = ()  # formats with channels mark the text too
    turn_end: str = ""  # from the end of the text to the end of the turn
    calls: Calls | None = None

    @property
    def thinkings(self) -> tuple[Thinking, ...]:
        return (self.thinking, *USUAL_THINKING) if self.thinking else USUAL_THINKING

    def thinking_opened_by(self, prompt: str) -> Thinking | None:
        return next((each for each in self.thinkings if _ends_with(prompt, each.opening)), None)

    def thinking_left_open_in(self, text: str) -> Thinking | None:
        for each in self.thinkings:
            if text.rfind(each.opening.strip()) > text.rfind(each.closing.strip()):
                return each
        return None

    def has_thinking_marker(self, text: str) -> bool:
        markers = (marker for each in self.thinkings for marker in (each.opening, each.closing))
        return any(marker.strip() in text for marker in markers)

    def ends_thinking(self, prompt: str) -> bool:
        for each in self.thinkings:
            # With channels, the same closing may end the user's turn.
            marker = each.opening + each.closing if self.text_openings else each.closing
            if _ends_with(prompt, marker):
                return True
        return False

    def opens_text(self, prompt: str) -> bool:
        return any(_ends_with(prompt, opening) for opening in self.text_openings)

    def tags_in_mid_turn(self) -> set[str]:
        markers = [self.thinking.closing] if self.thinking else []
        markers += self.calls.headings if self.calls else ()
        return {tag for marker in markers for tag in TAG.findall(marker)}

    def all_markers(self) -> str:
        markers = [*self.text_openings, self.turn_end]
        for thinking in self.thinkings:
            markers += [thinking.opening, thinking.closing]
        if calls := self.calls:
            markers += [*calls.headings, *calls.headings_after_text]
            markers += [*calls.next_headings, *calls.closings]
            tags = calls.arguments
            if isinstance(tags, Tags):
                markers += [tags.before_string, *tags.before_other, tags.value_end]
            else:
                markers.append(tags.quote)
        return " ".join(markers)

    def describe(self) -> str:
        parts = []
        if calls := self.calls:
            marker = TAG.search(calls.headings[0])
            after = f" after {marker[0]}" if marker else ""
            parts.append(f"tool calls: {_kind_of(calls.arguments)}{after} ({calls.origin})")
        if thinking := self.thinking:
            opening, closing = (" ".join(each.split()) for each in vars(thinking).values())
            parts.append(f"thinking: {opening} ... {closing}")
        return "; ".join(parts)


def _ends_with(prompt: str, marker: str) -> bool:
    return squeeze(prompt[-len(marker) - 64 :]).endswith(squeeze(marker))


def _kind_of(arguments: Notation | Tags) -> str:
    if isinstance(arguments, Tags):
        return "a tag for each argument"
    if arguments.quote:
        return f"literals quoted with {arguments.quote}"
    return "Python calls" if arguments.python else "JSON"


def write_calls(style: ToolFormat, calls: list[tuple[str, str]]) -> str:
    written = (name + style.middle + arguments for name, arguments in calls)
    return style.opening + style.separator.join(written) + style.closing


def calls_in(style: ToolFormat, origin: str) -> Calls:
    heading = style.opening + NAME + style.middle
    return Calls(
        origin=origin,
        headings=(heading,),
        headings_after_text=() if style.only_at_start else (heading,),
        next_headings=(style.separator + NAME + style.middle,) if style.separator else (),
        closings=(style.closing,),
        triggers=(squeeze(style.trigger),),
        example=write_calls(style, [("TOOL_NAME", '{"ARGUMENT": "VALUE"}')]),
        id_length=style.id_length,
    )


# For a template that writes no calls. A system message teaches it.
GENERIC_STYLE = ToolFormat(
    name="generic",
    trigger='{"tool_calls"',
    opening='{"tool_calls": [{"name": "',
    middle='", "arguments": ',
    separator='}, {"name": "',
    closing="}]}",
)
GENERIC = calls_in(GENERIC_STYLE, "generic, taught in the prompt")
