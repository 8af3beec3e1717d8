"""Ways in which models write calls that their templates never do, and so cannot be derived."""

import re
from dataclasses import replace

from hostler_sdk._runtime.parsing.formats import AnswerFormat, Calls
from hostler_sdk._runtime.parsing.markers import ID, NAME, TAG, squeeze

_ID_AFTER_ITS_OWN_TAG = re.compile(f"(?<={NAME})(?:{TAG.pattern}){ID}")
_ID_AS_A_MEMBER = re.compile(rf',\s*"\w+":\s*"{ID}"')
_HARMONY_THINKING = "<|channel|>analysis<|message|>"


def with_departures(form: AnswerFormat) -> AnswerFormat:
    if form.calls is None:
        return form
    calls = replace(
        form.calls,
        headings=_variants(form.calls.headings),
        headings_after_text=_variants(form.calls.headings_after_text),
        next_headings=_variants(form.calls.next_headings),
        closings=_variants(form.calls.closings),
    )
    if form.thinking is not None and squeeze(form.thinking.opening) == _HARMONY_THINKING:
        # Words for the user before a call come in the commentary channel.
        openings = (
            *form.text_openings,
            "<|channel|>commentary<|message|>",
            "<|channel|>final <|constrain|>json<|message|>",
            "<|channel|>final <|constrain|>JSON<|message|>",
        )
        return replace(form, text_openings=openings, calls=_harmony(calls))
    return replace(form, calls=calls)


def _variants(markers: tuple[str, ...]) -> tuple[str, ...]:
    variants = list(markers)
    for marker in markers:
        # Mistral's templates write each call's id into the history, but the models write none.
        variants.append(_ID_AS_A_MEMBER.sub("", _ID_AFTER_ITS_OWN_TAG.sub("", marker)))
        if marker.lstrip().startswith('{"name"'):  # Llama 3 copies this from its list of tools
            variants.append(marker.replace("{", '{"type": "function", ', 1))
    return tuple(dict.fromkeys(variants))


def _harmony(calls: Calls) -> Calls:
    """gpt-oss names the tool before or after the channel, and may or may not name a type."""
    recipient = f" to=functions.{NAME}"
    headings = [
        f"{address}{kind}<|message|>"
        for channel in ("<|channel|>commentary", "<|channel|>analysis")
        for address in (recipient + channel, channel + recipient)
        for kind in ("", " json", " <|constrain|>json", "<|constrain|>json", " <|constrain|> json")
    ]
    all_headings = tuple(dict.fromkeys([*calls.headings, *headings]))
    return replace(calls, headings=all_headings, trigger="to=functions.")
