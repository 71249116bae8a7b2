"""Invented rows: bare sums that show how the tool is called, and stories that come with only an answer."""

import random
from collections.abc import Iterator
from typing import Any

from agents.models.chatcmpl_converter import Converter

from .agent import calculator, evaluate

SUMS = {
    "+": ["What is {a} plus {b}?", "Add {a} and {b}."],
    "-": ["What is {a} minus {b}?", "Take {b} away from {a}."],
    "*": ["What is {a} times {b}?", "Multiply {a} by {b}."],
    "/": ["What is {a} divided by {b}?", "Split {a} into {b} equal parts."],
}
STORIES = {
    "+": [
        "{name} has {a} {things} and finds {b} more. How many now?",
        "{name} sold {a} {things} on Monday and {b} on Friday. How many in all?",
    ],
    "-": [
        "{name} has {a} {things} and loses {b}. How many are left?",
        "{name} needs {a} {things} and has {b}. How many are missing?",
    ],
    "*": [
        "{name} fills {a} boxes with {b} {things} each. How many {things} is that?",
        "{name} makes {a} {things} a day for {b} days. How many is that?",
    ],
    "/": [
        "{name} shares {a} {things} among {b} friends. How many does each get?",
        "{name} packs {a} {things} in bags of {b}. How many bags?",
    ],
}
NAMES = ["Ann", "Ben", "Eva", "Joe", "Kim", "Max"]
THINGS = ["pens", "cards", "cakes", "beads", "toys", "coins"]


def draw(forms: dict[str, list[str]], count: int) -> Iterator[tuple[str, str]]:
    """Yield questions, each with the expression that answers it. The numbers give no hint of the sign."""
    rng = random.Random(0)
    for _ in range(count):
        sign, b = rng.choice(list(forms)), rng.randint(3, 19)
        a, name, things = b * rng.randint(4, 40), rng.choice(NAMES), rng.choice(THINGS)
        yield rng.choice(forms[sign]).format(a=a, b=b, name=name, things=things), f"{a} {sign} {b}"


def demonstrations() -> Iterator[dict[str, Any]]:
    for question, expression in draw(SUMS, 200):
        call = {"name": calculator.name, "arguments": {"expression": expression}}
        messages = [
            {"role": "user", "content": question},
            {"role": "assistant", "tool_calls": [{"type": "function", "function": call}]},
            {"role": "tool", "content": evaluate(expression)},
            {"role": "assistant", "content": evaluate(expression)},
        ]
        yield {"messages": messages, "tools": [Converter.tool_to_openai(calculator)]}


def stories() -> Iterator[dict[str, str]]:
    for question, expression in draw(STORIES, 1000):
        yield {"question": question, "answer": evaluate(expression)}
