"""Chat templates that `chat_template` can name.

`start_tokens` is the model's BOS, if it uses one.
"""


def _turns(turn: str, opening: str) -> str:
    return (
        "{{ start_tokens }}{% for message in messages %}{{ " + turn + " }}{% endfor %}"
        "{% if add_generation_prompt %}{{ " + opening + " }}{% endif %}"
    )


BUILTIN_TEMPLATES = {
    "chatml": _turns(
        r"'<|im_start|>' + message.role + '\n' + message.content + '<|im_end|>\n'",
        r"'<|im_start|>assistant\n'",
    ),
    "llama3": _turns(
        r"'<|start_header_id|>' + message.role + '<|end_header_id|>\n\n'"
        r" + message.content | trim + '<|eot_id|>'",
        r"'<|start_header_id|>assistant<|end_header_id|>\n\n'",
    ),
    "zephyr": _turns(
        r"'<|' + message.role + '|>\n' + message.content + eos_token + '\n'",
        r"'<|assistant|>\n'",
    ),
}
