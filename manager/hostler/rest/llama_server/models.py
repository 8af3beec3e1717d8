"""The model for a request that names none. llama-server's clients expect it to have only one."""

import anyio

from hostler.catalog.models.traits import traits_of
from hostler.limits import invalid
from hostler.supervisor.supervisor import Supervisor
from hostler_sdk import ModelFacts
from hostler_sdk.v1 import backend_pb2 as pb
from hostler_sdk.v1.manager_pb2 import MODEL_STATE_READY


async def default_model(supervisor: Supervisor, *, fills_gaps: bool = False) -> str:
    alias = "infill" if fills_gaps else "default"
    if entry := (await supervisor.catalog.refresh()).find_exactly(alias):
        return entry.name
    capability = pb.CAPABILITY_INFILL if fills_gaps else pb.CAPABILITY_COMPLETION
    for name, status in supervisor.statuses().items():
        if status.state == MODEL_STATE_READY and capability in status.loaded.capabilities:
            return name
    entries = await supervisor.entries()
    for entry, facts in zip(entries, await supervisor.findings(entries), strict=True):
        if not isinstance(facts, ModelFacts) or facts.task != "generate":
            continue
        if not fills_gaps or (await anyio.to_thread.run_sync(traits_of, facts)).fills_gaps:
            return entry.name
    ability = "has tokens for filling in the middle" if fills_gaps else "generates text"
    raise invalid("model", f"is missing, and no model here {ability}.")
