"""What a model that is not loaded can do, as far as its files say."""

from hostler.catalog.models.config import LoadSettings
from hostler.planning.planner import context_sizes
from hostler_sdk import ModelFacts
from hostler_sdk.v1 import backend_pb2 as pb

_BY_TASK = {
    "generate": pb.CAPABILITY_COMPLETION,
    "embed": pb.CAPABILITY_EMBED,
    "rerank": pb.CAPABILITY_RERANK,
}


def expected_offer(facts: ModelFacts, settings: LoadSettings) -> pb.Loaded:
    offer = pb.Loaded(context_size=context_sizes(facts, settings)[0])
    if facts.task in _BY_TASK:
        offer.capabilities.append(_BY_TASK[facts.task])
    if facts.task == "generate" and (facts.has_chat_template or settings.chat_template):
        offer.capabilities.append(pb.CAPABILITY_CHAT)
    return offer
