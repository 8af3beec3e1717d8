"""Sample messages for probing a template, made of words that no template has."""

from typing import Any

from hostler_sdk._runtime.prompting.messages import Message

QUESTION, TEXT, THOUGHT, VALUE = "Zqquestion", "Zqtext", "Zqthought", "Zqvalue"
DESCRIPTION = "Zqdescription"
TOOLS = ("zqtoola", "zqtoolb")
IDS = ("zqcallida", "zqcallidb")  # nine letters, which every template takes
KEYS = ("zqkeya", "zqkeyb", "zqkeyc", "zqkeyd", "zqkeye")
_TYPES: tuple[dict[str, Any], ...] = (
    {"type": "string"},
    {"type": "integer"},
    {"type": "boolean"},
    {"type": "array", "items": {"type": "string"}},
    {"type": "object", "additionalProperties": {"type": "number"}},
)
PARAMETERS = {
    "type": "object",
    "properties": {
        key: {**kind, "description": "A value."} for key, kind in zip(KEYS, _TYPES, strict=True)
    },
    "required": [KEYS[0]],
}
TOOL_LIST = [
    {
        "type": "function",
        "function": {"name": name, "description": DESCRIPTION, "parameters": PARAMETERS},
    }
    for name in TOOLS
]


def call(number: int, arguments: dict[str, Any] | str) -> Message:
    function = {"name": TOOLS[number], "arguments": arguments}
    return {"id": IDS[number], "type": "function", "function": function}


def answer(text: str = "", thought: str = "", calls: list[Message] | None = None) -> Message:
    optional = {"reasoning_content": thought, "tool_calls": calls}
    message = {"role": "assistant", "content": text}
    return message | {key: value for key, value in optional.items() if value}


def conversation(roles: str) -> tuple[list[Message], list[str]]:
    """One message for each letter, and the words that they hold, in order.

    s, u and a are a system's, a user's and an assistant's text. c is a call, C one with text, and
    P two calls. r is the result of a call, and e an assistant's turn with no text.
    """
    messages: list[Message] = []
    words: list[str] = []
    answered = 0
    for position, letter in enumerate(roles):
        word = f"Zqword{chr(ord('a') + position)}"
        if letter == "e":
            messages.append(answer())
            continue
        if letter in "cCP":
            values = [f"{word}x", f"{word}y"][: 2 if letter == "P" else 1]
            calls = [call(number, {KEYS[0]: value}) for number, value in enumerate(values)]
            text = f"{word}t" if letter == "C" else ""
            messages.append(answer(text, calls=calls))
            words += filter(None, [text, *values])
            answered = 0
            continue
        role = {"s": "system", "u": "user", "a": "assistant", "r": "tool"}[letter]
        messages.append({"role": role, "content": word})
        words.append(word)
        if letter == "r":
            messages[-1]["tool_call_id"] = IDS[answered]
            answered += 1
    return messages, words
