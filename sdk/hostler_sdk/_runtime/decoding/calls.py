"""The grammar of an answer's tool calls."""

from collections.abc import Collection, Mapping
from typing import Any

from hostler_sdk._runtime.decoding import limits
from hostler_sdk._runtime.decoding.bare_arguments import keyword_arguments, tagged_arguments
from hostler_sdk._runtime.decoding.keywords import (
    Schema,
    is_plain_object,
)
from hostler_sdk._runtime.decoding.lark import Rules, either, literal
from hostler_sdk._runtime.decoding.schemas import (
    SchemaRules,
    TooIntricateError,
    grammar_problem,
    json_rule,
    rule_problem,
)
from hostler_sdk._runtime.parsing.formats import Calls, NeedsJsonError, Notation, Tags
from hostler_sdk._runtime.parsing.markers import NAME
from hostler_sdk._runtime.parsing.schema_types import top_level
from hostler_sdk._runtime.prompting.messages import must_call, parameters_of
from hostler_sdk._shared.errors import HostlerError
from hostler_sdk.v1 import backend_pb2 as pb


class CallGrammar:
    def __init__(
        self,
        form: Calls,
        chat: pb.Chat,
        control_tokens: Mapping[str, int],
        end_tokens: Collection[int],
    ) -> None:
        self._form = form
        self._control_tokens = control_tokens
        self._endings = {f"<[{token}]>" for token in end_tokens}
        self._tools = [tool for tool in chat.tools if chat.required_tool in ("", tool.name)]
        self._many = not chat.single_tool_call and not chat.required_tool
        self.text_may_follow = form.before_text is not None and self._many and not must_call(chat)

    def build(self) -> str:
        """Refuses only what a strict tool cannot have enforced."""
        strict = [tool for tool in self._tools if tool.strict]
        limits.check_schemas([tool.parameters for tool in strict], "tools")
        for tool in strict:
            if problem := rule_problem(json_rule(_closed(parameters_of(tool)))):
                raise _unenforceable(tool, problem)
        try:
            limits.check_schemas([tool.parameters for tool in self._tools], "tools")
        except HostlerError:
            return self._grammar(loose=self._tools)
        grammar = self._grammar(loose=[])
        if not grammar_problem(grammar):
            return grammar
        return self._grammar(loose=[tool for tool in self._tools if self._has_problem(tool)])

    def _has_problem(self, tool: pb.Tool) -> bool:
        rules = Rules(self._control_tokens)
        arguments = self._arguments(rules, tool, parameters_of(tool))
        return bool(grammar_problem(rules.grammar(arguments)))

    def _grammar(self, loose: list[pb.Tool]) -> str:
        """The tools in `loose` take any arguments, unless they are strict."""
        form, rules = self._form, Rules(self._control_tokens)
        loose_names = {tool.name for tool in loose if not tool.strict}
        arguments = {}
        for tool in self._tools:
            schema = {"additionalProperties": True} if tool.name in loose_names else None
            arguments[tool.name] = self._arguments(rules, tool, schema or parameters_of(tool))

        def calls(headings: Collection[str]) -> str:
            return rules.rule(either(self._call(rules, each, arguments) for each in headings))

        start = calls({*form.headings, *form.headings_after_text})
        if self._many and form.next_headings:
            start += f" {calls(form.next_headings)}*"
        endings = [self._closing(rules, closing) for closing in form.closings]
        if self.text_may_follow and form.before_text is not None:
            # Not what a further call begins with, or that would escape the grammar.
            text = rules.terminal(r"/[^<\[\s](?s:.*)/")
            endings.append(f"{rules.marker(form.before_text)} {rules.space} {text}")
        return rules.grammar(f"{start} {either(endings)}")

    def _call(self, rules: Rules, heading: str, arguments: Mapping[str, str]) -> str:
        # All tools share what comes before the name, so only one rule is followed up to there.
        symbols = rules.spaced_symbols(heading, {NAME: NAME})
        lead, _, rest = " ".join(symbols).partition(NAME)
        named = (
            f"{literal(name)} {rest.replace(NAME, literal(name))} {rule}"
            for name, rule in arguments.items()
        )
        return f"{rules.space} {lead} {rules.rule(either(named))}"

    def _closing(self, rules: Rules, closing: str) -> str:
        """The turn may end anywhere in it: which tag is the end token differs among files."""
        symbols = []
        for symbol in rules.spaced_symbols(closing):
            if symbol in self._endings:
                break
            symbols.append(symbol)
        rest = rules.space
        for symbol in reversed(symbols):
            rest = f"{rules.rule(f'{symbol} {rest}')}?"
        return f"{rules.space} {rest}"

    def _arguments(self, rules: Rules, tool: pb.Tool, root: Schema) -> str:
        syntax, schema = self._form.arguments, _closed(top_level(root))
        # A value between tags may be JSON or Python's repr.
        notation = Notation(python=True) if isinstance(syntax, Tags) else syntax
        takes_json = isinstance(syntax, Tags) or syntax.is_json
        values = SchemaRules(rules, root, notation, strict=tool.strict, takes_json=takes_json)
        try:
            if not is_plain_object(schema):
                if tool.strict:
                    raise TooIntricateError
                schema = {"properties": schema.get("properties")}
            if isinstance(syntax, Tags):
                symbols = tagged_arguments(rules, values, syntax, schema, root, strict=tool.strict)
            elif syntax.python:
                symbols = keyword_arguments(rules, values, schema, root, strict=tool.strict)
            else:
                symbols = f"{rules.space} {values.object(schema)}"
        except TooIntricateError:
            if isinstance(syntax, Tags) or not syntax.is_json:
                raise NeedsJsonError from None
            # The rules made so far may be incomplete, but nothing refers to them.
            symbols = f"{rules.space} {rules.rule(json_rule(_closed(root)))}"
        return rules.rule(symbols or '""')


def _closed(schema: Schema) -> dict[str, Any]:
    """A function has no use for arguments that it does not name."""
    schema = {"type": "object", **schema}
    named, required = schema.get("properties"), schema.get("required")
    required = required if isinstance(required, list) else []
    if not isinstance(named, dict) or not is_plain_object(schema):
        return schema
    if all(isinstance(key, str) and key in named for key in required):
        schema.setdefault("additionalProperties", False)
    return schema


def _unenforceable(tool: pb.Tool, problem: str) -> HostlerError:
    message = f"The parameters of {tool.name} cannot be enforced: {problem}"
    return HostlerError("invalid_request", message, param="tools")
