"""A sample tool, and small chat templates that write calls in each family's way."""

CITY = {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]}
WEATHER = {
    "type": "function",
    "function": {"name": "weather", "description": "The weather in a city.", "parameters": CITY},
}
CLOCK = {"type": "function", "function": {"name": "clock"}}


def template(call, before="", between="", after=""):
    """`call` is a Jinja expression over the function `f`."""
    return (
        "{{ tools | tojson }}{% for m in messages %}<s>{{ m.role }}:{{ m.content }}{{ m.tool_call_id }}"
        "{% if m.tool_calls %}"
        + before
        + "{% for c in m.tool_calls %}{% set f = c.function %}{{ "
        + call
        + " }}"
        "{% if not loop.last %}"
        + between
        + "{% endif %}{% endfor %}"
        + after
        + "{% endif %}</s>{% endfor %}"
        "<s>assistant:"
    )


HERMES = template("'<tool_call>' ~ f | tojson ~ '</tool_call>'")
LLAMA3 = template("{'name': f.name, 'parameters': f.arguments} | tojson")
MISTRAL_LIST = template("f | tojson", "[TOOL_CALLS][", ", ", "]")
MISTRAL = template("'[TOOL_CALLS]' ~ f.name ~ '[ARGS]' ~ f.arguments | tojson")
ARROWS = template("'=> ' ~ f.name ~ '(' ~ f.arguments | tojson ~ ')'")
HERMES_CALLS = (
    '<tool_call>\n{"name": "weather", "arguments": {"city": "Rome"}}\n</tool_call>\n'
    '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>'
)
# A scripted model that thinks, speaks and makes two calls, one character to a token.
CALLER = {
    "template": HERMES,
    "say": list(f"<think>hm</think>One moment.\n{HERMES_CALLS}"),
    "step_seconds": 0.001,
}
