"""How one request's answer is read: its parser, and the guide that holds it to its form."""

from __future__ import annotations

from typing import TYPE_CHECKING

from hostler_sdk._engine import Tokenizer
from hostler_sdk._runtime.decoding.thinking import ThinkingBudget
from hostler_sdk._runtime.parsing.formats import AnswerFormat
from hostler_sdk._runtime.parsing.parsers import AnswerParser, Stage
from hostler_sdk._runtime.parsing.suffix import SuffixFilter
from hostler_sdk._runtime.parsing.token_roles import token_roles
from hostler_sdk._runtime.prompting.messages import offered_tools, parameters_of
from hostler_sdk.v1 import backend_pb2 as pb

if TYPE_CHECKING:
    from hostler_sdk._runtime.decoding.guide import Guide


def parser_for(request: pb.GenerateRequest, form: AnswerFormat | None, tail: str) -> AnswerParser:
    """`tail` is the end of the prompt, which may have begun a part of the answer."""
    stops, prefix = request.stop, request.chat.answer_prefix
    if form is None:
        parser = AnswerParser(AnswerFormat(), {}, stage=Stage.TEXT, stops=stops, verbatim=True)
        if request.suffix and not request.constraint.WhichOneof("form"):
            parser.stops = SuffixFilter(stops, request.prompt, request.suffix)
        return parser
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


def budget_for(
    chat: pb.Chat, form: AnswerFormat | None, parser: AnswerParser, tokenizer: Tokenizer
) -> ThinkingBudget | None:
    if form is None or not chat.HasField("thinking_budget"):
        return None
    return ThinkingBudget(chat.thinking_budget, parser, tokenizer, "".join(form.text_openings[:1]))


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
    return Guide(request, form or AnswerFormat(), parser, tokenizer, roles)
