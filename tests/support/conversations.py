"""Conversations that clients send and that many templates refuse, or cut."""

import json

from tests.support.families import FUNCTIONS

# s, u, a and r are a system's, a user's, an assistant's and a tool's text. c is a call, C one with
# text and thinking, P two calls, and B a broken one. t is an answer with thinking, e one with no text.
CONVERSATIONS = {
    "a system message": "su",
    "only a system message": "s",
    "a second system message": "ssu",
    "a late system message": "suasu",
    "a system message last": "uaus",
    "a system message after a result": "sucrsau",
    "two of the user's turns": "uuauu",
    "two of the assistant's turns": "uaau",
    "an assistant first": "au",
    "an assistant after the system": "sau",
    "a user after a result": "ucru",
    "text, then a call": "uacrau",
    "text beside a call": "uCrCrau",
    "two calls": "uPrraucr",
    "thinking": "ututu",
    "an answer cut while thinking": "ueu",
    "a broken call": "uBrau",
    "a call with no result": "ucuau",
    "a result with no call": "uaru",
}
ROLES = {"s": "system", "u": "user", "r": "tool"}


def chat_for(name, with_tools):
    """The fields of a Chat, and the words that must reach its prompt."""
    messages, words, ids = [], [], []
    for place, letter in enumerate(CONVERSATIONS[name]):
        word = f"word{place}of"
        message = {
            "role": ROLES.get(letter, "assistant"),
            "content": "" if letter in "cPBe" else word,
        }
        if letter in "Cte":
            message["reasoning"] = "Let me see."
        if letter == "r":
            message["tool_call_id"] = ids.pop(0) if ids else "call_lost"
        cities = {"c": "x", "C": "x", "B": "x", "P": "xy"}.get(letter, "")
        if cities:
            ids = [f"call_{place}_{city}" for city in cities]
        message["tool_calls"] = [
            {
                "id": id_,
                "name": "plan_trip",
                "arguments": json.dumps({"city": word + city})[: -2 if letter == "B" else None],
            }
            for id_, city in zip(ids, cities, strict=False)
        ]
        messages.append(message)
        words += filter(None, [message["content"], *(word + city for city in cities)])
    tools = [
        each | {"parameters": json.dumps(each["parameters"])} for each in FUNCTIONS if with_tools
    ]
    return {"messages": messages, "tools": tools}, words + [each["description"] for each in tools]
