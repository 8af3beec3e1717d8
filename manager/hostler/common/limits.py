"""How large a request may be. docs/api.md has the same figures."""

from hostler_sdk import HostlerError

MAX_REQUEST_BYTES = 64 * 2**20
# Parsed, a value of two bytes can take a hundred, so the bytes alone do not bound the memory.
MAX_VALUES = 500_000
MAX_CONTAINERS = 60_000
MAX_FIELDS = 1000
MAX_NESTING = 64
MAX_GRPC_TOKEN_IDS = 2**20
MAX_MESSAGES = 10_000
MAX_CACHE_SALT = 1024
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_BIASES = 4096
MAX_ANSWERS = 128
MAX_INPUTS = 2048
MAX_TOOLS = 256
MAX_TOP_LOGPROBS = 20
MAX_GRAMMAR_CHARACTERS = 2**20
MAX_TOKENIZE_CHARACTERS = 4 * 2**20
MAX_PICTURES = 256
MAX_DOCUMENTS = 256  # a backend checks the size of each: see the SDK's media/documents.py
MAX_UPLOAD_BYTES = 2**30
MAX_SPEECH_CHARACTERS = 100_000
MAX_DRAWING_PROMPT = 32_000
MAX_DRAWINGS = 10
MAX_DRAWING_STEPS = 200
DRAWING_SIDES = range(64, 2048 + 1, 8)
MAX_TRANSCRIPTION_PROMPT = 10_000
MAX_MARKDOWN_CHARACTERS = 200_000
MAX_CONTEXT_BYTES = 2**20  # of Ollama's `context`, which must come back within MAX_VALUES
# For the responses that later requests may refer to.
MAX_STORED_BYTES = 64 * 2**20
MAX_STORED_SECONDS = 24 * 3600


def invalid(param: str, problem: str) -> HostlerError:
    return HostlerError("invalid_request", f"{param} {problem}", param=param)


def check_count(param: str, count: int, limit: int) -> None:
    if count > limit:
        raise invalid(param, f"has {count} entries, and the limit is {limit}.")


def check_total(what: str, count: int, limit: int, things: str) -> None:
    if count > limit:
        message = f"{what} holds more than {limit} {things}. Send less in one request."
        raise HostlerError("request_too_large", message)
