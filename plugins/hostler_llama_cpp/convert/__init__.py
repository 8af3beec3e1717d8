"""Converts a Hugging Face model folder to GGUF, without torch."""
