// Serves a Parrot over hostler's process protocol, which docs/protocol.md describes.
import { writeSync } from "node:fs";
import { fileURLToPath } from "node:url";
import grpc from "@grpc/grpc-js";
import protoLoader from "@grpc/proto-loader";
import { HealthImplementation } from "grpc-health-check";
import { Parrot, Refusal } from "./parrot.js";

const DEFAULT_DELAY_MS = 20;
const CONCURRENCY = 4;
const MAX_MESSAGE_BYTES = 64 * 1024 * 1024;

// Node resolves links in import.meta.url, so this also works when the folder is linked into place.
const nearby = (path) => fileURLToPath(new URL(path, import.meta.url));
const protos = protoLoader.loadSync(["hostler_sdk/v1/backend.proto", "status.proto"], {
  includeDirs: [nearby("../../protos"), nearby(".")],
  defaults: true,
});

let parrot;
let activeRequests = 0;

function load(call) {
  const { path, contextSize, settings } = call.request;
  const delayMs = settings?.fields.delay_ms?.numberValue ?? DEFAULT_DELAY_MS;
  try {
    parrot = new Parrot({ path, contextSize, delayMs });
  } catch (error) {
    call.emit("error", toStatus(error));
    return;
  }
  call.write({
    loaded: {
      capabilities: ["CAPABILITY_COMPLETION", "CAPABILITY_CHAT"],
      // Nothing is random, so both promises of a repeatable answer hold.
      samplingFields: ["temperature", "seed"],
      contextSize,
      concurrency: CONCURRENCY,
      placement: "CPU",
    },
  });
  call.end();
}

async function generate(call) {
  const [requestId] = call.metadata.get("x-request-id");
  const cancellation = new AbortController();
  call.on("cancelled", () => cancellation.abort());
  activeRequests++;
  try {
    for await (const chunk of parrot.generate(call.request.request, cancellation.signal)) {
      call.write({ chunk });
    }
    call.end();
  } catch (error) {
    if (cancellation.signal.aborted) return;
    console.error(`request ${requestId} failed: ${error.message}`);
    call.emit("error", toStatus(error));
  } finally {
    activeRequests--;
  }
}

function status(_call, reply) {
  reply(null, { progress: parrot?.wordsSpoken ?? 0, activeRequests });
}

/** A gRPC code is too coarse for a refusal, so its exact code travels as a Failure in the trailers. */
function toStatus(error) {
  const { message } = error;
  if (!(error instanceof Refusal)) return { code: grpc.status.INTERNAL, message };

  const code = grpc.status.INVALID_ARGUMENT;
  const failure = {
    type_url: "type.googleapis.com/hostler.v1.Failure",
    value: protos["hostler.v1.Failure"].serialize({ code: error.code, param: error.param }),
  };
  const metadata = new grpc.Metadata();
  metadata.set("grpc-status-details-bin", protos["google.rpc.Status"].serialize({ code, message, details: [failure] }));
  return { code, message, metadata };
}

const server = new grpc.Server({ "grpc.max_receive_message_length": MAX_MESSAGE_BYTES });
// grpc-js answers UNIMPLEMENTED for the methods left out.
server.addService(protos["hostler.v1.Backend"], { load, generate, status });
new HealthImplementation({ "": "SERVING" }).addToServer(server);

server.bindAsync(`unix:${process.env.HOSTLER_SOCKET}`, grpc.ServerCredentials.createInsecure(), (error) => {
  if (error) throw error;
  writeSync(Number(process.env.HOSTLER_ANNOUNCE_FD), '{"protocol": 1}\n');
});

process.on("SIGTERM", () => process.exit(0));
// Standard input ends when hostler is gone, even if it had no chance to send a signal.
process.stdin.on("end", () => process.exit(0)).resume();
