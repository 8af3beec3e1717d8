"""The calls of models that were trained on a format which their template never writes.

Such a template shows the tools, and expects a call in the history as the model's own text. With a
writer from here it seems to write calls, and the format is derived from it as from any other.
"""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

Function = dict[str, Any]  # a call's name and arguments
CallWriter = Callable[[list[Function]], str]


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _json_list(functions: list[Function]) -> str:
    return f"<|tool_call|>{_json(functions)}"


def _tagged_json(functions: list[Function]) -> str:
    return "\n".join(f"<tool_call>\n{_json(each)}\n</tool_call>" for each in functions)


def _python_list(functions: list[Function]) -> str:
    def call(name: str, arguments: dict[str, Any]) -> str:
        written = (f"{key}={_python(value)}" for key, value in arguments.items())
        return f"{name}({', '.join(written)})"

    calls = ", ".join(call(**function) for function in functions)
    return f"<|tool_call_start|>[{calls}]<|tool_call_end|>"


def _python(value: Any) -> str:
    return repr(value) if value is None or isinstance(value, bool) else _json(value)


class _Family(NamedTuple):
    token: str
    words: tuple[str, ...]  # by which its templates are known, beside the token
    write: CallWriter


_FAMILIES = (
    _Family("<|tool_call|>", (), _json_list),  # Granite 3
    _Family("<|tool_call_start|>", ("List of tools: ",), _python_list),  # LFM2
    _Family("<tool_call>", (), _tagged_json),  # SmolLM3, and others that follow Hermes
)


def trained_writer(source: str, is_token: Callable[[str], bool]) -> CallWriter | None:
    """By what the template speaks of, or else by the model's vocabulary."""
    named = [
        each for each in _FAMILIES if any(sign in source for sign in (each.token, *each.words))
    ]
    known = named or [each for each in _FAMILIES if is_token(each.token)]
    return known[0].write if known else None
