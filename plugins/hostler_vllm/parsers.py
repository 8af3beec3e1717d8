"""Which of vLLM's parsers read a model's calls and thinking. It has no default for either."""

from typing import NamedTuple


class Parsers(NamedTuple):
    tools: str = ""
    reasoning: str = ""


_BY_ARCHITECTURE = {
    "gemma4": Parsers("gemma4", "gemma4"),
    "glm4_moe": Parsers("glm45", "glm45"),
    "glm4_moe_lite": Parsers("glm47", "glm47"),
    "gpt_oss": Parsers("openai", "openai_gptoss"),
}
# The first that a template has all the markers of.
_BY_MARKERS = {
    "qwen3_xml": ("<tool_call>", "<function="),
    "hermes": ("<tool_call>", "arguments", "<|im_start|>"),
    "mistral": ("[TOOL_CALLS]",),
    "llama3_json": ("<|start_header_id|>", "ipython"),
}


def parsers_for(architecture: str, template: str) -> Parsers:
    if known := _BY_ARCHITECTURE.get(architecture):
        return known
    matching = (name for name, marks in _BY_MARKERS.items() if all(m in template for m in marks))
    # A template may also name the tag only to take it out of the history.
    thinks = "<think>" in template.rpartition("add_generation_prompt")[2]
    reasoning = "qwen3" if architecture.startswith("qwen3") else "deepseek_r1"
    return Parsers(next(matching, ""), reasoning if thinks else "")
