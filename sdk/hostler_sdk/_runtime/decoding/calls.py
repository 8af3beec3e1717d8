"""The grammar of an answer's tool calls."""

from collections.abc import Collection, Mapping
from typing import Any

from hostler_sdk._runtime.decoding import limits
from hostler_sdk._runtime.decoding.lark import ANY_TEXT, Rules, either, literal, regex
from hostler_sdk._runtime.decoding.schemas import (
    Schema,
    SchemaRules,
    TooIntricateError,
    grammar_problem,
    is_plain_object,
    json_rule,
    rule_problem,
    string_choices,
)
from hostler_sdk._runtime.parsing.formats import Calls, Notation, Tags
from hostler_sdk._runtime.parsing.markers import KEY, NAME
from hostler_sdk._runtime.parsing.schema_types import top_level, types_of
from hostler_sdk._runtime.prompting.messages import must_call, parameters_of
from hostler_sdk._shared.errors import HostlerError
from hostler_sdk.v1 import backend_pb2 as pb

# A keyword argument's string, whose own quotes need no escape unless a comma or bracket follows.
_LAX_STRING = r"Q([^Q\\]|\\.|(Q\s*)+([^,)Q\\\s]|\\.))*(Q\s*)+"
_LAX_STRINGS = "|".join(_LAX_STRING.replace("Q", quote) for quote in "\"'")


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
        lead, _, rest = heading.strip().partition(NAME)
        named = (
            " ".join([*rules.symbols(NAME + rest, {NAME: literal(name)}), rule])
            for name, rule in arguments.items()
        )
        return " ".join([rules.space, *rules.symbols(lead), rules.rule(either(named))])

    def _closing(self, rules: Rules, closing: str) -> str:
        """The turn may end anywhere in it: which tag is the end token differs among files."""
        symbols = []
        for symbol in rules.symbols(closing.strip()):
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
        values = SchemaRules(rules, root, notation, strict=tool.strict)
        try:
            if not is_plain_object(schema):
                if tool.strict:
                    raise TooIntricateError
                schema = {"properties": schema.get("properties")}
            if isinstance(syntax, Tags):
                symbols = _tagged(rules, values, syntax, schema, root, strict=tool.strict)
            elif syntax.python:
                symbols = _keywords(rules, values, schema, root, strict=tool.strict)
            else:
                symbols = f"{rules.space} {values.object(schema)}"
        except TooIntricateError:
            if isinstance(syntax, Tags) or syntax.python:
                problem = "this model writes its arguments one by one. Simplify it, or drop strict."
                raise _unenforceable(tool, problem) from None
            # The rules made so far may be incomplete, but nothing refers to them.
            symbols = f"{rules.space} {rules.rule(json_rule(_closed(root)))}"
        return rules.rule(symbols or '""')


def _keywords(
    rules: Rules, values: SchemaRules, schema: Schema, root: Schema, *, strict: bool
) -> str:
    def member(key: str, value: Any) -> str:
        is_free_text = types_of(value, root) == {"string"} and string_choices(value) is None
        if is_free_text and not (strict and _string_limits(value)):
            return f'{key} "=" {rules.terminal(regex(_LAX_STRINGS))}'
        return f'{key} "=" {values.value(value)}'

    members = values.members(schema, member, values.punctuation(","), bare=True)
    return f"{values.punctuation('(')} {members} {values.punctuation(')')}"


def _tagged(
    rules: Rules, values: SchemaRules, tags: Tags, schema: Schema, root: Schema, *, strict: bool
) -> str:
    end = tags.value_end.strip()

    def member(key: str, value: Any) -> str:
        types, alternatives = types_of(value, root), []
        as_string = rules.marker(tags.before_string, {KEY: key})
        if (choices := string_choices(value)) is not None:
            chosen = either(literal(choice) for choice in choices)
            # Only the template's own white space: any other would be part of the value.
            spaces = tags.spaces_around_value
            before, after = (f"{literal(space)}?" if space else "" for space in spaces)
            return " ".join([as_string, before, chosen, after, *rules.symbols(end)])
        if not types or "string" in types:
            within = _bare_string(tags, value, root) if strict else ""
            alternatives.append(f"{as_string} {rules.text_until(end, within)}")
        # Unless its marker tells a string from the rest, free text covers the rest too.
        if types != {"string"} and (tags.before_other or not alternatives or strict):
            markers = tags.before_other or [tags.before_string]
            as_other = either(rules.marker(marker, {KEY: key}) for marker in markers)
            alternatives.append(
                f"{as_other} {rules.space} {values.value(value)} {rules.marker(end)}"
            )
        return either(alternatives)

    return values.members(schema, member, "", bare=True)


def _string_limits(schema: Any) -> set[str]:
    keywords = schema.keys() if isinstance(schema, Mapping) else set()
    limiting = {"minLength", "maxLength", "pattern", "format", "enum", "const"}
    return set(keywords & (limiting | {"$ref", "anyOf", "oneOf", "allOf"}))


def _bare_string(tags: Tags, schema: Any, root: Schema) -> str:
    """A terminal for a strict string with the template's white space around it; or nothing."""
    options = _string_options(schema, root)
    if not all(map(_string_limits, options)) or not options:
        return ""
    before, after = (literal(space) if space else "" for space in tags.spaces_around_value)
    return f"({before} {either(map(_string_terminal, options))} {after})"


def _string_options(schema: Any, root: Schema, depth: int = 0) -> list[Any]:
    """The alternatives of a schema that a string can meet."""
    if not isinstance(schema, Mapping) or not {"$ref", "anyOf", "oneOf", "allOf"} & schema.keys():
        return [schema] if "string" in (types_of(schema, root) or {"string"}) else []
    if depth > 3 or _string_limits(schema) not in ({"$ref"}, {"anyOf"}):
        raise TooIntricateError
    branches = schema.get("anyOf") or [top_level({**root, "$ref": schema["$ref"]})]
    return [each for branch in branches for each in _string_options(branch, root, depth + 1)]


def _string_terminal(schema: Schema) -> str:
    if "format" in schema:
        raise TooIntricateError
    conditions = [regex(f"(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})")]
    if "enum" in schema or "const" in schema:
        choices = [schema["const"]] if "const" in schema else schema["enum"]
        conditions.append(either(literal(each) for each in choices if isinstance(each, str)))
    if pattern := schema.get("pattern"):
        inner = pattern.removeprefix("^").removesuffix("$")
        start = "" if pattern.startswith("^") else ANY_TEXT
        end = "" if pattern.endswith("$") else ANY_TEXT
        conditions.append(f"({start} {regex(f'({inner})')} {end})")
    return "(" + " & ".join(conditions) + ")"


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
