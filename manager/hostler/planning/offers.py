"""What a model that is not loaded can do, as far as its files and its plan say."""

from hostler.backends.registry import Plugins
from hostler.catalog.models.config import LoadSettings
from hostler.planning.planner import context_sizes, make_plan, max_context_size
from hostler_sdk import Hardware, ModelFacts
from hostler_sdk.v1 import backend_pb2 as pb

_BY_TASK = {
    "generate": pb.CAPABILITY_COMPLETION,
    "embed": pb.CAPABILITY_EMBED,
    "rerank": pb.CAPABILITY_RERANK,
    "transcribe": pb.CAPABILITY_TRANSCRIBE,
    "speak": pb.CAPABILITY_SPEAK,
}


def expected_offer(
    facts: ModelFacts, settings: LoadSettings, plugins: Plugins, hardware: Hardware
) -> pb.Loaded:
    offer = pb.Loaded(context_size=_context_limit(facts, settings, plugins, hardware))
    if facts.task in _BY_TASK:
        offer.capabilities.append(_BY_TASK[facts.task])
    if facts.task == "speak":
        offer.voices.extend(facts.metadata.get("voices", ()))
    if facts.task == "generate" and (facts.has_chat_template or settings.chat_template):
        offer.capabilities.append(pb.CAPABILITY_CHAT)
        if facts.projector or "vision_config" in facts.metadata:
            offer.capabilities.append(pb.CAPABILITY_IMAGES)
    return offer


def _context_limit(
    facts: ModelFacts, settings: LoadSettings, plugins: Plugins, hardware: Hardware
) -> int:
    # Only a plan says how far a context would grow. A long listing is spared it where none can.
    if max_context_size(facts, settings):
        plan = make_plan(facts, settings, plugins, hardware)
        if plan.candidates:
            attempt = plan.candidates[0].attempts[0]
            return attempt.max_context_size or attempt.context_size
    return context_sizes(facts, settings)[0]
