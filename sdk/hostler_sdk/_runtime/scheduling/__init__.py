"""Continuous batching and the prompt cache, for every engine that is a `KvModel`."""
