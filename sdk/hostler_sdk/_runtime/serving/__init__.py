"""The gRPC service, the engine thread, and the outbox between them."""
