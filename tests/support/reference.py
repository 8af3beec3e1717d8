"""Judges the real model's answers by transformers' logits, and never by their wording.

Where two tokens are nearly tied, another processor's rounding picks the other one, and the rest of
the answer differs. So an answer passes if each of its tokens was the best, or all but the best,
after the tokens before it.
"""

import functools

from hostler_sdk.v1 import backend_pb2 as pb
from tests.support import models
from tests.support.engines import reference_logits

# In logits. A token that belongs to another prompt or place falls short by 5 or more.
EXACT, QUANTISED = 0.25, 1.5
END_OF_TURN = 2


@functools.cache
def _reference():
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(models.download(), dtype="float32")


def greedy_request(model, content, max_tokens):
    """Its answer has exactly `max_tokens` tokens, and lists their ids."""
    return pb.GenerateRequest(
        model=model,
        chat={"messages": [{"role": "user", "content": content}]},
        sampling={"temperature": 0, "logit_bias": {END_OF_TURN: -100}},
        max_tokens=max_tokens,
        logprobs=0,
    )


def tokens_of(chunks):
    return [entry.token for chunk in chunks for entry in chunk.logprobs]


def shortfall(server, request, answer):
    """The most by which a token of the answer falls short of the reference's best."""
    prompt = server.manager.Tokenize(
        pb.TokenizeRequest(model=request.model, chat=request.chat)
    ).tokens
    logits = reference_logits(_reference(), [*prompt, *answer], len(answer))
    logits[:, END_OF_TURN] = logits.min()
    return max(row.max() - row[token] for row, token in zip(logits, answer, strict=True))


def greedy_shortfall(server, model, content, max_tokens):
    request = greedy_request(model, content, max_tokens)
    answer = tokens_of(server.manager.Generate(request))
    assert len(answer) == max_tokens
    return shortfall(server, request, answer)
