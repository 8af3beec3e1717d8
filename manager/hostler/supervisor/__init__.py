"""Processes, each model's life cycle, and admission."""
