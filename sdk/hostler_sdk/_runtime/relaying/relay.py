"""The one relay to servers that speak OpenAI's API."""

import asyncio
import contextlib
import json
import os
import secrets
import socket
from abc import abstractmethod
from collections.abc import AsyncGenerator, Mapping, Sequence
from pathlib import Path
from typing import Any

import httpx2

from hostler_sdk._engine import LoadSpec
from hostler_sdk._requests import RequestEngine
from hostler_sdk._runtime.relaying.bodies import body_of, shorten
from hostler_sdk._runtime.relaying.events import Answer, error_of
from hostler_sdk._runtime.relaying.program import Program
from hostler_sdk._shared.errors import HostlerError
from hostler_sdk._shared.protocol import SOCKET_VARIABLE
from hostler_sdk.v1 import backend_pb2 as pb

Pieces = AsyncGenerator[pb.GenerateChunk | pb.Prefill, None]


class OpenAIRelay(RequestEngine):
    """Runs a server program, and relays requests to it. The backend lives while that is healthy.

    The engine must depend on httpx2 2.12 or later and psutil, and on Pillow if it `sees`.
    """

    server_name: str  # for messages
    health_path = "/health"  # it must give a 2xx once the model is loaded, and not before
    key_variable = "HOSTLER_BACKEND_KEY"  # in which the program finds `key`
    # What the server does beside chats and plain prompts.
    calls_tools = False
    follows_schemas = False
    sees = False
    sampling_fields: frozenset[str] = frozenset({"temperature", "top_p"})
    variables: Mapping[str, str] = {}  # more for the program's environment

    def __init__(self, spec: LoadSpec) -> None:
        super().__init__(spec)
        self.spec = spec
        # The program's working folder. Only this user can enter it, and it goes with the process.
        self.folder = Path(os.environ[SOCKET_VARIABLE]).parent
        self.socket = self.folder / "api.sock"
        self.key = secrets.token_hex(24)
        self.model_name = "model"  # as the program knows it
        self._port = 0

    @abstractmethod
    def command(self) -> Sequence[str]:
        """The program and its arguments. It must listen on `socket`, or else on `take_port()`."""

    def take_port(self) -> int:
        """A free port of 127.0.0.1, for a program that cannot use a unix socket."""
        if not self._port:
            with socket.create_server(("127.0.0.1", 0)) as probe:
                self._port = probe.getsockname()[1]
        return self._port

    def adapt(self, body: dict[str, Any], request: pb.GenerateRequest) -> None:
        """Change a request's body where the server departs from OpenAI's API. Any thread calls it.

        This one refuses the constraints that the API lacks.
        """
        if (form := request.constraint.WhichOneof("form")) in ("regex", "grammar"):
            message = f"{self.server_name} does not take a {form}. Use a JSON schema."
            raise HostlerError("unsupported", message, param=form)

    async def get(self, path: str) -> Any:
        """The JSON at one of the program's routes."""
        return (await self._client.get(path)).raise_for_status().json()

    async def start(self) -> None:
        command = self.command()
        transport = httpx2.AsyncHTTPTransport(
            uds=None if self._port else str(self.socket),
            verify=False,  # there is no TLS, and reading the certificates would slow the load
            # A server may close an idle connection just as a request goes out on it.
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=0),
        )
        self._client = httpx2.AsyncClient(
            base_url=f"http://127.0.0.1:{self._port or 80}",
            transport=transport,
            headers={"Authorization": f"Bearer {self.key}"},
            timeout=None,  # the supervisor's watchdog times the work
            trust_env=False,
        )
        self._program = Program(self.server_name, self._client, self.health_path)
        await self._program.start(
            command,
            {**self.variables, self.key_variable: self.key},
            self.folder,
            lambda: self.spec.progress(f"starting {self.server_name}", None),
        )

    async def stop(self) -> None:
        await self._program.stop()

    def describe(self, loaded: pb.Loaded) -> None:
        declared = {
            pb.CAPABILITY_COMPLETION: True,
            pb.CAPABILITY_CHAT: True,
            pb.CAPABILITY_TOOLS: self.calls_tools,
            pb.CAPABILITY_CONSTRAINTS: self.follows_schemas,
            pb.CAPABILITY_IMAGES: self.sees,
        }
        loaded.capabilities.extend(each for each, has in declared.items() if has)
        loaded.sampling_fields.extend(sorted(self.sampling_fields))

    async def generate(self, request: pb.GenerateRequest) -> Pieces:
        """Only the server can count tokens, so an input is shortened when that refuses it."""
        while True:
            has_begun = False
            try:
                async with contextlib.aclosing(self._relay(request)) as pieces:
                    async for piece in pieces:
                        has_begun |= isinstance(piece, pb.GenerateChunk)
                        yield piece
                return
            except HostlerError as error:
                if error.code != "context_length_exceeded" or has_begun:
                    raise
                if not (request.truncate and shorten(request)):
                    raise

    async def _relay(self, request: pb.GenerateRequest) -> Pieces:
        answer = Answer(self.server_name, request)
        body = await asyncio.to_thread(self._body_of, request)  # pictures take a while
        try:
            async with contextlib.aclosing(await self._post(body)) as response:
                async for sent in httpx2.EventSource(response):
                    if (piece := self._read(sent.data.strip(), answer)) is not None:
                        yield piece
                    if answer.met_a_stop:
                        break  # the server stops when the connection closes
        except (httpx2.SSEError, json.JSONDecodeError) as error:
            message = f"{self.server_name} did not stream its answer as OpenAI's API does: {error}"
            raise HostlerError("internal", message) from None
        except httpx2.TransportError as error:
            await self._program.await_death()
            message = f"{self.server_name} dropped the connection: {error}"
            raise HostlerError("internal", message) from None
        if not answer.has_ended:  # where a closed connection ends the body, a death looks clean
            await self._program.await_death()
        yield answer.finish()

    def _read(self, data: str, answer: Answer) -> pb.GenerateChunk | pb.Prefill | None:
        if data == "[DONE]":
            answer.end()
        elif data:
            event = json.loads(data)
            if event.get("error"):
                raise error_of(self.server_name, 500, event, self.context_size)
            return answer.read(event)
        return None

    def _body_of(self, request: pb.GenerateRequest) -> dict[str, Any]:
        body = body_of(request, self.model_name)
        self.adapt(body, request)
        return body

    async def _post(self, body: dict[str, Any]) -> httpx2.Response:
        path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        call = self._client.build_request("POST", path, json=body)
        response = await self._client.send(call, stream=True)
        if response.is_success:
            return response
        await response.aread()
        try:
            reply = response.json()
        except ValueError:
            reply = response.text or response.reason_phrase
        error = error_of(self.server_name, response.status_code, reply, self.context_size)
        if error.code == "context_length_exceeded" and body.get("max_tokens"):
            # Some servers want room for all of max_tokens. Then the context's end comes sooner.
            return await self._post(body | {"max_tokens": None})
        raise error
