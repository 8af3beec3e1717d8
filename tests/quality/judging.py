"""What a task is, and whether an answer to it is right."""

import dataclasses
import itertools
import json
import re
import subprocess
import sys
import tempfile

import jsonschema

_CALL_MARKER = r"<[|/]?(tool_calls?|function_call)\b"
_THINKING_MARKER = r"</?think>"


@dataclasses.dataclass
class Answer:
    """What the client's SDK made of a reply."""

    ending: str  # "stop", "tool_calls", "length" or "error"
    text: str = ""  # or the error
    calls: list = dataclasses.field(default_factory=list)  # [name, arguments as JSON text]
    thinking: str = ""


class Containing(str):
    """Stands for any text that has these words in it."""


class Calls:
    """These calls, each as (name, arguments), in any order, and no other."""

    def __init__(self, *calls):
        self.calls = [list(call) for call in calls]

    def fault(self, answer):
        if answer.ending != "tool_calls":
            return "no call"
        try:
            made = [[name, json.loads(arguments)] for name, arguments in answer.calls]
        except ValueError:
            return "arguments that are not JSON"
        if len(made) != len(self.calls):
            return "wrong number of calls"
        if not any(matches(list(order), made) for order in itertools.permutations(self.calls)):
            return "wrong call"
        return None


class Says:
    """Text with each of these in it. A tuple holds spellings, of which one is enough."""

    def __init__(self, *facts):
        self.facts = [fact if isinstance(fact, tuple) else (fact,) for fact in facts]

    def fault(self, answer):
        for spellings in self.facts:
            if not any(_has_words(answer.text, words) for words in spellings):
                return f"does not say {spellings[0]}"
        return None


class Value:
    def __init__(self, value):
        self.value = value

    def fault(self, answer):
        return None if matches(self.value, json.loads(answer.text)) else "wrong value"


class Fills:
    """Python code with a gap, for which `middle` is one right filling. Then `check` is true."""

    def __init__(self, prefix, middle, suffix, check):
        self.prefix, self.middle, self.suffix, self.check = prefix, middle, suffix, check

    def fault(self, answer):
        code = self.prefix + answer.text + self.suffix
        if self._repeats_suffix(code):
            return "runs on into the suffix"
        return None if _runs(f"{code}\nassert {self.check}\n") else "wrong code"

    def _repeats_suffix(self, code):
        """Running the code does not show it: a function may be defined twice, or return twice."""
        right = self.prefix + self.middle + self.suffix
        lines = [line.strip() for line in self.suffix.splitlines() if re.search(r"\w", line)]
        return any(code.count(line) > right.count(line) for line in lines)


@dataclasses.dataclass(frozen=True)
class Task:
    name: str
    messages: list  # in OpenAI's form
    expected: Calls | Says | Value | Fills
    tools: tuple = ()
    schema: dict | None = None
    kind: str = ""
    client: str = "openai"
    streamed: bool = False


@dataclasses.dataclass
class Verdict:
    fault: str | None  # None if the answer is right
    is_schema_answer: bool
    ended_normally: bool
    is_valid: bool
    has_call_as_text: bool


def judge(task, answer):
    # With tools and a schema, a call is no answer to the schema, but a step towards one.
    is_schema_answer = task.schema is not None and answer.ending != "tool_calls"
    ended_normally = answer.ending in ("stop", "tool_calls")
    is_valid = is_schema_answer and ended_normally and _is_valid(answer.text, task.schema)
    has_call_as_text = answer.ending != "error" and _spells_call(answer.text, task.tools)
    if has_call_as_text:
        fault = "call as text"
    elif not ended_normally:
        fault = f"ended with {answer.ending}"
    elif re.search(_THINKING_MARKER, answer.text):
        fault = "thinking in the text"
    elif task.kind == "thinking" and not answer.thinking.strip():
        fault = "no thinking"
    elif (answer.calls or answer.ending == "tool_calls") and not isinstance(task.expected, Calls):
        fault = "call where none is due"
    elif is_schema_answer and not is_valid:
        fault = "breaks the schema"
    else:
        fault = task.expected.fault(answer)
    return Verdict(fault, is_schema_answer, ended_normally, is_valid, has_call_as_text)


def matches(expected, value):
    """Equal, but for a text's case and full stop. A key that is left out counts as null."""
    match expected, value:
        case Containing(), str():
            return _has_words(value, expected)
        case str(), str():
            return value.casefold().removesuffix(".") == expected.casefold()
        case dict(), dict():
            return all(matches(expected.get(key), value.get(key)) for key in expected | value)
        case list(), list():
            return len(expected) == len(value) and all(map(matches, expected, value))
    return expected == value and isinstance(expected, bool) == isinstance(value, bool)


def _has_words(text, words):
    """Neither 142, 4.42 nor 42.5 says 42, but 42.0 and 42°C do."""
    after = r"(?!\d|\.\d*[1-9])" if words[-1].isdigit() else r"(?!\w)"
    return bool(re.search(rf"(?<!\w)(?<!\d\.){re.escape(words)}{after}", text, re.IGNORECASE))


def _is_valid(text, schema):
    try:
        jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())
    except (ValueError, jsonschema.ValidationError):
        return False
    return True


def _spells_call(text, tools):
    """In a family's markers, as JSON or as Python. A tool's name in a sentence is no call."""
    if not tools:
        return False
    name = "(" + "|".join(tool["function"]["name"] for tool in tools) + ")"
    forms = [_CALL_MARKER, rf'"\s*:\s*"{name}"', rf'"{name}"\s*:\s*\{{', rf"\b{name}\([^)]"]
    return any(re.search(form, text.replace("'", '"')) for form in forms)


def _runs(code):
    with tempfile.TemporaryDirectory() as folder:
        try:
            done = subprocess.run(
                [sys.executable, "-I", "-S", "-c", f"{code}print('checked')"],
                cwd=folder,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=20,
                check=False,
            )
        except subprocess.TimeoutExpired:
            return False
    return done.stdout.rstrip().endswith(b"checked")  # an exit before the check has status 0 too
