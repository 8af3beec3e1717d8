"""The built-in ways of writing tool calls."""

from hostler_sdk._plugin import ToolFormat

HERMES = ToolFormat(
    name="hermes",  # also Qwen 2.5 and 3, and Granite 4
    trigger="<tool_call>",
    opening='<tool_call>\n{"name": "',
    middle='", "arguments": ',
    separator='}\n</tool_call>\n<tool_call>\n{"name": "',
    closing="}\n</tool_call>",
)
LLAMA3 = ToolFormat(
    name="llama3",
    trigger='{"name"',
    opening='{"name": "',
    middle='", "parameters": ',
    closing="}",
    only_at_start=True,
)
MISTRAL_LIST = ToolFormat(
    name="mistral-list",
    trigger="[TOOL_CALLS]",
    opening='[TOOL_CALLS][{"name": "',
    middle='", "arguments": ',
    separator='}, {"name": "',
    closing="}]",
    id_length=9,
)
MISTRAL = ToolFormat(
    name="mistral",
    trigger="[TOOL_CALLS]",
    opening="[TOOL_CALLS]",
    middle="[ARGS]",
    separator="[TOOL_CALLS]",
    # Some versions write a call's id into the history, though not into an answer.
    recognised_by="[ARGS]",
    id_length=9,
)
FAMILIES = (HERMES, MISTRAL, MISTRAL_LIST, LLAMA3)

# For every other model. A system message teaches it.
GENERIC = ToolFormat(
    name="generic",
    trigger='{"tool_calls"',
    opening='{"tool_calls": [{"name": "',
    middle='", "arguments": ',
    separator='}, {"name": "',
    closing="}]}",
)


def write_calls(style: ToolFormat, calls: list[tuple[str, str]]) -> str:
    written = (name + style.middle + arguments for name, arguments in calls)
    return style.opening + style.separator.join(written) + style.closing


def squeeze(text: str) -> str:
    """Models vary the white space in markup, so it is compared without."""
    return "".join(text.split())
