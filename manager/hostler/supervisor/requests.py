"""Checks a request, the same way for every front, and fits it to a model's config and backend."""

import math

from hostler.catalog.config import ModelConfig
from hostler.supervisor.instance import Instance
from hostler_sdk import HostlerError
from hostler_sdk.v1 import backend_pb2 as pb

MAX_REQUEST_BYTES = 32 * 2**20
MAX_NESTING = 64
MAX_MESSAGES = 10_000
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_BIASES = 4096
_ROLES = ("system", "user", "assistant")
_RANGES = {
    "temperature": (0, 2),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repeat_penalty": (0.01, 10),
    "frequency_penalty": (-2, 2),
    "presence_penalty": (-2, 2),
}


def invalid(param: str, problem: str) -> HostlerError:
    return HostlerError("invalid_request", f"{param} {problem}", param=param)


def check_count(param: str, count: int, limit: int) -> None:
    if count > limit:
        raise invalid(param, f"has {count} entries, and the limit is {limit}.")


def _check_range(param: str, value: float, low: float, high: float) -> None:
    if math.isnan(value) or not low <= value <= high:
        raise invalid(param, f"is {value:g}, and must be from {low:g} to {high:g}.")


def validate(request: pb.GenerateRequest) -> None:
    """Everything that can be checked before a model is loaded. Also gives roles their usual names."""
    if request.WhichOneof("input") is None:
        raise invalid("input", "is missing. Set one of chat, prompt and prompt_tokens.")
    if request.HasField("chat"):
        _validate_chat(request.chat)
    if request.HasField("max_tokens") and request.max_tokens < 1:
        raise invalid("max_tokens", "must be at least 1.")
    check_count("stop", len(request.stop), MAX_STOPS)
    if any(len(stop) > MAX_STOP_LENGTH for stop in request.stop):
        raise invalid("stop", f"strings may have at most {MAX_STOP_LENGTH} characters.")
    for field, value in request.sampling.ListFields():
        if field.name in _RANGES:
            _check_range(field.name, value, *_RANGES[field.name])
    check_count("logit_bias", len(request.sampling.logit_bias), MAX_BIASES)
    for bias in request.sampling.logit_bias.values():
        _check_range("logit_bias", bias, -100, 100)


def _validate_chat(chat: pb.Chat) -> None:
    if not chat.messages:
        raise invalid("messages", "is empty. Send at least one.")
    check_count("messages", len(chat.messages), MAX_MESSAGES)
    for position, message in enumerate(chat.messages):
        if message.role == "developer":
            message.role = "system"
        if message.role not in _ROLES:
            raise invalid(
                f"messages[{position}].role", f"is {message.role[:40]!r}, and must be one of {', '.join(_ROLES)}."
            )


def require(instance: Instance, capability: pb.Capability.ValueType, what: str, param: str = "") -> None:
    if capability not in instance.loaded.capabilities:
        message = f"This model, on the {instance.backend} backend, does not support {what}."
        raise HostlerError("unsupported", message, param=param)


def fit(request: pb.GenerateRequest, config: ModelConfig, instance: Instance) -> pb.GenerateRequest:
    """The request with the config's defaults filled in. What the backend lacks is refused, never ignored."""
    loaded = instance.loaded
    if request.HasField("chat"):
        if loaded.no_chat_reason:
            raise HostlerError("unsupported", loaded.no_chat_reason, param="messages")
        require(instance, pb.CAPABILITY_CHAT, "chat", "messages")
    else:
        require(instance, pb.CAPABILITY_COMPLETION, "plain prompts", "prompt")
    if request.HasField("prompt_tokens"):
        require(instance, pb.CAPABILITY_TOKENS, "token ids", "prompt")
    for field, _ in request.sampling.ListFields():
        if field.name not in loaded.sampling_fields:
            message = f"The {instance.backend} backend does not support {field.name}. Leave it out."
            raise HostlerError("unsupported", message, param=field.name)

    defaults = {key: value for key, value in config.sampling.items() if key in loaded.sampling_fields}
    fitted = pb.GenerateRequest(
        sampling=pb.Sampling(**defaults), max_tokens=config.max_tokens or None, stop=config.stop
    )
    fitted.MergeFrom(request)
    return fitted
