"""Turns as real templates write them, for a model to say back."""

import functools
import itertools
import json
import re
from dataclasses import dataclass

from hostler_sdk._runtime.prompting.probes import ProbedTemplate
from tests.support.llama_source import chat_templates
from tests.support.parrot import BOS, EOS

QUESTION = "What is on today?"
THOUGHT = "The user wants a plan."
THINKING_ON = {"enable_thinking": True, "thinking": True, "reasoning_effort": "high"}
TOOLS = {
    "plan_trip": {
        "city": {"type": "string"},
        "zip": {"type": "string"},
        "days": {"type": "integer"},
        "by_train": {"type": "boolean"},
    },
    "write_file": {
        "text": {"type": "string"},
        "lines": {"type": "array", "items": {"type": "number"}},
        "owner": {
            "type": "object",
            "properties": {
                "name": {"type": "string"},
                "tags": {"type": "array", "items": {"type": "string"}},
            },
            "additionalProperties": {"type": "string"},
        },
    },
    "get_time": {},
}
FUNCTIONS = [
    {
        "name": name,
        "description": f"Does {name}.",
        "parameters": {
            "type": "object",
            "properties": {key: kind | {"description": key} for key, kind in properties.items()},
            "required": list(properties)[:1],
        },
    }
    for name, properties in TOOLS.items()
]
TYPED = "plan_trip", {"days": 3, "zip": "4710", "city": "Köln", "by_train": True}
AWKWARD = (
    "write_file",
    {
        "text": 'if a < b:\n    say("it\'s <b>so</b>")  # {x}, [y]',
        "lines": [1, 2.5],
        "owner": {"tags": ["p", "q r"], "name": 'A "B"'},
    },
)
EMPTY = "get_time", {}
# Each is an assistant's thinking, text and calls.
TURNS = {
    "thinking and a call": (THOUGHT, "", [TYPED]),
    "two calls": ("", "", [EMPTY, TYPED]),
    "text before a call": ("", "One moment.", [EMPTY]),
    "awkward values": ("", "", [AWKWARD]),
    "thinking and text": (THOUGHT, "Nothing <b>is</b> on.", []),
}
# The manual names these.
NOT_READ = {"MiniMax-M3": TURNS, "LFM2.5-VL": ["awkward values"]}
FEWEST_CALLERS = 53


@dataclass
class Turn:
    """What a model writes, and what that says. A template may leave parts of a turn out."""

    written: str
    thinking: str
    text: str
    calls: list

    @property
    def meaning(self):
        return self.thinking, self.text, self.calls


class Family:
    def __init__(self, path):
        self.name, self.source = path.stem, path.read_text()
        self._template = ProbedTemplate(self.source, {"bos_token": BOS, "eos_token": EOS})

    def _after_question(self, *answer):
        messages = [{"role": "user", "content": QUESTION}, *answer]
        tools = [{"type": "function", "function": function} for function in FUNCTIONS]
        variables = THINKING_ON | {"add_generation_prompt": not answer}
        return self._template.sample(messages, tools, **variables).rpartition(QUESTION)[2]

    def _written(self, thinking, text, calls):
        message = {"role": "assistant", "content": text, "reasoning_content": thinking}
        if calls:
            message["tool_calls"] = [
                {
                    "id": f"abcdefgh{n}",
                    "type": "function",
                    "function": {"name": tool, "arguments": arguments},
                }
                for n, (tool, arguments) in enumerate(calls)
            ]
        return _as_a_model_goes_on(self._after_question(), self._after_question(message))

    @functools.cached_property
    def _end_token(self):
        """A parrot ends with a token of its own, so this one is left out."""
        end = self._written("", "Hello.", []).partition("Hello.")[2].strip()
        is_mid_turn = end in self._written(THOUGHT, "", [EMPTY]).partition(EMPTY[0])[0]
        return end if end and not is_mid_turn else EOS

    def turn(self, name):
        """None if the template refuses it, or writes none of its calls."""
        thinking, text, calls = TURNS[name]
        before_thought, has_thought, _ = self._written(THOUGHT, "", [EMPTY]).partition(THOUGHT)
        if has_thought and not before_thought.strip():  # the prompt has begun the thinking
            thinking = THOUGHT
        written = self._written(thinking, text, calls).partition(self._end_token)[0]
        written = re.split(r"<\|(?:START|END)_OF_TURN_TOKEN", written)[0]  # Cohere's go on after it
        said = [call for call in calls if call[0] in written]
        if not written or (calls and not said):
            return None
        if text and before_thought.strip() and written.startswith(before_thought + text):
            return Turn(written, text, "", said)  # gpt-oss has words before a call as thinking
        return Turn(
            written, thinking if thinking in written else "", text if text in written else "", said
        )


def _as_a_model_goes_on(prompt, turn):
    """The turn from where the prompt ends. Many templates write the two a little differently."""
    pieces = [re.findall(r"<[^<>\s]+>|\w+|\S", each) for each in (prompt, turn)]
    shared = [
        a
        for a, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(*pieces, strict=False))
    ]
    rest = re.sub("^" + "".join(rf"\s*{re.escape(piece)}" for piece in shared), "", turn)
    unshared = "".join(pieces[0][len(shared) :])
    if unshared and rest.startswith(pieces[0][-1]):  # after instructions that the history lacks
        return rest.removeprefix(pieces[0][-1])
    if not unshared:
        left_open = prompt.rstrip().endswith("<think>") and "</think>" not in rest
        return "</think>" * left_open + rest.removeprefix(prompt[len(prompt.rstrip()) :])
    if unshared.endswith("</think>") or "think" not in unshared.rpartition("<")[2]:
        return rest
    # The prompt opens a block of thinking that the history lacks, or has only the end of.
    closing = unshared[unshared.rindex("<") :].replace("<", "</")
    return rest if closing in rest else closing + rest


@functools.cache
def families():
    return [Family(path) for path in chat_templates()]


@functools.cache
def callers():
    """Each family whose template writes calls, with its turns by name."""
    found = []
    for family in families():
        names = [name for name in TURNS if name not in NOT_READ.get(family.name, ())]
        turns = {name: turn for name in names if (turn := family.turn(name))}
        if "thinking and a call" in turns:
            found.append((family, turns))
    return found


def chat_of(**more):
    tools = [each | {"parameters": json.dumps(each["parameters"])} for each in FUNCTIONS]
    variables = json.dumps(THINKING_ON)
    messages = [{"role": "user", "content": QUESTION}]
    return {"messages": messages, "tools": tools, "template_variables": variables} | more
