"""llguidance grammars for a request's constraint and tools. Refuses what cannot be enforced."""

import json
import re
from collections.abc import Mapping
from typing import Any

from llguidance import LLMatcher
from llguidance.gbnf_to_lark import gbnf_to_lark

from hostler_sdk._plugin import ToolFormat
from hostler_sdk._runtime.decoding import limits
from hostler_sdk._runtime.parsing.tool_formats import squeeze
from hostler_sdk._runtime.prompting.chats import must_call, offered_tools, parameters_of
from hostler_sdk._shared.errors import HostlerError
from hostler_sdk.v1 import backend_pb2 as pb

# With free white space a model can pad an answer for ever. A fixed layout also forces more tokens.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_OPEN_ENDED = {"additionalProperties", "patternProperties", "allOf", "anyOf", "oneOf", "$ref"}
_GBNF_ROOT = re.compile(r"(?m)^[^\S\n]*root\s*::=")


def _problem(grammar: str) -> str:
    return " ".join(LLMatcher.validate_grammar(grammar).split())[:400]


def _json_rule(schema: Any, **options: bool) -> str:
    schema = schema if isinstance(schema, dict) else {"allOf": [schema]}
    return "%json " + json.dumps(schema | {"x-guidance": _LAYOUT | options})


def _schema_problem(rule: str) -> str:
    try:
        grammar = LLMatcher.grammar_from_json_schema(rule.removeprefix("%json "))
    except ValueError as error:  # JSON that Python reads and llguidance does not, such as 1e999
        return str(error)[:400]
    return _problem(grammar)


def answer_grammar(constraint: pb.Constraint) -> str:
    """Raises invalid_request, with llguidance's reason, which names the keyword or the place."""
    if constraint.HasField("json_schema"):
        param = "json_schema"
        limits.check_schemas([constraint.json_schema], param)
        rule = _json_rule(json.loads(constraint.json_schema))
        grammar, problem = f"start: {rule}", _schema_problem(rule)
    elif constraint.HasField("regex"):
        param = "regex"
        limits.check_regex(constraint.regex, param)
        grammar = LLMatcher.grammar_from_regex(constraint.regex)
        problem = _problem(grammar)
    else:
        param, grammar = "grammar", constraint.grammar
        gbnf = bool(_GBNF_ROOT.search(grammar))
        limits.check_grammar(grammar, gbnf=gbnf)
        try:
            # Not through grammar_from, whose own test for GBNF is quadratic in blank lines.
            grammar = LLMatcher.grammar_from_lark(gbnf_to_lark(grammar) if gbnf else grammar)
            problem = _problem(grammar)
        except Exception as error:  # the GBNF reader raises plain Exception
            problem = str(error)[:400]
    if problem:
        raise HostlerError(
            "invalid_request", f"The {param} cannot be enforced: {problem}", param=param
        )
    return grammar


class CallGrammar:
    def __init__(self, chat: pb.Chat, style: ToolFormat, control_tokens: Mapping[str, int]) -> None:
        self._style = style
        self._control = {
            text: token for text, token in control_tokens.items() if text in style_text(style)
        }
        only_one_call = chat.single_tool_call or chat.required_tool
        self._parallel = bool(style.separator) and not only_one_call
        tools = [tool for tool in offered_tools(chat) if chat.required_tool in ("", tool.name)]
        limits.check_schemas([tool.parameters for tool in tools], "tools")
        self.arguments = {
            tool.name: _arguments_rule(tool, strict=tool.strict or must_call(chat))
            for tool in tools
        }

    def after(self, markup: str = "", *, or_answer: pb.Constraint | None = None) -> str | None:
        """The grammar of all that may follow `markup`, the start of a first call, if any may."""
        style = self._style
        rules, first, later = [], [], []
        for number, (name, arguments) in enumerate(self.arguments.items()):
            rules.append(f"arguments{number}: {arguments}")
            later_heading = style.separator + name + style.middle
            later.append(f"{self._literal(later_heading)} arguments{number}")
            rest = _remainder(style.opening + name + style.middle, markup)
            if rest is not None:
                first.append(f"{self._literal(rest)} arguments{number}")
        if not first:
            return None
        start = f"start: ({' | '.join(first)}) "
        if self._parallel:
            start += f"({' | '.join(later)})* "
        start += self._literal(style.closing)
        if or_answer is not None:
            start += " | answer"
            rules.append(f"answer: {_json_rule(json.loads(or_answer.json_schema))}")
        return "\n".join([start, *rules])

    def _literal(self, text: str) -> str:
        parts = [text]
        if self._control:
            any_control = "|".join(map(re.escape, self._control))
            parts = re.split(f"({any_control})", text)
        return " ".join(
            f"<[{self._control[part]}]>" if part in self._control else json.dumps(part)
            for part in parts
            if part
        )


def style_text(style: ToolFormat) -> str:
    return " ".join((style.opening, style.middle, style.separator, style.closing))


def _remainder(text: str, read: str) -> str | None:
    """`text` without its start `read`, where the two may differ in white space."""
    if not squeeze(text).startswith(squeeze(read)):
        return None
    for _ in squeeze(read):
        text = text.lstrip()[1:]
    return text.lstrip() if read[-1:].isspace() else text


def _names_all_its_arguments(schema: dict[str, Any]) -> bool:
    named, required = schema.get("properties"), schema.get("required") or []
    if not isinstance(named, dict) or not isinstance(required, list):
        return False
    open_ended = _OPEN_ENDED & schema.keys()
    return not open_ended and all(isinstance(key, str) and key in named for key in required)


def _arguments_rule(tool: pb.Tool, *, strict: bool) -> str:
    schema = {"type": "object"} | parameters_of(tool)
    if _names_all_its_arguments(schema):
        schema["additionalProperties"] = False  # a function has no use for any others
    rule = _json_rule(schema)
    if (problem := _schema_problem(rule)) and not strict:
        rule = _json_rule(schema, lenient=True, coerce_one_of=True)
        problem = problem if _schema_problem(rule) else ""
    if problem:
        raise HostlerError(
            "invalid_request",
            f"The parameters of {tool.name} cannot be enforced: {problem}",
            param="tools",
        )
    return rule
