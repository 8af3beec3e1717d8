"""Runs one engine as a backend process."""
