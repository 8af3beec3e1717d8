"""What each of a model's control tokens means in an answer of some format."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace

from hostler_sdk._engine import Tokenizer
from hostler_sdk._runtime.parsing.formats import AnswerFormat


@dataclass(frozen=True)
class TokenRoles:
    markup: Mapping[str, int]  # the control tokens that the parser sees, by spelling
    hidden: frozenset[int]  # the others, which leave no text
    ends: frozenset[int]
    thinking_ends: frozenset[int]  # in thinking, these end only that, even if they are in `ends`

    def also_ending_at(self, tokens: frozenset[int]) -> "TokenRoles":
        return replace(self, hidden=self.hidden | tokens, ends=self.ends | tokens)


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
