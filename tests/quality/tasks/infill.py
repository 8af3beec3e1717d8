"""Gaps in Python code. In each, «one right filling» marks the gap."""

import re

from tests.quality.judging import Fills, Task


def _task(name, code, check):
    return Task(name, [], Fills(*re.split("[«»]", code), check))


TASKS = [
    _task(
        "expression",
        "def add(a, b):\n    return« a + b»\n\n\ndef subtract(a, b):\n    return a - b\n",
        "add(2, 3) == 5",
    ),
    _task(
        "loop-body",
        "def total(numbers):\n    result = 0\n    for number in numbers:\n«        result += number\n»    return result\n",
        "total([1, 2, 4]) == 7",
    ),
    _task(
        "condition",
        "def is_even(number):\n    if« number % 2 == 0»:\n        return True\n    return False\n",
        "is_even(4) and not is_even(7)",
    ),
    _task(
        "import",
        "import« math»\n\n\ndef circle_area(radius):\n    return math.pi * radius**2\n",
        "3.14 < circle_area(1) < 3.15",
    ),
    _task(
        "parameters", "def area(«width, height»):\n    return width * height\n", "area(3, 4) == 12"
    ),
    _task(
        "attribute",
        "class Point:\n    def __init__(self, x, y):\n        self.x = x\n        «self.y = y»\n\n    def pair(self):\n        return self.x, self.y\n",
        "Point(1, 2).pair() == (1, 2)",
    ),
    _task(
        "list-items",
        'DAYS = ["Monday", "Tuesday",« "Wednesday"», "Thursday", "Friday"]\n',
        "DAYS[2:] == ['Wednesday', 'Thursday', 'Friday']",
    ),
    _task(
        "base-case",
        "def factorial(n):\n    if n == 0:\n        return« 1»\n    return n * factorial(n - 1)\n",
        "factorial(4) == 24",
    ),
    _task(
        "initial-value",
        "def count_words(words):\n    counts =« {}»\n    for word in words:\n        counts[word] = counts.get(word, 0) + 1\n    return counts\n",
        "count_words('aba') == {'a': 2, 'b': 1}",
    ),
    _task(
        "whole-lines",
        "def larger(a, b):\n«    if a > b:\n        return a\n»    return b\n",
        "larger(5, 2) == larger(2, 5) == 5",
    ),
    _task(
        "argument",
        "def average(numbers):\n    return sum(numbers) / len(«numbers»)\n\n\nprint(average([1, 2, 3]))\n",
        "average([2, 6]) == 4",
    ),
    _task(
        "function-body",
        'def square(x):\n    """Return x squared."""\n    «return x * x»\n\n\ndef cube(x):\n    """Return x cubed."""\n    return x * x * x\n',
        "square(5) == 25",
    ),
]
