"""Fits a request to a model's config and backend. What the backend lacks is refused."""

from collections.abc import Iterable
from typing import Any

from hostler.catalog.models.config import ModelConfig
from hostler.supervisor.instance import Instance
from hostler_sdk import HostlerError
from hostler_sdk.v1 import backend_pb2 as pb

_USES = {
    pb.CAPABILITY_COMPLETION: "generates text",
    pb.CAPABILITY_EMBED: "embeds text",
    pb.CAPABILITY_RERANK: "reranks",
    pb.CAPABILITY_TRANSCRIBE: "transcribes speech",
    pb.CAPABILITY_SPEAK: "speaks",
}
# Many clients always send these. They change nothing, so a backend without the field can take them.
_NEUTRAL = {
    "top_k": 0,
    "top_p": 1,
    "min_p": 0,
    "repeat_penalty": 1,
    "frequency_penalty": 0,
    "presence_penalty": 0,
}


def require_any(instance: Instance, wanted: Iterable[int], what: str, param: str) -> None:
    declared = instance.loaded.capabilities
    if not any(capability in declared for capability in wanted):
        uses = " and ".join(text for each, text in _USES.items() if each in declared) or "chats"
        message = (
            f"This model {uses}, on the {instance.backend} backend, and does not support {what}."
        )
        raise HostlerError("unsupported", message, param=param)


def require_chat(instance: Instance, chat: pb.Chat) -> None:
    if instance.loaded.no_chat_reason:
        raise HostlerError("unsupported", instance.loaded.no_chat_reason, param="messages")
    require_any(instance, [pb.CAPABILITY_CHAT], "chat", "model")
    offers_tools = chat.tools and chat.tool_choice != pb.TOOL_CHOICE_NONE
    used_tools = any(message.tool_calls or message.role == "tool" for message in chat.messages)
    if offers_tools or used_tools:
        require_any(instance, [pb.CAPABILITY_TOOLS], "tools", "tools")


def require_features(request: pb.GenerateRequest, instance: Instance) -> None:
    if request.HasField("chat"):
        require_chat(instance, request.chat)
    else:
        require_any(instance, [pb.CAPABILITY_COMPLETION], "plain prompts", "prompt")
    if request.HasField("suffix") and pb.CAPABILITY_INFILL not in instance.loaded.capabilities:
        message = (
            "This model has no tokens for filling in the middle, so it does not support suffix. "
            "Use a code model that has, such as Qwen2.5-Coder, or leave the suffix out."
        )
        raise HostlerError("unsupported", message, param="suffix")
    scored, form = request.HasField("logprobs"), request.constraint.WhichOneof("form")
    for asked, capability, what, param in (
        (request.HasField("prompt_tokens"), pb.CAPABILITY_TOKENS, "token ids", "prompt"),
        (request.echo, pb.CAPABILITY_TOKENS, "echo", "echo"),
        (form, pb.CAPABILITY_CONSTRAINTS, "structured output", form or ""),
        (scored, pb.CAPABILITY_LOGPROBS, "logprobs", "logprobs"),
        (scored and request.echo, pb.CAPABILITY_PROMPT_LOGPROBS, "logprobs with echo", "echo"),
    ):
        if asked:
            require_any(instance, [capability], what, param)
    for field, value in request.sampling.ListFields():
        if field.name in instance.loaded.sampling_fields:
            continue
        if value != _NEUTRAL.get(field.name):
            message = f"The {instance.backend} backend does not support {field.name}. Leave it out."
            raise HostlerError("unsupported", message, param=field.name)
        request.sampling.ClearField(field.name)  # type: ignore[arg-type]


def fit(
    fitted: pb.GenerateRequest,
    layers: Iterable[pb.GenerateRequest],
    config: ModelConfig,
    instance: Instance,
) -> None:
    """Fill `fitted` with the config's defaults, and the client's `layers` over them."""
    defaults = pb.GenerateRequest(
        sampling=_default_sampling(config, instance),
        max_tokens=config.max_tokens or None,
        stop=config.stop,
    )
    for layer in (defaults, *layers):
        fitted.MergeFrom(layer)
    fitted.ClearField("n")  # the backend is asked for each answer apart
    if fitted.sampling.seed == -1:  # how llama.cpp, Ollama and their clients say "any"
        fitted.sampling.ClearField("seed")
    if config.grammar and not fitted.constraint.WhichOneof("form"):
        _apply_grammar(fitted, config, instance)
    apply_preset(fitted, config)


def _default_sampling(config: ModelConfig, instance: Instance) -> pb.Sampling:
    sampling = pb.Sampling(**config.sampling)
    for field, value in sampling.ListFields():
        if field.name not in instance.loaded.sampling_fields and value != _NEUTRAL.get(field.name):
            raise _not_honoured(field.name, config, instance)
    return sampling


def _apply_grammar(request: pb.GenerateRequest, config: ModelConfig, instance: Instance) -> None:
    chat = request.chat
    if chat.required_tool or chat.tool_choice == pb.TOOL_CHOICE_REQUIRED:
        return  # the request has its own form for the answer: a call
    if pb.CAPABILITY_CONSTRAINTS not in instance.loaded.capabilities:
        raise _not_honoured("grammar", config, instance)
    # A grammar leaves no room for a call, and without it the text could be anything.
    problem = "This model's config holds its answers to a grammar, which cannot be combined with"
    if chat.tools and chat.tool_choice != pb.TOOL_CHOICE_NONE:
        message = f"{problem} tools. Require a call, send a JSON schema, or leave the tools out."
        raise HostlerError("invalid_request", message, param="tools")
    if chat.answer_prefix:
        message = f"{problem} the start of an answer. End with a message of the user's."
        raise HostlerError("invalid_request", message, param="messages")
    request.constraint.grammar = config.grammar


def _not_honoured(key: str, config: ModelConfig, instance: Instance) -> HostlerError:
    problem = f"the {instance.backend} backend does not support {key}"
    remedy = "Remove it, or choose another backend."
    return HostlerError("model_invalid", f"{config.place_of(key)}: {problem}. {remedy}")


def apply_preset(request: Any, config: ModelConfig) -> None:
    """Give a request of any task the config's `truncate` and system prompt, where it takes them."""
    if config.truncate and hasattr(request, "truncate"):
        request.truncate = True
    if config.system_prompt and hasattr(request, "chat") and request.HasField("chat"):
        messages = request.chat.messages
        if messages[0].role != "system":
            messages.insert(0, pb.Message(role="system", content=config.system_prompt))
