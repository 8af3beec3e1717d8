"""A backend whose answer is the request that it got, as JSON. It shows what a dialect passes on."""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
from google.protobuf.json_format import MessageToJson
from grpc_health.v1 import health, health_pb2_grpc

from hostler_sdk.v1 import backend_pb2 as pb
from hostler_sdk.v1 import backend_pb2_grpc as stubs


def install(models_folder):
    """Before the server starts. The models are "mirror", and "seeing", which takes pictures."""
    (folder := models_folder / ".backends/mirror").mkdir(parents=True)
    manifest = {"name": "mirror", "command": [sys.executable, __file__], "suffixes": [".mirror"]}
    (folder / "backend.yaml").write_text(json.dumps(manifest))
    (models_folder / "mirror.mirror").touch()
    (models_folder / "seeing.mirror").touch()


class Mirror(stubs.BackendServicer):
    def Load(self, request, context):
        capabilities = [value for value in pb.Capability.values() if value]
        if "seeing" not in request.name:
            capabilities.remove(pb.CAPABILITY_IMAGES)
        yield pb.LoadEvent(loaded=pb.Loaded(capabilities=capabilities, context_size=8192))

    def Generate(self, wrapped, context):
        text = MessageToJson(wrapped.request, preserving_proto_field_name=True)
        finish = pb.Finish(reason=pb.FINISH_REASON_STOP)
        yield pb.BackendGenerateChunk(chunk={"text": text, "finish": finish})

    def Status(self, request, context):
        return pb.StatusResponse()


if __name__ == "__main__":
    server = grpc.server(ThreadPoolExecutor(4))
    stubs.add_BackendServicer_to_server(Mirror(), server)
    health_pb2_grpc.add_HealthServicer_to_server(health.HealthServicer(), server)
    server.add_insecure_port(f"unix:{os.environ['HOSTLER_SOCKET']}")
    server.start()
    os.write(int(os.environ["HOSTLER_ANNOUNCE_FD"]), b'{"protocol": 1}\n')
    sys.stdin.read()
    os._exit(0)
