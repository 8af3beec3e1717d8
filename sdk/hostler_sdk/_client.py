"""Typed clients of the Manager service, blocking and asyncio.

A failure that the server reports raises HostlerError, with `report` set after a failed load. A
server that cannot be reached raises ConnectionError, and a call that outlasts `timeout` raises
TimeoutError.
"""

import contextlib
import json
from collections.abc import AsyncGenerator, Generator, Iterable, Iterator, Mapping, Sequence
from typing import IO, Any, Self, TypedDict, Unpack

import grpc

from hostler_sdk.shared.errors import HostlerError
from hostler_sdk.shared.protocol import UNLIMITED_MESSAGES
from hostler_sdk.shared.sound import UPLOAD_PART_BYTES
from hostler_sdk.shared.status import details_of, error_from
from hostler_sdk.v1 import backend_pb2 as pb
from hostler_sdk.v1 import manager_pb2 as admin
from hostler_sdk.v1.manager_pb2_grpc import ManagerStub

Messages = str | Iterable[pb.Message | Mapping[str, Any]]


class ChatOptions(TypedDict, total=False):
    """The common ones. `generate` takes a whole request."""

    max_tokens: int
    stop: Sequence[str]
    temperature: float
    seed: int


def _chat_request(model: str, messages: Messages, options: ChatOptions) -> pb.GenerateRequest:
    if unknown := sorted(options.keys() - ChatOptions.__optional_keys__):
        raise TypeError(
            f"chat() does not take {', '.join(unknown)}. Give generate() a GenerateRequest instead."
        )
    turns = [pb.Message(role="user", content=messages)] if isinstance(messages, str) else messages
    return pb.GenerateRequest(
        model=model,
        chat=pb.Chat(
            messages=[
                each if isinstance(each, pb.Message) else pb.Message(**each) for each in turns
            ]
        ),
        sampling=pb.Sampling(temperature=options.get("temperature"), seed=options.get("seed")),
        max_tokens=options.get("max_tokens"),
        stop=_texts(options.get("stop", ())),
    )


def _texts(texts: Iterable[str]) -> Iterable[str]:
    """A string is iterable too, and would be taken letter by letter."""
    return [texts] if isinstance(texts, str) else texts


def _upload(request: pb.TranscribeRequest, file: IO[bytes]) -> Iterator[pb.TranscribeRequest]:
    yield request
    while audio := file.read(UPLOAD_PART_BYTES):
        yield pb.TranscribeRequest(audio=audio)


class _Connection:
    _channels: Any  # grpc or grpc.aio

    def __init__(
        self,
        address: str = "127.0.0.1:50051",
        *,
        api_key: str | None = None,
        credentials: grpc.ChannelCredentials | None = None,
        timeout: float | None = None,
    ) -> None:
        """`timeout` limits each whole call.

        `credentials` turns on TLS: pass grpc.ssl_channel_credentials().
        """
        self._address = address
        self._options = {
            "metadata": (("authorization", f"Bearer {api_key}"),) if api_key else (),
            "timeout": timeout,
        }
        local = address.startswith(("127.", "localhost", "[::1]"))
        settings = (*UNLIMITED_MESSAGES, ("grpc.enable_http_proxy", int(not local)))
        if credentials is None:
            self._channel = self._channels.insecure_channel(address, settings)
        else:
            self._channel = self._channels.secure_channel(address, credentials, settings)
        self._stub: Any = ManagerStub(self._channel)

    @contextlib.contextmanager
    def _call(self, method: str, request: Any) -> Iterator[Any]:
        try:
            yield getattr(self._stub, method)(request, **self._options)
        except grpc.RpcError as error:
            raise self._translate(error) from None

    def _translate(self, error: Any) -> Exception:
        if details_of(error):
            return error_from(error)
        if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
            return TimeoutError(f"The call took longer than {self._options['timeout']} s.")
        if error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED:
            # gRPC itself refuses a message past the limit.
            return HostlerError("request_too_large", error.details())
        return ConnectionError(
            f"No answer from hostler's gRPC port at {self._address}: {error.details()}"
        )


class Client(_Connection):
    _channels = grpc

    def generate(self, request: pb.GenerateRequest) -> Generator[pb.GenerateChunk, None, None]:
        """Closing the generator stops the work."""
        return self._stream("Generate", request)

    def chat(
        self, model: str, messages: Messages, **options: Unpack[ChatOptions]
    ) -> Generator[pb.GenerateChunk, None, None]:
        return self.generate(_chat_request(model, messages, options))

    def embed(
        self, model: str, inputs: Iterable[str], *, input_type: str = ""
    ) -> list[list[float]]:
        reply = self._ask(
            "Embed", pb.EmbedRequest(model=model, inputs=_texts(inputs), input_type=input_type)
        )
        return [list(each.values) for each in reply.embeddings]

    def rerank(self, model: str, query: str, documents: Iterable[str]) -> list[float]:
        request = pb.RerankRequest(model=model, query=query, documents=_texts(documents))
        return list(self._ask("Rerank", request).scores)

    def transcribe(
        self, request: pb.TranscribeRequest, file: IO[bytes]
    ) -> Generator[pb.TranscribeChunk, None, None]:
        return self._stream("Transcribe", _upload(request, file))

    def speak(self, request: pb.SpeakRequest) -> Generator[pb.SpeakChunk, None, None]:
        return self._stream("Speak", request)

    def draw(self, request: pb.DrawRequest) -> Generator[pb.DrawChunk, None, None]:
        return self._stream("Draw", request)

    def run_task(self, model: str, task: str, value: Any) -> Any:
        request = pb.TaskRequest(model=model, task=task, input=json.dumps(value))
        return json.loads(self._ask("RunTask", request).output)

    def tokenize(self, model: str, text: str) -> list[int]:
        return list(self._ask("Tokenize", pb.TokenizeRequest(model=model, text=text)).tokens)

    def detokenize(self, model: str, tokens: Iterable[int]) -> str:
        return str(self._ask("Detokenize", pb.DetokenizeRequest(model=model, tokens=tokens)).text)

    def models(self) -> list[admin.ModelStatus]:
        return list(self._ask("ListModels", admin.ListModelsRequest()).models)

    def load(self, model: str) -> admin.ModelStatus:
        status: admin.ModelStatus = self._ask("LoadModel", admin.LoadModelRequest(model=model))
        return status

    def unload(self, model: str) -> admin.ModelStatus:
        status: admin.ModelStatus = self._ask("UnloadModel", admin.UnloadModelRequest(model=model))
        return status

    def pull(self, model: str) -> Generator[admin.PullProgress, None, None]:
        return self._stream("PullModel", admin.PullModelRequest(model=model))

    def install(self, name: str) -> Generator[admin.InstallProgress, None, None]:
        return self._stream("Install", admin.InstallRequest(name=name))

    def remove(self, model: str) -> None:
        self._ask("RemoveModel", admin.RemoveModelRequest(model=model))

    def logs(self, model: str, *, follow: bool = False) -> Generator[admin.LogLine, None, None]:
        return self._stream("Logs", admin.LogsRequest(model=model, follow=follow))

    def _ask(self, method: str, request: Any) -> Any:
        with self._call(method, request) as reply:
            return reply

    def _stream(self, method: str, request: Any) -> Generator[Any, None, None]:
        with self._call(method, request) as call:
            try:
                yield from call
            finally:
                call.cancel()

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient(_Connection):
    """Make it in the event loop that uses it."""

    _channels = grpc.aio

    def generate(self, request: pb.GenerateRequest) -> AsyncGenerator[pb.GenerateChunk, None]:
        """Closing the generator, as contextlib.aclosing does, stops the work."""
        return self._stream("Generate", request)

    def chat(
        self, model: str, messages: Messages, **options: Unpack[ChatOptions]
    ) -> AsyncGenerator[pb.GenerateChunk, None]:
        return self.generate(_chat_request(model, messages, options))

    async def embed(
        self, model: str, inputs: Iterable[str], *, input_type: str = ""
    ) -> list[list[float]]:
        reply = await self._ask(
            "Embed", pb.EmbedRequest(model=model, inputs=_texts(inputs), input_type=input_type)
        )
        return [list(each.values) for each in reply.embeddings]

    async def rerank(self, model: str, query: str, documents: Iterable[str]) -> list[float]:
        request = pb.RerankRequest(model=model, query=query, documents=_texts(documents))
        return list((await self._ask("Rerank", request)).scores)

    def transcribe(
        self, request: pb.TranscribeRequest, file: IO[bytes]
    ) -> AsyncGenerator[pb.TranscribeChunk, None]:
        return self._stream("Transcribe", _upload(request, file))

    def speak(self, request: pb.SpeakRequest) -> AsyncGenerator[pb.SpeakChunk, None]:
        return self._stream("Speak", request)

    def draw(self, request: pb.DrawRequest) -> AsyncGenerator[pb.DrawChunk, None]:
        return self._stream("Draw", request)

    async def run_task(self, model: str, task: str, value: Any) -> Any:
        request = pb.TaskRequest(model=model, task=task, input=json.dumps(value))
        return json.loads((await self._ask("RunTask", request)).output)

    async def tokenize(self, model: str, text: str) -> list[int]:
        reply = await self._ask("Tokenize", pb.TokenizeRequest(model=model, text=text))
        return list(reply.tokens)

    async def detokenize(self, model: str, tokens: Iterable[int]) -> str:
        reply = await self._ask("Detokenize", pb.DetokenizeRequest(model=model, tokens=tokens))
        return str(reply.text)

    async def models(self) -> list[admin.ModelStatus]:
        return list((await self._ask("ListModels", admin.ListModelsRequest())).models)

    async def load(self, model: str) -> admin.ModelStatus:
        status: admin.ModelStatus = await self._ask(
            "LoadModel", admin.LoadModelRequest(model=model)
        )
        return status

    async def unload(self, model: str) -> admin.ModelStatus:
        status: admin.ModelStatus = await self._ask(
            "UnloadModel", admin.UnloadModelRequest(model=model)
        )
        return status

    def pull(self, model: str) -> AsyncGenerator[admin.PullProgress, None]:
        return self._stream("PullModel", admin.PullModelRequest(model=model))

    def install(self, name: str) -> AsyncGenerator[admin.InstallProgress, None]:
        return self._stream("Install", admin.InstallRequest(name=name))

    async def remove(self, model: str) -> None:
        await self._ask("RemoveModel", admin.RemoveModelRequest(model=model))

    def logs(self, model: str, *, follow: bool = False) -> AsyncGenerator[admin.LogLine, None]:
        return self._stream("Logs", admin.LogsRequest(model=model, follow=follow))

    async def _ask(self, method: str, request: Any) -> Any:
        with self._call(method, request) as call:
            return await call

    async def _stream(self, method: str, request: Any) -> AsyncGenerator[Any, None]:
        with self._call(method, request) as call:
            try:
                async for message in call:
                    yield message
            finally:
                call.cancel()

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
