"""The conformance kit: tests of a real backend process against backend.proto."""
