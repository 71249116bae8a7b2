"""Find the answer in a response, and the answers that a target accepts."""

import ast
import contextlib
import json
import re
from collections.abc import Mapping
from typing import Any

REASONING_MARKERS = [
    *((f"<{tag}>", f"</{tag}>") for tag in ("think", "thinking", "thought", "reasoning", "seed:think")),
    ("[THINK]", "[/THINK]"),
    ("◁think▷", "◁/think▷"),
    ("<|begin_of_thought|>", "<|end_of_thought|>"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
    ("<|channel>thought", "<channel|>"),
    ("<|channel|>analysis<|message|>", "<|channel|>final<|message|>"),
]
"""What opens and closes a model's reasoning, over the model families."""

_FILLER = r"(?:be|is|it|equals?|to|the|answer|think|exactly|even|maybe|perhaps|possibly|could|might|else)"
NEGATION = rf"(?:\b(?:not|never|cannot|nor|neither)|n['\u2019]t|\\neq?|!=)(?: +{_FILLER}\b)*"
"""A pattern for the words that deny what follows them."""
ALTERNATIVE = rf"\b(?:or|either)(?:,? +{_FILLER}\b)*"
"""A pattern for the words that make what follows them one of several answers."""

_ANSWER_KEYS = ("ground_truth", "final_answer", "answer", "answers", "target", "value", "text")
_DELIMITERS = r"(?:[\s$*]|\\[()\[\],; ]|\\q?quad|\\text *\{|\})*"
_NEGATED = re.compile(rf"{NEGATION}{_DELIMITERS}$", re.IGNORECASE)
_JOINER = re.compile(rf"{_DELIMITERS}+[,;]?{_DELIMITERS}+(?:and|{ALTERNATIVE})?{_DELIMITERS}+(?:\w+ *= *)?")
_BRACE = re.compile(r"(\\(?:boxed|fbox) *\{)|\\.|[{}]")
_TAG = re.compile(r"<answer>((?:(?!</?answer>).)*+)(?:</answer>)?", re.DOTALL)
_MATH = re.compile(r"\$\$([^$]+)\$\$|(?<!\\)\$((?:\\.|[^$\\\n])+)\$(?!\d)|\\[(\[]((?s:.){1,500}?)\\[)\]]")
_HASHES = re.compile(r"(?!\d+[.)] +\w)[-\d$\\(]")  # a Markdown heading starts with #### too
_SENTENCE = re.compile(r"(?<![\\\w])[^\W\d]{2,}+ [^\W\d]{2}")
_STATEMENT = re.compile(r"\b(?:answers?|option|choice)\**(?: is\b| are\b|:)[:*\s]*", re.IGNORECASE)
_STATEMENT_END = re.compile(r"\.\**\s|\n|,? (?:because|since|which)\b")
_RETRACTION = re.compile(r"\W*(?:or|no|not|wait|actually|alternatively|maybe|perhaps)\b", re.IGNORECASE)

Span = tuple[int, int, str]
"""Where a marked answer starts and ends in a text, and what it holds."""


def after_reasoning(response: str, prompt: Any = "") -> str:
    """The part of a response that follows its reasoning. It is empty if the reasoning never ends."""
    ending = prompt.rstrip() if isinstance(prompt, str) else ""
    start = 0
    for opener, closer in REASONING_MARKERS:
        reasoning, closed, rest = response.rpartition(closer)
        if opener in rest or (not closed and ending.endswith(opener)):
            return ""
        start = max(start, len(reasoning) + len(closed))
    return response[start:]


def tagged_answer(text: str) -> str | None:
    """What the last `<answer>` holds. Its closing tag is missing when that was the stop string."""
    return _last_answer(text, [(*tag.span(), tag[1]) for tag in _TAG.finditer(text)])


def marked_answer(text: str) -> str | None:
    """The answer that a text points out with `\\boxed{}`, `####` or `<answer>`, unless that is a sentence."""
    tagged = tagged_answer(text)
    text = text if tagged is None else tagged
    if (boxed := _last_answer(text, _boxes(text))) is not None:
        return boxed
    _, hashes, rest = text.rpartition("####")
    line, _, below = rest.strip().partition("\n")
    if hashes and line and (not below or _HASHES.match(line)):
        return line
    return None if tagged and _SENTENCE.search(tagged) else tagged


def stated_answer(text: str) -> str | None:
    """The rest of the sentence after the last "the answer is". It is empty if the next one takes it back."""
    _, *statements = _STATEMENT.split(text)
    if not statements:
        return None
    statement = statements[-1]
    # A displayed formula may span lines.
    end = _STATEMENT_END.search(statement, formula.end() if (formula := _MATH.match(statement)) else 0)
    if not end:
        return statement
    return "" if _RETRACTION.match(statement, end.end()) else statement[: end.start()]


def last_formula(text: str) -> str | None:
    """What the last pair of math delimiters holds, unless a number follows it."""
    spans = [(*math.span(), math[1] or math[2] or math[3]) for math in _MATH.finditer(text)]
    if not spans or re.search(r"\d", text[spans[-1][1] :]):
        return None
    return _last_answer(text, spans)


def _last_answer(text: str, spans: list[Span]) -> str | None:
    """The last span, listed with those that only a comma, "and" or "or" parts from it. Empty if denied."""
    if not spans:
        return None
    start, _, last = spans[-1]
    answers = [last]
    for earlier_start, end, answer in reversed(spans[:-1]):
        if start - end > 50 or not _JOINER.fullmatch(text, end, start):
            break
        start = earlier_start
        answers.append(answer)
    if _NEGATED.search(text[max(start - 50, 0) : start]):
        return ""
    return ", ".join(dict.fromkeys(answer.strip() for answer in reversed(answers)))


def _boxes(text: str) -> list[Span]:
    """The outermost boxes. One that is cut off holds nothing."""
    boxes: list[Span] = []
    opened: list[re.Match[str]] = []
    for token in _BRACE.finditer(text):
        if token[1] or token[0] == "{":
            opened.append(token)
        elif token[0] == "}" and opened and (opener := opened.pop())[1]:
            while boxes and boxes[-1][0] > opener.start():
                boxes.pop()
            boxes.append((opener.start(), token.end(), text[opener.end() : token.start()]))
    return [(len(text), len(text), "")] if any(token[1] for token in opened) else boxes


def accepted_answers(target: Any) -> list[str]:
    """The answers in a target, of which any will do. Raises ValueError if there is none."""
    answers = [answer for answer in _unpack(target) if answer.strip()]
    if not answers:
        raise ValueError("the row has no answer to compare with. Add an `answer` column, or set answer_field")
    return answers


def decoded(text: str) -> Any:
    """The list or mapping that a table's cell holds as JSON or Python text. Any other text stays as it is."""
    text = text.strip(" \n")
    if re.match(r"""\[\s*(["'{]|[-\d.]+\s*\]|\])|\{\s*["']""", text):  # `[1, 2]` is an interval
        for decode in (json.loads, ast.literal_eval):
            with contextlib.suppress(ValueError, SyntaxError, TypeError):
                if isinstance(value := decode(text), list | dict):
                    return value
    return text


def _unpack(target: Any) -> list[str]:
    match target.tolist() if hasattr(target, "tolist") else target:
        case None:
            return []
        case bool(truth):
            return [str(truth), str(truth).lower()]
        case float(number) if number != number:  # pandas' empty cell
            return []
        case float(number):  # a spreadsheet shows 4.0 as 4, and 0.30000000000000004 as 0.3
            return [repr(number), f"{number:.15g}" if abs(number) < 1e15 else repr(number)]
        case {"role": "assistant", "content": content} | {"from": "gpt" | "assistant", "value": content}:
            return _unpack(content)
        case {"role": role} | {"from": role}:
            raise ValueError(f"the target is a message from '{role}', not an assistant's answer")
        case Mapping() as mapping:
            for key in _ANSWER_KEYS:
                if mapping.get(key) is not None:
                    return _unpack(mapping[key])
            raise ValueError(
                f"the target is a mapping with the keys {list(mapping)}, none of which names an answer. "
                "Point answer_field at one, as in `column.key`"
            )
        case list([*_, {"role": _} | {"from": _} as last_message]):
            return _unpack(last_message)
        case list(answers):  # a list within the list is one answer, such as an interval
            return [text for item in answers for text in _unpack(str(item) if type(item) is list else item)]
        case other:
            return [str(other)]
