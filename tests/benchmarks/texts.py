"""Varied prompts from a seed, so that every server gets the same ones and no round repeats another's."""

import json

NOUNS = """harbour lantern orchard engine village ledger bridge market glacier library furnace meadow compass
garden signal quarry island archive workshop river tower kitchen forest railway museum valley clinic bakery
canal observatory vineyard theatre foundry lighthouse desert ferry mill school""".split()
ADJECTIVES = """quiet ancient crowded narrow bright distant frozen busy hidden humble restless golden rusty
stormy patient curious northern wooden famous empty""".split()
PEOPLE = """baker pilot nurse sailor teacher farmer painter miner clerk doctor weaver porter judge gardener
courier mechanic""".split()
VERBS = "repairs visits guards paints measures supplies inspects describes closes funds maps cleans".split()
DAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday".split()

_ESSAYS = (
    "Write a long story about a {adjective} {person} who finds a {noun} near the {other}.",
    "Write a detailed essay on the history of the {adjective} {noun} and what a {person} did there.",
    "Describe at length a day in the life of a {person} who works at a {adjective} {noun}.",
    "Write a long letter from a {person} to a friend about a journey to a {adjective} {noun}.",
    "Explain in detail how a {person} would plan and build a {adjective} {noun} beside a {other}.",
)
_FUNCTIONS = (
    """def total_{a}(orders, tax_rate):
    {b} = 0
    for order in orders:
        if order.status == "cancelled":
            continue
        price = order.quantity * order.unit_price
        if order.discount > 0:
            price = price - price * order.discount
        {b} = {b} + price
    return round({b} * (1 + tax_rate), 2)""",
    """def read_{a}(path, separator=","):
    {b} = []
    with open(path, encoding="utf-8") as handle:
        for number, line in enumerate(handle):
            fields = line.strip().split(separator)
            if len(fields) < 3:
                print("skipping line", number)
                continue
            {b}.append((fields[0], int(fields[1]), float(fields[2])))
    return sorted({b})""",
    """def count_{a}(documents, minimum_length):
    {b} = {{}}
    for document in documents:
        for word in document.lower().split():
            word = word.strip(".,;:!?")
            if len(word) < minimum_length:
                continue
            {b}[word] = {b}.get(word, 0) + 1
    ranked = sorted({b}.items(), key=lambda pair: pair[1])
    return ranked[-10:]""",
)


def essay(random):
    noun, other = random.sample(NOUNS, 2)
    words = {
        "adjective": random.choice(ADJECTIVES),
        "person": random.choice(PEOPLE),
        "noun": noun,
        "other": other,
    }
    return random.choice(_ESSAYS).format(**words)


def edit_request(random):
    old, variable, new = random.sample(NOUNS, 3)
    code = random.choice(_FUNCTIONS).format(a=old, b=variable)
    return f"```python\n{code}\n```\nRepeat this function exactly, but rename the variable {variable} to {new}."


def handbook(random, words):
    sentences = [f"Handbook {random.randrange(10**6)}."]
    while sum(len(sentence.split()) for sentence in sentences) < words:
        who, verb, day = random.choice(PEOPLE), random.choice(VERBS), random.choice(DAYS)
        sentences.append(
            f"The {who} {verb} the {random.choice(ADJECTIVES)} {random.choice(NOUNS)} every {day}."
        )
    return " ".join(sentences)


def tool_descriptions(random):
    """About a hundred words."""
    tools = [
        {
            "name": f"{random.choice(VERBS)}_{noun}",
            "description": f"Tells which {random.choice(PEOPLE)} is at the {noun} on a given day.",
            "parameters": {"type": "object", "properties": {"day": {"type": "string"}}},
        }
        for noun in random.sample(NOUNS, 5)
    ]
    return f"You may call these tools: {json.dumps(tools)}"


def question(random):
    return f"Explain in detail what the {random.choice(PEOPLE)} does at the {random.choice(NOUNS)}, and why."


def record_schema(random):
    """An object whose long keys are most of its text."""
    kinds = (
        {"type": "boolean"},
        {"type": "integer", "minimum": 0, "maximum": 99},
        {"enum": ["low", "medium", "high"]},
    )
    properties = {
        f"{random.choice(ADJECTIVES)}_{noun}_reported_by_the_{random.choice(PEOPLE)}": random.choice(
            kinds
        )
        for noun in random.sample(NOUNS, 8)
    }
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }
