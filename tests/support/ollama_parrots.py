"""A parrot that thinks and calls a tool, and one that fills a gap."""

from tests.support import llama_source, parrot

THOUGHT = "I should look."
CODE = "y = x\n    return y\nprint(1)"


def write_parrots(folder):
    (qwen,) = (
        each for each in llama_source.chat_templates() if each.name == "Qwen-Qwen3-0.6B.jinja"
    )
    call = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
    parrot.write(
        folder / "parrot-caller.gguf",
        f"<think>\n{THOUGHT}\n</think>\n\n{call}",
        template=qwen.read_text(),
    )
    tokens = "{# <|fim_prefix|><|fim_suffix|><|fim_middle|> #}"
    parrot.write(
        folder / "parrot-coder.gguf", f"{CODE}<|file_sep|>", template=parrot.TEMPLATE + tokens
    )
