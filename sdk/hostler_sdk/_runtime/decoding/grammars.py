"""The grammar of a request's constraint. Refuses what cannot be enforced."""

import contextlib
import json
import re
from typing import Any

from llguidance import LLMatcher
from llguidance.gbnf_to_lark import gbnf_to_lark

from hostler_sdk._runtime.decoding import limits
from hostler_sdk._runtime.decoding.lark import Rules
from hostler_sdk._runtime.decoding.schemas import (
    SchemaRules,
    TooIntricateError,
    grammar_problem,
    json_rule,
    rule_problem,
)
from hostler_sdk._runtime.parsing.formats import Notation
from hostler_sdk._shared.errors import HostlerError
from hostler_sdk.v1 import backend_pb2 as pb

_GBNF_ROOT = re.compile(r"(?m)^[^\S\n]*root\s*::=")


def answer_grammar(constraint: pb.Constraint) -> str:
    """Raises invalid_request, with llguidance's reason, which names the keyword or the place."""
    if constraint.HasField("json_schema"):
        param = "json_schema"
        limits.check_schemas([constraint.json_schema], param)
        schema = json.loads(constraint.json_schema)
        problem = rule_problem(json_rule(schema))
        grammar = "" if problem else _schema_grammar(schema)
    elif constraint.HasField("regex"):
        param = "regex"
        limits.check_regex(constraint.regex, param)
        grammar = LLMatcher.grammar_from_regex(constraint.regex)
        problem = grammar_problem(grammar)
    else:
        param, grammar = "grammar", constraint.grammar
        gbnf = bool(_GBNF_ROOT.search(grammar))
        limits.check_grammar(grammar, gbnf=gbnf)
        try:
            # Not through grammar_from, whose own test for GBNF is quadratic in blank lines.
            grammar = LLMatcher.grammar_from_lark(gbnf_to_lark(grammar) if gbnf else grammar)
            problem = grammar_problem(grammar)
        except Exception as error:  # the GBNF reader raises plain Exception
            problem = str(error)[:400]
    if problem:
        message = f"The {param} cannot be enforced: {problem}"
        raise HostlerError("invalid_request", message, param=param)
    return grammar


def _schema_grammar(schema: dict[str, Any]) -> str:
    """Ours, which leaves the model more freedom; or llguidance's, which can enforce more."""
    rules = Rules({})
    values = SchemaRules(rules, schema, Notation(), strict=True, for_answer=True)
    with contextlib.suppress(TooIntricateError):
        grammar = rules.grammar(values.value(schema))
        if not grammar_problem(grammar):
            return grammar
    return f"start: {json_rule(schema)}"
