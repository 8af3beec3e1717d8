"""Fits a request to a model's config and backend. What the backend lacks is refused, never ignored."""

from hostler.catalog.models.config import ModelConfig
from hostler.supervisor.instance import Instance
from hostler_sdk import HostlerError
from hostler_sdk.v1 import backend_pb2 as pb

_USES = {
    pb.CAPABILITY_COMPLETION: "generates text",
    pb.CAPABILITY_EMBED: "embeds text",
    pb.CAPABILITY_RERANK: "reranks",
}
# Many clients send these by default. They change nothing, so a backend without the field honours them too.
_NEUTRAL = {
    "top_k": 0,
    "top_p": 1,
    "min_p": 0,
    "repeat_penalty": 1,
    "frequency_penalty": 0,
    "presence_penalty": 0,
}


def require(
    instance: Instance, capability: pb.Capability.ValueType, what: str, param: str = ""
) -> None:
    has = instance.loaded.capabilities
    if capability not in has:
        uses = " and ".join(text for each, text in _USES.items() if each in has) or "chats"
        message = (
            f"This model {uses}, on the {instance.backend} backend, and does not support {what}."
        )
        raise HostlerError("unsupported", message, param=param)


def require_chat(instance: Instance, chat: pb.Chat) -> None:
    if instance.loaded.no_chat_reason:
        raise HostlerError("unsupported", instance.loaded.no_chat_reason, param="messages")
    require(instance, pb.CAPABILITY_CHAT, "chat", "model")
    offers_tools = chat.tools and chat.tool_choice != pb.TOOL_CHOICE_NONE
    if offers_tools or any(
        message.tool_calls or message.role == "tool" for message in chat.messages
    ):
        require(instance, pb.CAPABILITY_TOOLS, "tools", "tools")


def fit(
    request: pb.GenerateRequest, config: ModelConfig, instance: Instance, choice: int
) -> pb.GenerateRequest:
    """The request for one of the `n` answers, with the config's defaults filled in."""
    if request.HasField("chat"):
        require_chat(instance, request.chat)
    else:
        require(instance, pb.CAPABILITY_COMPLETION, "plain prompts", "prompt")
    scored, form = request.HasField("logprobs"), request.constraint.WhichOneof("form")
    for asked, capability, what, param in (
        (request.HasField("prompt_tokens"), pb.CAPABILITY_TOKENS, "token ids", "prompt"),
        (request.echo, pb.CAPABILITY_TOKENS, "echo", "echo"),
        (form, pb.CAPABILITY_CONSTRAINTS, "structured output", form or ""),
        (scored, pb.CAPABILITY_LOGPROBS, "logprobs", "logprobs"),
        (scored and request.echo, pb.CAPABILITY_PROMPT_LOGPROBS, "logprobs with echo", "echo"),
    ):
        if asked:
            require(instance, capability, what, param)
    honoured = instance.loaded.sampling_fields
    defaults = pb.Sampling(
        **{key: value for key, value in config.sampling.items() if key in honoured}
    )
    fitted = pb.GenerateRequest(
        sampling=defaults, max_tokens=config.max_tokens or None, stop=config.stop
    )
    fitted.MergeFrom(request)
    fitted.ClearField("n")
    for field, value in request.sampling.ListFields():
        if field.name not in honoured:
            if value != _NEUTRAL.get(field.name):
                message = (
                    f"The {instance.backend} backend does not support {field.name}. Leave it out."
                )
                raise HostlerError("unsupported", message, param=field.name)
            fitted.sampling.ClearField(field.name)  # type: ignore[arg-type]
    if fitted.sampling.HasField("seed"):
        fitted.sampling.seed ^= choice  # or all n answers would be the same
    return fitted
