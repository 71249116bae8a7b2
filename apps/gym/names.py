"""The reward for `needle_haystack`. Its own wants the bare name, which a small model hardly ever tries."""

import re


def first_is_right(prompt: str, response: str, target: str) -> float:
    """Only the first person whom the response names counts, so that naming everyone doesn't pay."""
    statements = prompt.splitlines()[0].strip().split(". ")
    people = {statement.split()[0] for statement in statements}
    named = [word for word in re.findall(r"[\w-]+", response) if word in people]
    return float(named[:1] == [target])
