"""Which backends exist, and where each one runs."""
