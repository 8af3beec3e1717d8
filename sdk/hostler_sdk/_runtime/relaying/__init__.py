"""Serves a model by way of another server program, which speaks OpenAI's API."""
