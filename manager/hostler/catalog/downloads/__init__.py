"""Pulling models, and the store that keeps them."""
