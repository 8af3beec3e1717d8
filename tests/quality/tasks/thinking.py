"""Tasks whose thinking must come back apart from the answer. They are trivial, to keep it short."""

from pydantic import BaseModel

from tests.quality.judging import Calls, Says, Task, Value
from tests.quality.tasks.calls import Capital
from tests.quality.tasks.conversations import HOME, assistant, called, timer, user, weather
from tests.quality.tasks.pydantic_schemas import Person


class Sum(BaseModel):
    total: int


TASKS = [
    Task("sum", user("What is 2 + 3? Answer with the number only."), Says("5")),
    Task("capital", user("What is the capital of France? Answer in one word."), Says("Paris")),
    Task("opposite", user("What is the opposite of up? Answer in one word."), Says("down")),
    Task(
        "recall",
        user("My name is Ravi.")
        + assistant("Hello!")
        + user("What is my name? Answer in one word."),
        Says("Ravi"),
    ),
    Task(
        "schema-sum", user("What is 10 + 4?"), Value({"total": 14}), schema=Sum.model_json_schema()
    ),
    Task("week", user("Which day comes after Friday? Answer in one word."), Says("Saturday")),
    Task(
        "schema-capital",
        user("What is the capital of Egypt?"),
        Value({"capital": "Cairo"}),
        schema=Capital.model_json_schema(),
    ),
    Task(
        "schema-person",
        user("Extract the name and age: Leo is 9."),
        Value({"name": "Leo", "age": 9}),
        schema=Person.model_json_schema(),
    ),
    Task("weather-call", user("What is the weather in Berlin?"), Calls(weather("Berlin")), HOME),
    Task("timer-call", user("Set a timer for 3 minutes."), Calls(timer(3)), HOME),
    Task(
        "result",
        user("How warm is it in Nice?") + called((weather("Nice"), {"celsius": 22})),
        Says("22"),
        HOME,
    ),
]
