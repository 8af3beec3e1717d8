"""Joins the pieces of an answer."""

from collections import defaultdict
from collections.abc import Iterable

from hostler_sdk.v1.backend_pb2 import GenerateChunk


def join_chunks(chunks: Iterable[GenerateChunk]) -> GenerateChunk:
    """One chunk that says what these do, in turn.

    A protobuf message never frees a string that is replaced, so each text is set only once.
    Adding to it piece by piece would take memory quadratic in its length.
    """
    whole = GenerateChunk()
    texts, thoughts = [], []
    arguments: dict[int, list[str]] = defaultdict(list)  # by the index of their call
    for chunk in chunks:
        texts.append(chunk.text)
        thoughts.append(chunk.reasoning)
        for call in chunk.tool_calls:
            if call.index not in arguments:
                whole.tool_calls.add(index=call.index, id=call.id, name=call.name)
            arguments[call.index].append(call.arguments)
        whole.index = chunk.index
        whole.logprobs.extend(chunk.logprobs)
        whole.ignored.extend(chunk.ignored)
        if chunk.HasField("prompt"):
            whole.prompt.MergeFrom(chunk.prompt)
        if chunk.HasField("finish"):
            whole.finish.CopyFrom(chunk.finish)
    whole.text, whole.reasoning = "".join(texts), "".join(thoughts)
    for call in whole.tool_calls:
        call.arguments = "".join(arguments[call.index])
    return whole
