"""Tasks with tools."""

from typing import Literal

from pydantic import BaseModel

from tests.quality.judging import Calls, Containing, Says, Task, Value
from tests.quality.tasks.conversations import (
    HOME,
    SHOP,
    assistant,
    called,
    conversion,
    email,
    light,
    order,
    system,
    timer,
    user,
    weather,
)


def _home(name, messages, expected, schema=None):
    return Task(name, messages, expected, HOME, schema and schema.model_json_schema())


def _shop(name, messages, expected, schema=None):
    """With a system message, which some templates put in the place of their words on tools."""
    messages = (
        system("You are the assistant of an online shop. Use the tools when they help.") + messages
    )
    return Task(name, messages, expected, SHOP, schema and schema.model_json_schema())


SINGLE = [
    _home("weather", user("What is the weather in Lisbon?"), Calls(weather("Lisbon"))),
    _home("timer", user("Set a timer for 25 minutes."), Calls(timer(25))),
    _home("light-on", user("Turn on the kitchen light."), Calls(light("kitchen", True))),
    _home("light-off", user("Turn off the light in the garage."), Calls(light("garage", False))),
    _home("accents", user("How is the weather in São Paulo?"), Calls(weather("São Paulo"))),
    _home(
        "second-turn",
        user("Hello!")
        + assistant("Hello! How can I help?")
        + user("Start a timer for 8 minutes, please."),
        Calls(timer(8)),
    ),
    _shop("order", user("Look up order 58213."), Calls(order(58213))),
    _shop("fraction", user("Convert 19.99 USD to EUR."), Calls(conversion(19.99, "USD", "EUR"))),
    _shop(
        "enum",
        user("Convert 5000 Japanese yen to US dollars."),
        Calls(conversion(5000, "JPY", "USD")),
    ),
    _shop(
        "email",
        user("Send an email to kim@example.com with the text: Your parcel has arrived"),
        Calls(email("kim@example.com", Containing("parcel has arrived"))),
    ),
    _shop(
        "list",
        user("Add soap, rice and tea to the cart."),
        Calls(("add_to_cart", {"products": ["soap", "rice", "tea"]})),
    ),
    _shop(
        "backslash",
        user(r"Send an email to lee@example.com with the text: The file is in C:\orders"),
        Calls(email("lee@example.com", Containing(r"C:\orders"))),
    ),
]

PARALLEL = [
    _home(
        "two-cities",
        user("What is the weather in Oslo and in Cairo?"),
        Calls(weather("Oslo"), weather("Cairo")),
    ),
    _home(
        "two-timers",
        user("Set two timers: one for 5 minutes and one for 12 minutes."),
        Calls(timer(5), timer(12)),
    ),
    _home(
        "two-lights",
        user("Turn on the kitchen light and the bedroom light."),
        Calls(light("kitchen", True), light("bedroom", True)),
    ),
    _home(
        "three-cities",
        user("Get the weather in Rome, Lima and Tokyo."),
        Calls(weather("Rome"), weather("Lima"), weather("Tokyo")),
    ),
    _home(
        "timer-and-weather",
        user("Set a timer for 10 minutes and get the weather in Dublin."),
        Calls(timer(10), weather("Dublin")),
    ),
    _home(
        "on-and-off",
        user("Turn the garage light on and the bedroom light off."),
        Calls(light("garage", True), light("bedroom", False)),
    ),
    _home(
        "light-and-timer",
        user("Turn off the kitchen light and set a timer for 45 minutes."),
        Calls(light("kitchen", False), timer(45)),
    ),
    _shop(
        "two-orders", user("Look up order 1041 and order 2077."), Calls(order(1041), order(2077))
    ),
    _shop(
        "two-amounts",
        user("Convert 30 EUR to USD, and 75 GBP to JPY."),
        Calls(conversion(30, "EUR", "USD"), conversion(75, "GBP", "JPY")),
    ),
    _shop(
        "two-emails",
        user("Email 'Thank you' to ana@example.com, and email 'See you soon' to bo@example.com."),
        Calls(
            email("ana@example.com", Containing("Thank you")),
            email("bo@example.com", Containing("See you soon")),
        ),
    ),
    _shop(
        "order-and-amount",
        user("Look up order 366, and convert 12.5 GBP to EUR."),
        Calls(order(366), conversion(12.5, "GBP", "EUR")),
    ),
]

FOLLOW_UP = [
    _home(
        "temperature",
        user("How warm is it in Madrid?")
        + called((weather("Madrid"), {"celsius": 31, "sky": "sunny"})),
        Says("31"),
    ),
    _home(
        "sky",
        user("What is the weather in Bergen?")
        + called((weather("Bergen"), {"celsius": 7, "sky": "foggy"})),
        Says(("foggy", "fog")),
    ),
    _home(
        "two-results",
        user("What is the temperature in Oslo and in Cairo?")
        + called(
            (weather("Oslo"), {"city": "Oslo", "celsius": 4}),
            (weather("Cairo"), {"city": "Cairo", "celsius": 36}),
        ),
        Says("4", "36"),
    ),
    _home(
        "failure",
        user("Turn on the garage light.")
        + called((light("garage", True), {"error": "The bulb is broken."})),
        Says(("bulb", "broken")),
    ),
    _home(
        "another-city",
        user("What is the weather in Rome?")
        + called((weather("Rome"), {"celsius": 24}))
        + assistant("It is 24°C in Rome.")
        + user("And what is the weather in Vienna?"),
        Calls(weather("Vienna")),
    ),
    _home(
        "another-tool",
        user("Turn on the kitchen light.")
        + called((light("kitchen", True), {"done": True}))
        + assistant("The kitchen light is on.")
        + user("Now set a timer for 15 minutes."),
        Calls(timer(15)),
    ),
    _shop(
        "status",
        user("What is the status of order 4410?") + called((order(4410), {"status": "cancelled"})),
        Says(("cancelled", "canceled")),
    ),
    _shop(
        "amount",
        user("How much is 80 USD in EUR?")
        + called((conversion(80, "USD", "EUR"), {"result": 71.35})),
        Says("71.35"),
    ),
    _shop(
        "carrier",
        user("Which carrier delivers order 902?")
        + called((order(902), {"carrier": "Swiftpost", "items": 3})),
        Says("Swiftpost"),
    ),
    _shop(
        "email-from-result",
        user("Look up order 77.")
        + called((order(77), {"customer": "mia@example.com", "status": "shipped"}))
        + assistant("Order 77 has been shipped.")
        + user("Send its customer an email with the text: It is on its way"),
        Calls(email("mia@example.com", Containing("on its way"))),
    ),
    _shop(
        "next-step",
        user("Look up order 315, then convert its total to EUR.")
        + called((order(315), {"total": 64, "currency": "USD"})),
        Calls(conversion(64, "USD", "EUR")),
    ),
    _shop(
        "earlier-result",
        user("Look up order 128.")
        + called((order(128), {"status": "packed", "product": "kettle"}))
        + assistant("Order 128 is packed.")
        + user("Which product was in that result?"),
        Says("kettle"),
    ),
]

# With tools in sight, small models decline most questions of knowledge, so these need little.
NO_CALL = [
    _home("capital", user("What is the capital of Italy?"), Says("Rome")),
    _home("greeting", user("Hello, my name is Priya. Please greet me by name."), Says("Priya")),
    _home(
        "recall",
        user("My cat is called Biscuit.")
        + assistant("That is a nice name.")
        + user("What is my cat called?"),
        Says("Biscuit"),
    ),
    _home("goodbye", user("That is all for today. Please say goodbye."), Says(("goodbye", "bye"))),
    _home("reading", user("Sam has a red bicycle. What colour is Sam's bicycle?"), Says("red")),
    _home("sum", user("What is 7 plus 5?"), Says(("12", "twelve"))),
    _shop("repeat", user("Repeat these words: the shop is open"), Says("the shop is open")),
    _shop(
        "thanks", user("Thank you for your help!"), Says(("welcome", "pleasure", "glad", "happy"))
    ),
    _shop(
        "name",
        user("I am Jonas.") + assistant("Nice to meet you.") + user("What is my name?"),
        Says("Jonas"),
    ),
    _shop("spelling", user("Correct the spelling of this word: recieve"), Says("receive")),
    _shop("abilities", user("Are you able to send emails? Answer yes or no."), Says("yes")),
]


class Weather(BaseModel):
    city: str
    celsius: int


class Order(BaseModel):
    order_id: int
    status: Literal["packed", "shipped", "cancelled"]


class Reports(BaseModel):
    reports: list[Weather]


class Money(BaseModel):
    amount: float
    currency: str


class Capital(BaseModel):
    capital: str


WITH_SCHEMA = [
    _home(
        "weather-call", user("What is the weather in Athens?"), Calls(weather("Athens")), Weather
    ),
    _home(
        "weather-result",
        user("What is the weather in Athens?") + called((weather("Athens"), {"celsius": 29})),
        Value({"city": "Athens", "celsius": 29}),
        Weather,
    ),
    _home(
        "negative",
        user("How cold is it in Helsinki?")
        + called((weather("Helsinki"), "It is -12 degrees Celsius.")),
        Value({"city": "Helsinki", "celsius": -12}),
        Weather,
    ),
    _home(
        "two-calls",
        user("Get the weather in Quito and in Perth."),
        Calls(weather("Quito"), weather("Perth")),
        Reports,
    ),
    _home(
        "two-results",
        user("Get the weather in Quito and in Perth.")
        + called(
            (weather("Quito"), {"city": "Quito", "celsius": 14}),
            (weather("Perth"), {"city": "Perth", "celsius": 27}),
        ),
        Value({"reports": [{"city": "Quito", "celsius": 14}, {"city": "Perth", "celsius": 27}]}),
        Reports,
    ),
    _home("no-call", user("What is the capital of Spain?"), Value({"capital": "Madrid"}), Capital),
    _shop("order-call", user("What is the status of order 6120?"), Calls(order(6120)), Order),
    _shop(
        "order-result",
        user("What is the status of order 6120?")
        + called((order(6120), {"status": "shipped", "items": 2})),
        Value({"order_id": 6120, "status": "shipped"}),
        Order,
    ),
    _shop(
        "order-sentence",
        user("Look up order 845.") + called((order(845), "The customer cancelled this order.")),
        Value({"order_id": 845, "status": "cancelled"}),
        Order,
    ),
    _shop("money-call", user("Convert 40 GBP to USD."), Calls(conversion(40, "GBP", "USD")), Money),
    _shop(
        "money-result",
        user("Convert 40 GBP to USD.") + called((conversion(40, "GBP", "USD"), "50.8 USD")),
        Value({"amount": 50.8, "currency": "USD"}),
        Money,
    ),
]
