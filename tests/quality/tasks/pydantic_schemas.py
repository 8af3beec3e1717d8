"""Schemas from pydantic, which leaves additionalProperties out and puts nested types in $defs."""

import datetime
import enum
from typing import Literal

from pydantic import BaseModel, Field

from tests.quality.judging import Containing, Task, Value
from tests.quality.tasks.conversations import user


class Person(BaseModel):
    name: str
    age: int


class Country(BaseModel):
    name: str
    capital: str


class Sentiment(enum.StrEnum):
    POSITIVE = "positive"
    NEGATIVE = "negative"


class Review(BaseModel):
    sentiment: Sentiment


class Rating(BaseModel):
    stars: int = Field(ge=1, le=5)


class Contact(BaseModel):
    name: str
    email: str | None = None


class Address(BaseModel):
    street: str
    city: str


class Customer(BaseModel):
    name: str
    address: Address


class Fruits(BaseModel):
    fruits: list[str] = Field(min_length=1, max_length=5)


class Team(BaseModel):
    members: list[Person]


class Correlation(BaseModel):
    coefficient: float = Field(ge=-1, le=1)


class Meeting(BaseModel):
    date: datetime.date
    online: bool


class Ticket(BaseModel):
    """A support ticket."""

    number: int = Field(description="The ticket's number")
    priority: Literal["low", "high"]


def _task(name, question, model, value):
    return Task(name, user(question), Value(value), schema=model.model_json_schema())


TASKS = [
    _task(
        "person", "Extract the person: Marta is 34 years old.", Person, {"name": "Marta", "age": 34}
    ),
    _task(
        "open-question",
        "Tell me about Japan.",
        Country,
        {"name": "Japan", "capital": Containing("Tokyo")},
    ),
    _task(
        "enum",
        "Classify this review: The food was awful and the waiter was rude.",
        Review,
        {"sentiment": "negative"},
    ),
    _task("integer-bounds", "Extract the rating: I give this film 4 stars.", Rating, {"stars": 4}),
    _task(
        "optional-given",
        "Extract the contact: Omar, omar@example.com",
        Contact,
        {"name": "Omar", "email": "omar@example.com"},
    ),
    _task(
        "optional-missing",
        "Extract the contact: Ingrid has no email, so it is null.",
        Contact,
        {"name": "Ingrid", "email": None},
    ),
    _task(
        "nested",
        "Extract the customer: Tom lives on Mill Road in Leeds.",
        Customer,
        {"name": "Tom", "address": {"street": Containing("Mill Road"), "city": "Leeds"}},
    ),
    _task(
        "list",
        "List the fruits in this sentence: I bought apples, pears and plums.",
        Fruits,
        {"fruits": ["apples", "pears", "plums"]},
    ),
    _task(
        "list-of-models",
        "Extract the team's members: Ada is 28 and Ben is 41.",
        Team,
        {"members": [{"name": "Ada", "age": 28}, {"name": "Ben", "age": 41}]},
    ),
    _task(
        "number-bounds",
        "Extract the coefficient: The correlation was -0.35.",
        Correlation,
        {"coefficient": -0.35},
    ),
    _task(
        "exponent",
        "Extract the coefficient: The correlation was 2e-05.",
        Correlation,
        {"coefficient": 2e-05},
    ),
    _task(
        "date",
        "Extract the meeting: It is held online on 2025-03-14.",
        Meeting,
        {"date": "2025-03-14", "online": True},
    ),
    _task(
        "literal",
        "Extract the ticket: Ticket 731 has high priority.",
        Ticket,
        {"number": 731, "priority": "high"},
    ),
]
