"""How one request's answer is read: its parser, and what its control tokens mean."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from hostler_sdk._engine import Tokenizer
from hostler_sdk._runtime.parsing.formats import AnswerFormat
from hostler_sdk._runtime.parsing.parsers import AnswerParser, Stage
from hostler_sdk._runtime.prompting.messages import offered_tools, parameters_of
from hostler_sdk.v1 import backend_pb2 as pb

if TYPE_CHECKING:
    from hostler_sdk._runtime.decoding.guide import Guide


@dataclass(frozen=True)
class TokenRoles:
    markup: Mapping[str, int]  # the control tokens that the parser sees, by spelling
    hidden: frozenset[int]  # the others, which leave no text
    ends: frozenset[int]
    thinking_ends: frozenset[int]  # in thinking, these end only that, even if they are in `ends`


@functools.lru_cache(maxsize=8)
def token_roles(tokenizer: Tokenizer, form: AnswerFormat | None) -> TokenRoles:
    """`form` is None for a plain prompt."""
    control, ends = tokenizer.control_tokens, tokenizer.end_tokens
    markers = form.all_markers() if form else ""
    markup = {text: token for text, token in control.items() if text and text in markers}
    if form is not None:
        # A model's files may lack the token that ends a turn, or name one that only ends a part.
        turn_end, part_ends = {form.turn_end.strip()} & control.keys(), form.tags_in_mid_turn()
        ends |= {control[tag] for tag in turn_end - part_ends}
        ends = (ends - {control.get(tag) for tag in part_ends - turn_end}) or ends
    closing = form.thinking.closing if form and form.thinking else ""
    thinking_ends = frozenset(token for text, token in markup.items() if text in closing)
    hidden = frozenset(control.values()) - set(markup.values())
    return TokenRoles(markup, hidden, ends, thinking_ends)


def parser_for(request: pb.GenerateRequest, form: AnswerFormat | None, tail: str) -> AnswerParser:
    """`tail` is the end of the prompt, which may have begun a part of the answer."""
    stops, prefix = request.stop, request.chat.answer_prefix
    if form is None:
        return AnswerParser(AnswerFormat(), {}, stage=Stage.TEXT, stops=stops, verbatim=True)
    thinking = form.thinking_opened_by(tail) or form.thinking_left_open_in(prefix)
    if thinking is not None:
        stage = Stage.THINKING
    else:
        stage = Stage.TEXT if prefix or form.opens_text(tail) else Stage.START
    parser = AnswerParser(
        form,
        {tool.name: parameters_of(tool) for tool in offered_tools(request.chat)},
        stage=stage,
        thinking=thinking,
        stops=stops,
        verbatim=bool(request.constraint.WhichOneof("form")),
    )
    parser.has_thought |= form.ends_thinking(tail)
    return parser


def guide_for(
    request: pb.GenerateRequest,
    form: AnswerFormat | None,
    parser: AnswerParser,
    tokenizer: Tokenizer,
) -> Guide | None:
    if not request.constraint.WhichOneof("form") and not offered_tools(request.chat):
        return None
    # Imported only now, since llguidance would slow down every start.
    from hostler_sdk._runtime.decoding.guide import Guide

    roles = token_roles(tokenizer, form)
    return Guide(request, form or AnswerFormat(), parser, tokenizer, roles.markup, roles.ends)
