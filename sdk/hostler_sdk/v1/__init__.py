"""Generated stubs for the `hostler.v1` protos."""
