"""Checks a request before any model is loaded, the same way for every front."""

import math
import re
from typing import Any

import pydantic_core

from hostler_sdk import HostlerError
from hostler_sdk.v1 import backend_pb2 as pb

MAX_REQUEST_BYTES = 32 * 2**20
MAX_NESTING = 64
MAX_JSON_VALUES = 500_000
MAX_MESSAGES = 10_000
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_BIASES = 4096
MAX_ANSWERS = 128
MAX_INPUTS = 2048
MAX_TOOLS = 256
MAX_TOP_LOGPROBS = 20
MAX_GRAMMAR_CHARACTERS = 2**20
_ROLES = ("system", "user", "assistant", "tool")
_TOOL_NAME = re.compile(r"[\w.-]{1,128}", re.ASCII)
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
        validate_chat(request.chat)
    if request.HasField("max_tokens") and request.max_tokens < 1 and not request.echo:
        raise invalid("max_tokens", "must be at least 1.")
    if request.HasField("n"):
        _check_range("n", request.n, 1, MAX_ANSWERS)
    _check_range("logprobs", request.logprobs, 0, MAX_TOP_LOGPROBS)
    _validate_constraint(request)
    check_count("stop", len(request.stop), MAX_STOPS)
    if any(len(stop) > MAX_STOP_LENGTH for stop in request.stop):
        raise invalid("stop", f"strings may have at most {MAX_STOP_LENGTH} characters.")
    for field, value in request.sampling.ListFields():
        if field.name in _RANGES:
            _check_range(field.name, value, *_RANGES[field.name])
    check_count("logit_bias", len(request.sampling.logit_bias), MAX_BIASES)
    for bias in request.sampling.logit_bias.values():
        _check_range("logit_bias", bias, -100, 100)


def validate_encoding(request: pb.EmbedRequest | pb.RerankRequest) -> None:
    param, texts = (
        ("input", request.inputs)
        if isinstance(request, pb.EmbedRequest)
        else ("documents", request.documents)
    )
    if not texts:
        raise invalid(param, "is empty. Send at least one text.")
    check_count(param, len(texts), MAX_INPUTS)
    if (
        isinstance(request, pb.EmbedRequest)
        and request.HasField("dimensions")
        and not request.dimensions
    ):
        raise invalid("dimensions", "must be at least 1.")


def check_json_size(what: str, value: Any) -> None:
    """A small body can hold millions of values, and checking each of those would stall the server."""
    level, count = [value], 0
    for _ in range(MAX_NESTING):
        if (count := count + sum(map(len, level))) > MAX_JSON_VALUES:
            raise HostlerError(
                "request_too_large", f"{what} holds more than {MAX_JSON_VALUES} values."
            )
        children = (
            item for each in level for item in (each.values() if isinstance(each, dict) else each)
        )
        if not (level := [item for item in children if isinstance(item, dict | list)]):
            return
    raise too_deep(what)


def too_deep(what: str) -> HostlerError:
    return HostlerError("invalid_request", f"{what} nests more than {MAX_NESTING} levels deep.")


def _check_json_object(param: str, text: str, limit: int = MAX_REQUEST_BYTES) -> None:
    if len(text) > limit:
        raise invalid(param, f"has {len(text)} characters, and the limit is {limit}.")
    try:
        value = pydantic_core.from_json(text or "{}", allow_inf_nan=False)
    except ValueError as error:
        raise invalid(param, f"is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise invalid(param, "must be a JSON object.")
    check_json_size(param, value)


def _validate_constraint(request: pb.GenerateRequest) -> None:
    form, chat = request.constraint.WhichOneof("form"), request.chat
    if chat.answer_prefix and (
        form or chat.required_tool or chat.tool_choice == pb.TOOL_CHOICE_REQUIRED
    ):
        raise invalid(
            "messages",
            "ends with the start of an answer, which cannot be combined with a required form.",
        )
    if form is None:
        return
    if not 0 < len(text := getattr(request.constraint, form)) <= MAX_GRAMMAR_CHARACTERS:
        raise invalid(form, f"must have from 1 to {MAX_GRAMMAR_CHARACTERS} characters.")
    if form == "json_schema":
        _check_json_object(form, text)
    elif chat.tools and chat.tool_choice != pb.TOOL_CHOICE_NONE:
        raise invalid(form, "cannot be combined with tools. A JSON schema can.")


def _validate_tools(chat: pb.Chat) -> None:
    check_count("tools", len(chat.tools), MAX_TOOLS)
    names = [tool.name for tool in chat.tools]
    for position, tool in enumerate(chat.tools):
        if not _TOOL_NAME.fullmatch(tool.name) or tool.name in names[:position]:
            raise invalid(
                f"tools[{position}].name",
                "must be unique, and 1 to 128 letters, digits, dots, dashes or _.",
            )
        _check_json_object(f"tools[{position}].parameters", tool.parameters, MAX_GRAMMAR_CHARACTERS)
    if chat.tool_choice not in pb.ToolChoice.values():
        raise invalid("tool_choice", f"has the unknown value {chat.tool_choice}.")
    if chat.required_tool and (
        chat.required_tool not in names or chat.tool_choice == pb.TOOL_CHOICE_NONE
    ):
        raise invalid(
            "tool_choice",
            f"names {chat.required_tool[:128]!r}, which is not among the tools on offer.",
        )
    if chat.tool_choice == pb.TOOL_CHOICE_REQUIRED and not names:
        raise invalid("tool_choice", "requires a call, but there are no tools.")


def validate_chat(chat: pb.Chat) -> None:
    if not chat.messages:
        raise invalid("messages", "is empty. Send at least one.")
    check_count("messages", len(chat.messages), MAX_MESSAGES)
    _validate_tools(chat)
    _check_json_object("chat_template_kwargs", chat.template_variables)
    for position, message in enumerate(chat.messages):
        for call in message.tool_calls:
            _check_json_object(f"messages[{position}].tool_calls.arguments", call.arguments)
        if message.role == "developer":
            message.role = "system"
        if message.role not in _ROLES:
            raise invalid(
                f"messages[{position}].role",
                f"is {message.role[:40]!r}, and must be one of {', '.join(_ROLES)}.",
            )
