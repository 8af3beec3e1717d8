"""A request's reasoning effort, as variables for its template."""

from typing import Any

from hostler_sdk._runtime.prompting.probes import ProbedTemplate, thinking_switches

_LEVELS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_USUAL_LEVELS = ("low", "medium", "high")


def effort_variables(effort: str, template: ProbedTemplate) -> dict[str, Any]:
    if effort not in _LEVELS:
        return {}
    variables: dict[str, Any] = thinking_switches(on=effort != "none")
    if "reasoning_effort" in template.source:
        known = [level for level in _LEVELS if _knows(template, level)]
        if effort != "none":
            known = [level for level in known if level != "none"]
        wanted = _LEVELS.index(effort)
        if known:
            nearest = min(known, key=lambda level: abs(_LEVELS.index(level) - wanted))
            variables["reasoning_effort"] = nearest
    return variables


def _knows(template: ProbedTemplate, level: str) -> bool:
    """gpt-oss's template prints any word, but the model has learnt only the usual three."""
    is_named = any(f"{quote}{level}{quote}" in template.source for quote in "\"'")
    return (is_named or level in _USUAL_LEVELS) and template.takes(reasoning_effort=level)
