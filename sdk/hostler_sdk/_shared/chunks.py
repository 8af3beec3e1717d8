"""Joins the pieces of an answer."""

from hostler_sdk.v1.backend_pb2 import GenerateChunk


def merge_chunk(total: GenerateChunk, chunk: GenerateChunk) -> None:
    """Add `chunk` to the end of `total`."""
    text, reasoning, known = (
        total.text + chunk.text,
        total.reasoning + chunk.reasoning,
        len(total.tool_calls),
    )
    total.MergeFrom(chunk)
    total.text, total.reasoning = text, reasoning
    calls = total.tool_calls
    if 0 < known < len(calls) and calls[known].index == calls[known - 1].index:
        calls[known - 1].arguments += calls[known].arguments
        del calls[known]
