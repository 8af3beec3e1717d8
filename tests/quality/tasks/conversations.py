"""The two sets of tools that tasks share, and the messages of a conversation with them."""

import json

_TEXT, _INTEGER = {"type": "string"}, {"type": "integer"}
_CURRENCY = {"type": "string", "enum": ["USD", "EUR", "GBP", "JPY"]}


def _tool(name, description, /, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


HOME = (
    _tool("get_weather", "Get the current weather in a city.", city=_TEXT),
    _tool("set_timer", "Start a countdown timer.", minutes=_INTEGER),
    _tool(
        "switch_light",
        "Turn the light in a room on or off.",
        room={"type": "string", "enum": ["kitchen", "bedroom", "garage"]},
        on={"type": "boolean"},
    ),
)
SHOP = (
    _tool("get_order", "Look up an order by its number.", order_id=_INTEGER),
    _tool("send_email", "Send an email.", to=_TEXT, text=_TEXT),
    _tool(
        "convert_currency",
        "Convert an amount of money to another currency.",
        amount={"type": "number"},
        source=_CURRENCY,
        target=_CURRENCY,
    ),
    _tool("add_to_cart", "Add products to the cart.", products={"type": "array", "items": _TEXT}),
)


def weather(city):
    return "get_weather", {"city": city}


def timer(minutes):
    return "set_timer", {"minutes": minutes}


def light(room, on):
    return "switch_light", {"room": room, "on": on}


def order(number):
    return "get_order", {"order_id": number}


def email(to, text):
    return "send_email", {"to": to, "text": text}


def conversion(amount, source, target):
    return "convert_currency", {"amount": amount, "source": source, "target": target}


def system(text):
    return [{"role": "system", "content": text}]


def user(text):
    return [{"role": "user", "content": text}]


def assistant(text):
    return [{"role": "assistant", "content": text}]


def called(*steps):
    """A turn of calls, and their results. Each step is (call, result)."""
    calls, results = [], []
    for number, ((name, arguments), result) in enumerate(steps):
        call_id = f"call_{name}_{number}"
        function = {"name": name, "arguments": json.dumps(arguments)}
        calls.append({"id": call_id, "type": "function", "function": function})
        results.append({"role": "tool", "tool_call_id": call_id, "content": json.dumps(result)})
    return [{"role": "assistant", "content": None, "tool_calls": calls}, *results]
