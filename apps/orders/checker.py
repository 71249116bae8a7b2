"""Check an order's code against the customer's message. It needs no corrected answer."""

import re

ITEMS = ["mug", "lamp", "chair", "towel", "kettle", "basket", "pillow", "clock"]
COLOURS = ["red", "blue", "green", "white", "black", "yellow"]
CITIES = ["Leeds", "Oslo", "Lyon", "Porto", "Turin", "Boston", "Dublin", "Perth"]
NUMBERS = {"two": 2, "three": 3, "four": 4, "five": 5, "six": 6, "seven": 7, "eight": 8, "nine": 9}
URGENT = ["It's urgent.", "We need them tomorrow.", "Please hurry!", "As fast as you can."]


def correct(prompt: str, response: str) -> float:
    """1 if the response is item/colour/count/city/delivery, and each part agrees with the message."""
    words = re.findall(r"\w+", prompt)
    counts = [str(NUMBERS[word]) for word in words if word in NUMBERS]
    delivery = "express" if prompt.endswith(tuple(URGENT)) else "post"
    match response.strip().split("/"):
        case [item, colour, count, city, way] if item in ITEMS and colour in COLOURS and city in CITIES:
            return float({f"{item}s", colour, city} <= set(words) and [count] == counts and way == delivery)
    return 0.0
