"""Tools in plain text, for a template that does not list them or does not write calls."""

import itertools
import json

from hostler_sdk._runtime.parsing.formats import GENERIC, GENERIC_STYLE, Calls, write_calls
from hostler_sdk._runtime.prompting.messages import Message, Tool
from hostler_sdk._runtime.prompting.reshaping import merged, result_as_text


def with_lesson(messages: list[Message], tools: list[Tool], calls: Calls) -> list[Message]:
    listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    how = "one or more, reply with only this JSON" if calls is GENERIC else "one, write"
    lesson = {
        "role": "system",
        "content": (
            f"You can call these tools:\n{listing}\n"
            f"To call {how}:\n{calls.example}\n"
            "If you need no tool, answer as usual."
        ),
    }
    if messages[0]["role"] == "system":
        return [merged(messages[0], lesson), *messages[1:]]
    return [lesson, *messages]


def calls_as_text(messages: list[Message]) -> list[Message]:
    """Calls are written in the generic format, and their results are the user's words."""
    if not any(message.get("tool_calls") or message["role"] == "tool" for message in messages):
        return messages
    names: dict[str, str] = {}  # of tools, by the call's id
    turns = []
    for message in messages:
        turn = dict(message)
        if calls := turn.pop("tool_calls", None):
            names |= {call["id"]: call["function"]["name"] for call in calls}
            turn["content"] = f"{turn['content']}\n{_written(calls)}".lstrip()
        if turn["role"] == "tool":
            turn = result_as_text(turn, names.get(turn["tool_call_id"]))
        turns.append(turn)
    by_role = itertools.groupby(turns, key=lambda turn: turn["role"])
    return [
        {"role": role, "content": "\n\n".join(turn["content"] for turn in group)}
        for role, group in by_role
    ]


def _written(calls: list[Message]) -> str:
    functions = (call["function"] for call in calls)
    return write_calls(
        GENERIC_STYLE,
        [(each["name"], json.dumps(each["arguments"], ensure_ascii=False)) for each in functions],
    )
