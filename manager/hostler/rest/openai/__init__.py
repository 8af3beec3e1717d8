"""OpenAI's dialect, and the routes that other servers have added beside it."""
