"""The suite's tasks. They and their right answers are model-labelled.

They are meant to be easy for a small model, so that a wrong answer is mostly the server's doing.
"""

import dataclasses

from tests.quality.tasks import calls, infill, pydantic_schemas, thinking, zod_schemas
from tests.quality.weights import MODELS

KINDS = {
    "single": calls.SINGLE,
    "parallel": calls.PARALLEL,
    "follow-up": calls.FOLLOW_UP,
    "no-call": calls.NO_CALL,
    "pydantic": pydantic_schemas.TASKS,
    "zod": zod_schemas.TASKS,
    "tools-and-schema": calls.WITH_SCHEMA,
    "thinking": thinking.TASKS,
    "infill": infill.TASKS,
}


def _placed(task, kind, position):
    """Every second task is streamed, and every third goes through Anthropic's SDK."""
    if kind == "infill":
        client = "infill"
    elif position % 3 == 2 and task.schema is None:  # llama-server ignores a schema on that route
        client = "anthropic"
    else:
        client = "openai"
    return dataclasses.replace(
        task, name=f"{kind}/{task.name}", kind=kind, client=client, streamed=position % 2 == 1
    )


TASKS = {
    placed.name: placed
    for kind, tasks in KINDS.items()
    for placed in (_placed(task, kind, position) for position, task in enumerate(tasks))
}


def tasks_for(model, kinds=KINDS):
    """Those whose prompts begin alike come together, so that a server can reuse its cache."""
    wanted = set(kinds) - {MODELS[model].lacks}
    return sorted(
        (task for task in TASKS.values() if task.kind in wanted),
        key=lambda task: (task.kind == "thinking", str(task.tools), task.schema is not None),
    )
