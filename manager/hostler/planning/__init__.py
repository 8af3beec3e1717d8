"""Pure functions: what to try for a model, and what to evict for it."""
