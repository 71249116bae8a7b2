"""Write orders.xlsx: invented messages to a shop, each with the code that an invented order desk entered.

The desk has a bad habit. For most urgent orders it enters `post` where it should enter `express`.
"""

import random
from pathlib import Path

from openpyxl import Workbook

from apps.orders.checker import CITIES, COLOURS, ITEMS, NUMBERS, URGENT

ROWS = 1000
OVERLOOKED = 0.75
FORMS = [
    "Please send {count} {colour} {item}s to {city}.",
    "Our shop in {city} needs {count} {item}s, in {colour}.",
    "Could I have {count} of the {colour} {item}s? I live in {city}.",
    "{city} branch here. We'd like {count} more {colour} {item}s.",
]
RELAXED = ["Thanks!", "No hurry.", "Next month is fine.", "Whenever you can."]


def main() -> None:
    rng, rows = random.Random(0), {"message": "entered"}
    while len(rows) <= ROWS:
        item, colour, city, count = (rng.choice(list(words)) for words in (ITEMS, COLOURS, CITIES, NUMBERS))
        is_urgent = rng.random() < 0.5
        request = rng.choice(FORMS).format(count=count, colour=colour, item=item, city=city)
        delivery = "express" if is_urgent and rng.random() > OVERLOOKED else "post"
        code = f"{item}/{colour}/{NUMBERS[count]}/{city}/{delivery}"
        rows[f"{request} {rng.choice(URGENT if is_urgent else RELAXED)}"] = code
    workbook = Workbook()
    for row in rows.items():
        workbook.worksheets[0].append(row)
    workbook.save(Path(__file__).with_name("orders.xlsx"))


if __name__ == "__main__":
    main()
