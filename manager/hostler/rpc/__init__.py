"""The public gRPC port."""
