"""What a model that is not loaded can do, as far as its files and its plan say."""

from hostler.backends.registry import Plugins
from hostler.catalog.models.config import LoadSettings
from hostler.planning.contexts import context_sizes, max_context_size
from hostler.planning.planner import make_plan
from hostler.tasks.table import MODEL_TASKS
from hostler_sdk import Hardware, ModelFacts
from hostler_sdk.v1 import backend_pb2 as pb


def expected_capabilities(
    facts: ModelFacts, settings: LoadSettings, plugins: Plugins, hardware: Hardware
) -> pb.Loaded:
    expected = pb.Loaded(context_size=_context_limit(facts, settings, plugins, hardware))
    if facts.task in MODEL_TASKS:
        expected.capabilities.append(MODEL_TASKS[facts.task].capabilities[0])
    elif facts.task in plugins.tasks:
        expected.capabilities.append(pb.CAPABILITY_PLUGIN_TASK)
        expected.plugin_task = facts.task
    if facts.task == "speak":
        expected.voices.extend(facts.metadata.get("voices", ()))
    if facts.task == "generate" and (facts.has_chat_template or settings.chat_template):
        expected.capabilities.append(pb.CAPABILITY_CHAT)
        if facts.projector or "vision_config" in facts.metadata:
            expected.capabilities.append(pb.CAPABILITY_IMAGES)
    return expected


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
