"""Embedding and reranking: checks the inputs, then computes them in batches of like length."""

import math
from typing import NamedTuple

from hostler_sdk._engine import EncoderEngine, EncoderInput
from hostler_sdk._runtime.prompting.prompts import max_characters
from hostler_sdk._runtime.serving.driver import Driver, unsupported
from hostler_sdk._runtime.serving.jobs import Job
from hostler_sdk._runtime.serving.outbox import Stream
from hostler_sdk._shared.errors import HostlerError
from hostler_sdk.v1 import backend_pb2 as pb

_BATCH_TOKENS = 2048


class _Input(NamedTuple):
    encoded: EncoderInput
    was_cut: bool


class EncodingJob(Job):
    _stream: Stream

    def __init__(
        self, stream: Stream, given: list[_Input], dimensions: int = 0, normalize: bool = False
    ) -> None:
        super().__init__(stream)
        inputs = [each.encoded for each in given]
        self.truncated = [index for index, each in enumerate(given) if each.was_cut]
        self.usage = pb.Usage(prompt_tokens=sum(len(each.tokens) for each in inputs))
        self.vectors: list[list[float]] = [[] for _ in inputs]
        self._inputs = inputs
        self._dimensions = dimensions
        self._normalize = normalize
        self._longest_first = sorted(
            range(len(inputs)), key=lambda index: -len(inputs[index].tokens)
        )

    def compute_batch(self, engine: EncoderEngine) -> None:
        rest = self._longest_first[self.generated :]
        padded_length = len(self._inputs[rest[0]].tokens)
        batch = rest[: max(1, _BATCH_TOKENS // padded_length)]
        vectors = engine.compute([self._inputs[index] for index in batch])
        for index, vector in zip(batch, vectors, strict=True):
            if not all(map(math.isfinite, vector)):
                raise HostlerError(
                    "internal", "The model's output is not a number. Its weights may be damaged."
                )
            if self._dimensions:
                vector = _shortened(vector, self._dimensions)
            self.vectors[index] = _normalized(vector) if self._normalize else vector
        self.generated += len(batch)
        if self.generated == len(self._inputs):
            self.finished = True
            self._stream.write(pb.GenerateChunk(finish=pb.Finish(reason=pb.FINISH_REASON_STOP)))


def _shortened(vector: list[float], dimensions: int) -> list[float]:
    if dimensions > len(vector):
        message = f"dimensions is {dimensions}, but this model's vectors have {len(vector)}."
        raise HostlerError("invalid_request", message, param="dimensions")
    kept = vector[:dimensions]
    was_normalised = math.isclose(math.hypot(*vector), 1, abs_tol=0.01)
    return _normalized(kept) if was_normalised else kept


def _normalized(vector: list[float]) -> list[float]:
    length = math.hypot(*vector) or 1
    return [value / length for value in vector]


class EncoderDriver(Driver):
    engine: EncoderEngine

    def __init__(self, engine: EncoderEngine) -> None:
        super().__init__(engine)
        # Requests take turns, so a large one holds up no small one.
        engine.concurrency = max(engine.concurrency, 8)
        self._jobs: list[EncodingJob] = []

    def describe(self, loaded: pb.Loaded) -> None:
        super().describe(loaded)
        loaded.capabilities.append(
            pb.CAPABILITY_RERANK if self.engine.reranks else pb.CAPABILITY_EMBED
        )

    def prepare_encoding(
        self, request: pb.EmbedRequest | pb.RerankRequest, stream: Stream
    ) -> EncodingJob:
        if isinstance(request, pb.RerankRequest) != self.engine.reranks:
            raise unsupported("embedding" if self.engine.reranks else "reranking")
        if isinstance(request, pb.RerankRequest):
            pairs = enumerate(request.documents)
            inputs = [
                self._input(f"documents[{n}]", request.truncate, request.query, text)
                for n, text in pairs
            ]
            return EncodingJob(stream, inputs)
        inputs = [
            self._input(f"input[{n}]", request.truncate, text)
            for n, text in enumerate(request.inputs)
        ]
        return EncodingJob(stream, inputs, request.dimensions, request.normalize)

    def _input(self, param: str, truncate: bool, text: str, second: str | None = None) -> _Input:
        limit = self.engine.context_size
        most = max_characters(limit)
        if (characters := len(text) + len(second or "")) > most and not truncate:
            raise _too_long(param, f"{characters} characters", limit)
        was_cut = max(len(text), len(second or "")) > most
        text, second = text[:most], second and second[:most]
        encoded = self.engine.tokenize(text, second, None)
        if truncate and len(encoded.tokens) > limit:
            encoded, was_cut = self.engine.tokenize(text, second, limit), True
        if len(encoded.tokens) > limit:
            raise _too_long(param, f"{len(encoded.tokens)} tokens", limit)
        if not encoded.tokens:
            raise HostlerError("invalid_request", f"{param} is empty.", param=param)
        return _Input(encoded, was_cut)

    def add(self, job: EncodingJob) -> None:
        self._jobs.append(job)

    def remove(self, job: EncodingJob) -> None:
        self._jobs.remove(job)

    def step(self) -> None:
        for job in self._jobs:
            try:
                job.compute_batch(self.engine)
            except HostlerError as error:
                job.fail(error)


def _too_long(param: str, size: str, limit: int) -> HostlerError:
    message = (
        f"{param} has {size}, but the model takes at most {limit} tokens. "
        "Split it, or set truncate to true: in the request, or in the model's config."
    )
    return HostlerError("context_length_exceeded", message, param=param)
