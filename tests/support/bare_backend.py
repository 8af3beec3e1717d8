"""A backend with no SDK behind it, which sends what its prompt asks for as fast as it can.

"N" is an answer of N chunks, and a status's name ends the call with that status.
"""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
from grpc_health.v1 import health, health_pb2_grpc

from hostler_sdk.v1 import backend_pb2 as pb
from hostler_sdk.v1 import backend_pb2_grpc as stubs

WORD = "eighteen letters. "
DIMENSIONS = 4096


def install(models_folder):
    """Before the server starts. Returns the name of a model that this backend serves."""
    (folder := models_folder / ".backends/bare").mkdir(parents=True)
    manifest = {"name": "bare", "command": [sys.executable, __file__], "suffixes": [".bare"]}
    (folder / "backend.yaml").write_text(json.dumps(manifest))
    (models_folder / "bare.bare").touch()
    return "bare"


class Bare(stubs.BackendServicer):
    def Load(self, request, context):
        capabilities = [value for value in pb.Capability.values() if value]
        fields = [field.name for field in pb.Sampling.DESCRIPTOR.fields]
        yield pb.LoadEvent(
            loaded=pb.Loaded(
                capabilities=capabilities, sampling_fields=fields, context_size=8192, concurrency=16
            )
        )

    def Generate(self, wrapped, context):
        request = wrapped.request
        if request.prompt in grpc.StatusCode.__members__:
            context.abort(grpc.StatusCode[request.prompt], "as asked")
        count = int(request.prompt) if request.prompt.isdigit() else 1
        chunk = pb.GenerateChunk(text=WORD)
        if request.HasField("logprobs"):
            entry = {"token": 1, "text": b"word", "logprob": -0.1}
            for _ in range(10):
                chunk.logprobs.add(**entry, top=[entry] * request.logprobs)
            if request.echo:
                scored = [chunk.logprobs[0]] * len(request.prompt)
                yield pb.BackendGenerateChunk(chunk={"prompt": {"logprobs": scored}})
        for _ in range(count):
            yield pb.BackendGenerateChunk(chunk=chunk, tokens=[1])
        finish = pb.Finish(reason=pb.FINISH_REASON_STOP, usage={"completion_tokens": count})
        yield pb.BackendGenerateChunk(chunk={"finish": finish})

    def Embed(self, request, context):
        vector = pb.Embedding(values=[0.1] * (request.dimensions or DIMENSIONS))
        return pb.EmbedResponse(embeddings=[vector] * len(request.inputs))

    def Rerank(self, request, context):
        return pb.RerankResponse(scores=[0.5] * len(request.documents))

    def Tokenize(self, request, context):
        return pb.TokenizeResponse(tokens=request.text.encode())

    def Detokenize(self, request, context):
        return pb.DetokenizeResponse(text="word " * len(request.tokens))

    def Status(self, request, context):
        return pb.StatusResponse()


if __name__ == "__main__":
    unlimited = [("grpc.max_receive_message_length", -1)]
    server = grpc.server(ThreadPoolExecutor(24), options=unlimited)
    stubs.add_BackendServicer_to_server(Bare(), server)
    health_pb2_grpc.add_HealthServicer_to_server(health.HealthServicer(), server)
    server.add_insecure_port(f"unix:{os.environ['HOSTLER_SOCKET']}")
    server.start()
    os.write(int(os.environ["HOSTLER_ANNOUNCE_FD"]), b'{"protocol": 1}\n')
    sys.stdin.read()
