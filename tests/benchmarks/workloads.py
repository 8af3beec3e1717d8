"""The workloads. Each takes a target and a seeded Random, and returns one figure."""

import asyncio
import json
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import aiohttp

from tests.benchmarks import texts

SETTLING_SECONDS = 3.0  # after a start, until a server is "up and idle"


class Reply(NamedTuple):
    text: str
    tokens: int
    first_token_seconds: float


@dataclass
class Target:
    session: aiohttp.ClientSession
    url: str
    model: str
    restart: Callable[[], None] | None = None  # if the benchmark has started it

    async def chat(self, messages, max_tokens, **fields):
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        body = {
            "model": self.model,
            "messages": messages,
            "max_tokens": max_tokens,
            "temperature": 0,
            # Or a model that thinks would spend all its tokens on that, whatever the workload.
            "chat_template_kwargs": {"enable_thinking": False},
            **fields,
        }
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        started, first, text, usage = time.perf_counter(), None, "", None
        async with self.session.post(f"{self.url}/v1/chat/completions", json=body) as response:
            if response.status != 200:
                raise RuntimeError(
                    f"{self.url} answered {response.status}: {await response.text()}"
                )
            async for line in response.content:
                if line.startswith(b"data: {"):
                    event = json.loads(line[6:])
                    usage = event.get("usage") or usage
                    text += "".join(
                        choice["delta"].get("content") or "" for choice in event.get("choices", ())
                    )
                    first = first or (time.perf_counter() if text else None)
        if usage is None:
            raise RuntimeError(f"{self.url} ended a stream without usage")
        return Reply(text, usage["completion_tokens"], (first or time.perf_counter()) - started)


async def _tokens_per_second(*requests):
    started = time.perf_counter()
    replies = await asyncio.gather(*requests)
    return sum(reply.tokens for reply in replies) / (time.perf_counter() - started)


async def solo(target, random):
    return await _tokens_per_second(target.chat(texts.essay(random), 128))


async def sampled(target, random):
    return await _tokens_per_second(
        target.chat(texts.essay(random), 128, temperature=0.8, top_k=40, top_p=0.95)
    )


async def crowd(target, random):
    return await _tokens_per_second(*(target.chat(texts.essay(random), 48) for _ in range(8)))


async def rewrite(target, random):
    return await _tokens_per_second(target.chat(texts.edit_request(random), 150))


async def shared_prefix(target, random):
    system = {"role": "system", "content": texts.handbook(random, 600)}
    chats = [[system, {"role": "user", "content": texts.question(random)}] for _ in range(8)]
    return await _tokens_per_second(*(target.chat(chat, 16) for chat in chats))


async def deep(target, random):
    """One stream of new prose, after some 3,000 tokens that are cached."""
    await _take_turn(target, chat := _asking(random, 2500), 1)
    chat.append({"role": "user", "content": texts.essay(random)})
    return await _tokens_per_second(target.chat(chat, 128))


async def conversations(target, random):
    """Four conversations of ten turns, taking turns: the mean wait for a first token."""
    chats = [[{"role": "system", "content": texts.handbook(random, 100)}] for _ in range(4)]
    waits = []
    for _ in range(10):
        for chat in chats:
            chat.append({"role": "user", "content": texts.question(random)})
            reply = await target.chat(chat, 12)
            chat.append({"role": "assistant", "content": reply.text})
            waits.append(reply.first_token_seconds)
    return statistics.mean(waits)


async def schema(target, random):
    """Seconds for one answer. Not tokens a second, which would reward a server for writing blanks."""
    shape = {
        "type": "json_schema",
        "json_schema": {"name": "survey", "schema": texts.record_schema(random)},
    }
    started = time.perf_counter()
    reply = await target.chat(
        f"Fill in the survey of the {random.choice(texts.NOUNS)} as JSON.",
        400,
        response_format=shape,
    )
    seconds = time.perf_counter() - started
    json.loads(reply.text)  # a cut or free-form answer must not count
    return seconds


def _asking(random, words):
    return [
        {"role": "user", "content": f"{texts.handbook(random, words)} {texts.question(random)}"}
    ]


async def _take_turn(target, chat, max_tokens, **fields):
    reply = await target.chat(chat, max_tokens, **fields)
    chat.append({"role": "assistant", "content": reply.text})
    return reply


async def long_prompt(target, random):
    return (await target.chat(_asking(random, 3000), 1)).first_token_seconds


async def _wait_for_one_more_turn(target, chat, random):
    chat.append({"role": "user", "content": texts.question(random)})
    return (await _take_turn(target, chat, 8)).first_token_seconds


async def return_to_chats(target, random):
    """Five chats that the pool cannot hold together, then one more turn in each: the summed wait."""
    chats = [_asking(random, 2000) for _ in range(5)]
    for chat in chats:
        await _take_turn(target, chat, 8)
    return sum([await _wait_for_one_more_turn(target, chat, random) for chat in chats])


async def restart(target, random):
    """The wait for a long chat's next turn, from a server that has been restarted and is ready."""
    await _take_turn(target, chat := _asking(random, 3000), 8)
    await asyncio.to_thread(target.restart)
    await asyncio.sleep(SETTLING_SECONDS)
    return await _wait_for_one_more_turn(target, chat, random)


async def agent(target, random):
    """Seconds for six turns under a long system prompt. Each brings new text, and quotes from it."""
    # The tools are text, so that every server computes the same tokens whatever its template does.
    system = f"{texts.handbook(random, 2400)}\n{texts.tool_descriptions(random)}"
    chat = [{"role": "system", "content": system}]
    started = time.perf_counter()
    for _ in range(6):
        notes = texts.handbook(random, 150)
        chat.append({"role": "user", "content": f"{notes}\nRepeat these notes word for word."})
        await _take_turn(target, chat, 60)
    return time.perf_counter() - started


async def cold(target, random):
    return (await target.chat(texts.essay(random), 1)).first_token_seconds


THROUGHPUT = {
    "deep": deep,
    "solo": solo,
    "sampled": sampled,
    "crowd": crowd,
    "rewrite": rewrite,
    "shared-prefix": shared_prefix,
}
SECONDS = {
    "conversations": conversations,
    "schema": schema,
    "long-prompt": long_prompt,
    "return": return_to_chats,
    "agent": agent,
    "restart": restart,
    "cold": cold,
}
WORKLOADS = THROUGHPUT | SECONDS
