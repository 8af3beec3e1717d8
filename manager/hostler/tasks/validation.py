"""Checks a request before any model is loaded, the same way for every front."""

import re
import secrets

from hostler.common import limits
from hostler.common.json_input import parse_object, parse_value
from hostler.common.limits import check_count, invalid
from hostler_sdk import HostlerError
from hostler_sdk.shared.sound import SOUND_FORMATS
from hostler_sdk.v1 import backend_pb2 as pb

_ROLES = ("system", "user", "assistant", "tool")
_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
TOOL_NAME = re.compile(r"[\w.-]{1,128}", re.ASCII)
_RANGES = {
    "temperature": (0, 2),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repeat_penalty": (0.01, 10),
    "frequency_penalty": (-2, 2),
    "presence_penalty": (-2, 2),
}


def validate_generate(request: pb.GenerateRequest) -> None:
    if request.WhichOneof("input") is None:
        raise invalid("input", "is missing. Set one of chat, prompt and prompt_tokens.")
    if request.HasField("chat"):
        _validate_chat(request.chat)
    if request.HasField("suffix") and (not request.HasField("prompt") or request.echo):
        raise invalid("suffix", "needs a prompt that is text, and no echo.")
    if request.files and not request.HasField("suffix"):
        raise invalid("files", "needs a suffix, which may be empty.")
    if request.echo and any(message.images for message in request.chat.messages):
        raise invalid("echo", "cannot be combined with pictures.")
    if request.HasField("max_tokens") and request.max_tokens < 1 and not request.echo:
        raise invalid("max_tokens", "must be at least 1.")
    if request.HasField("n"):
        _check_range("n", request.n, 1, limits.MAX_ANSWERS)
    _check_range("logprobs", request.logprobs, 0, limits.MAX_TOP_LOGPROBS)
    _validate_constraint(request)
    _check_length("cache_salt", request.cache_salt, limits.MAX_CACHE_SALT)
    check_count("stop", len(request.stop), limits.MAX_STOPS)
    if any(len(stop) > limits.MAX_STOP_LENGTH for stop in request.stop):
        raise invalid("stop", f"strings may have at most {limits.MAX_STOP_LENGTH} characters.")
    for field, value in request.sampling.ListFields():
        if field.name in _RANGES:
            _check_range(field.name, value, *_RANGES[field.name])
    check_count("logit_bias", len(request.sampling.logit_bias), limits.MAX_BIASES)
    for bias in request.sampling.logit_bias.values():
        _check_range("logit_bias", bias, -100, 100)


def validate_embed(request: pb.EmbedRequest) -> None:
    _check_texts("input", len(request.inputs))
    if request.HasField("dimensions") and not request.dimensions:
        raise invalid("dimensions", "must be at least 1.")


def validate_rerank(request: pb.RerankRequest) -> None:
    _check_texts("documents", len(request.documents))


def validate_transcribe(request: pb.TranscribeRequest) -> None:
    _check_range("temperature", request.temperature, 0, 1)
    _check_range("start_seconds", request.start_seconds, 0, 2**24)
    _check_length("prompt", request.prompt, limits.MAX_TRANSCRIPTION_PROMPT)


def validate_speak(request: pb.SpeakRequest) -> None:
    _check_length("input", request.text, limits.MAX_SPEECH_CHARACTERS)
    if not request.text.strip():
        raise invalid("input", "is empty. Send the text to say.")
    if request.HasField("speed"):
        _check_range("speed", request.speed, 0.25, 4)
    if request.format and request.format not in SOUND_FORMATS:
        known = ", ".join(SOUND_FORMATS)
        raise invalid("response_format", f"is {request.format[:40]!r}, and must be one of {known}.")


def validate_draw(request: pb.DrawRequest) -> None:
    """Also draws the seed, so that a retry makes the same picture."""
    if not request.prompt.strip():
        raise invalid("prompt", "is empty. Say what the picture shows.")
    _check_length("prompt", request.prompt, limits.MAX_DRAWING_PROMPT)
    _check_length("negative_prompt", request.negative_prompt, limits.MAX_DRAWING_PROMPT)
    _check_range("n", request.n or 1, 1, limits.MAX_DRAWINGS)
    _check_range("start_index", request.start_index, 0, (request.n or 1) - 1)
    _check_range("seed", request.seed, -1, 2**62)
    width, height, sides = request.width, request.height, limits.DRAWING_SIDES
    if (width or height) and not (width in sides and height in sides):
        rule = f"Each side must be a multiple of {sides.step}, from {sides[0]} to {sides[-1]}."
        raise invalid("size", f"is {width}x{height}. {rule}")
    if request.HasField("steps"):
        _check_range("steps", request.steps, 1, limits.MAX_DRAWING_STEPS)
    if request.HasField("guidance"):
        _check_range("guidance", request.guidance, 0, 50)
    if request.HasField("strength"):
        _check_range("strength", request.strength, 0.01, 1)
    if not request.image and (request.mask or request.HasField("strength")):
        raise invalid("image", "is missing. A mask and a strength are for editing one.")
    if request.format not in ("", "png", "jpeg", "webp"):
        raise invalid("output_format", f"is {request.format[:40]!r}. Send png, jpeg or webp.")
    if not request.HasField("seed") or request.seed == -1:
        request.seed = secrets.randbits(31)


def validate_task(request: pb.TaskRequest) -> None:
    parse_value(request.input.encode(), "input")


def _check_length(param: str, text: str, limit: int) -> None:
    if len(text) > limit:
        raise invalid(param, f"has {len(text)} characters, and the limit is {limit}.")


def validate_tokenize(request: pb.TokenizeRequest) -> None:
    if request.HasField("chat"):
        _validate_chat(request.chat)
        _validate_constraint(request)
    if (length := len(request.text)) > limits.MAX_TOKENIZE_CHARACTERS:
        message = (
            f"text has {length} characters, and the limit is {limits.MAX_TOKENIZE_CHARACTERS}. "
            "Send it in parts."
        )
        raise HostlerError("request_too_large", message, param="text")


def _check_range(param: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:  # NaN is in no range
        raise invalid(param, f"is {value:g}, and must be from {low:g} to {high}.")


def _check_texts(param: str, count: int) -> None:
    if not count:
        raise invalid(param, "is empty. Send at least one text.")
    check_count(param, count, limits.MAX_INPUTS)


def _check_json_object(param: str, utf8: bytes) -> None:
    """Takes bytes, so that a large text is not held as a string while it is parsed."""
    if utf8:
        parse_object(utf8, param)


def _check_arguments(param: str, utf8: bytes) -> None:
    """Only the limits apply. A call that max_tokens cut comes back in the history as it was."""
    try:
        _check_json_object(param, utf8)
    except HostlerError as error:
        too_deep = f"nests more than {limits.MAX_NESTING} levels" in error.message
        if too_deep or error.code == "request_too_large":
            raise


def _validate_constraint(request: pb.GenerateRequest | pb.TokenizeRequest) -> None:
    form, chat = request.constraint.WhichOneof("form"), request.chat
    must_call = chat.required_tool or chat.tool_choice == pb.TOOL_CHOICE_REQUIRED
    if (form or must_call) and chat.answer_prefix:
        raise invalid(
            "messages",
            "ends with the start of an answer, which cannot be combined with a required form.",
        )
    if form is None:
        return
    text = getattr(request.constraint, form)
    if not 0 < len(text) <= limits.MAX_GRAMMAR_CHARACTERS:
        raise invalid(form, f"must have from 1 to {limits.MAX_GRAMMAR_CHARACTERS} characters.")
    if form == "json_schema":
        _check_json_object(form, text.encode())
    elif chat.tools and chat.tool_choice != pb.TOOL_CHOICE_NONE:
        raise invalid(form, "cannot be combined with tools. A JSON schema can.")


def _validate_tools(chat: pb.Chat) -> None:
    check_count("tools", len(chat.tools), limits.MAX_TOOLS)
    names = set()
    for position, tool in enumerate(chat.tools):
        if not TOOL_NAME.fullmatch(tool.name) or tool.name in names:
            raise invalid(
                f"tools[{position}].name",
                "must be unique, and 1 to 128 letters, digits, dots, dashes or _.",
            )
        names.add(tool.name)
        param, schema = f"tools[{position}].parameters", tool.parameters
        _check_length(param, schema, limits.MAX_GRAMMAR_CHARACTERS)
        _check_json_object(param, schema.encode())

    if chat.tool_choice not in pb.ToolChoice.values():
        raise invalid("tool_choice", f"has the unknown value {chat.tool_choice}.")
    on_offer = set() if chat.tool_choice == pb.TOOL_CHOICE_NONE else names
    if chat.required_tool and chat.required_tool not in on_offer:
        shown = chat.required_tool[:128]
        raise invalid("tool_choice", f"names {shown!r}, which is not among the tools on offer.")
    if chat.tool_choice == pb.TOOL_CHOICE_REQUIRED and not names:
        raise invalid("tool_choice", "requires a call, but there are no tools.")


def _validate_chat(chat: pb.Chat) -> None:
    """Also gives roles their usual names."""
    if not chat.messages:
        raise invalid("messages", "is empty. Send at least one.")
    check_count("messages", len(chat.messages), limits.MAX_MESSAGES)
    for things, count, limit in (
        ("pictures", sum(len(each.images) for each in chat.messages), limits.MAX_PICTURES),
        ("documents", sum(len(each.documents) for each in chat.messages), limits.MAX_DOCUMENTS),
    ):
        if count > limit:
            raise invalid("messages", f"has {count} {things}, and the limit is {limit}.")
    _validate_tools(chat)
    if chat.reasoning_effort and chat.reasoning_effort not in _EFFORTS:
        raise invalid(
            "reasoning_effort",
            f"is {chat.reasoning_effort[:40]!r}, and must be one of {', '.join(_EFFORTS)}.",
        )
    _check_json_object("chat_template_kwargs", chat.template_variables.encode())
    for position, message in enumerate(chat.messages):
        for call in message.tool_calls:
            param = f"messages[{position}].tool_calls.arguments"
            _check_arguments(param, call.arguments.encode())
        if message.role == "developer":
            message.role = "system"
        if message.role not in _ROLES:
            raise invalid(
                f"messages[{position}].role",
                f"is {message.role[:40]!r}, and must be one of {', '.join(_ROLES)}.",
            )
