"""Bring the ways to write mathematics, in LaTeX, Unicode, Markdown or plain text, to one spelling."""

import re
import unicodedata
from collections.abc import Callable

MAX_LENGTH = 500
"""The most characters in an answer. It bounds the work that a response can cause."""

_COMMANDS = {"\xd7": "times", "·": "cdot", "⋅": "cdot", "÷": "div", "±": "pm", "√": "sqrt", "π": "pi"}
_COMMANDS |= {"≤": "le", "≥": "ge", "≠": "ne", "≈": "approx", "∈": "in", "\u222a": "cup", "∅": "emptyset"}
_COMMANDS |= {"∞": "infty"}
_UNICODE = str.maketrans(
    {"\u2212": "-", "\u2013": "-", "。": "."} | {sign: f"\\{name} " for sign, name in _COMMANDS.items()}
)


def _plain(match: re.Match[str]) -> str:
    return unicodedata.normalize("NFKC", match[0]).replace("\u2044", "/").replace("\u2212", "-")


_SPELLINGS: list[tuple[str, str | Callable[[re.Match[str]], str]]] = [
    # Digits and their separators.
    (r"(?<=\d)(?<!\b0)(?:\{,\}|,\\! ?|\\,|[\xa0\u2009\u202f'])(?=\d{3}(?!\d))", ""),
    (r"(?<=\d)\{,\}(?=\d)", "."),
    (r"[⁰¹²³⁴-⁹⁻]+", lambda match: f"^{{{_plain(match)}}}"),
    (r"[₀-₉]+", lambda match: f"_{{{_plain(match)}}}"),
    (r"[¼-¾⅐-⅞]", lambda match: f" {_plain(match)}"),
    (r"[\uff01-\uff5e℃℉]", _plain),
    # Markup that means nothing. A tie (~) is left where text begins, as only there is a letter a unit.
    (r"(?<=[\w)])\*\*(?=[\w(]|-\d)| \*\* ", "^"),
    (r"<\|\w+\|>|</?[a-z]{1,9}>|\*\*|`", " "),
    (r"\\(?:left|right|[bB]igg?[lr]?|displaystyle|boxed|rm)(?![a-zA-Z])\.?", ""),
    (r"\\(?:math(?:bf|it)|boldsymbol) ?\{([^{}]*)\}|\\mathrm ?\{ *([dei]) *\}", r" \1\2"),
    (r"\\(?:text[a-z]*|mathrm|mbox) ?\{ *((?:[^{}]|\{[^{}]*\})*)\}", r"~\1 "),
    (r"(\\\\)|\\[()\[\]!]|\\?\$|\\(?=%)", r"\1"),
    (r"(\\\\)|\\[,;: ]|\\q?quad", r"\1 "),
    # Synonyms.
    (r"\\[dtc]frac", r"\\frac"),
    (
        r"\\frac ?(\d|\{[^{}]*\}) ?(\d|\{[^{}]*\})",
        lambda m: rf"\frac{{{m[1].strip('{}')}}}{{{m[2].strip('{}')}}}",
    ),
    (r"\^ ?(?:\\circ|\{ ?\\circ ?\})|\\degree", "°"),
    (r"<=|\\leq(?:slant)?", r"\\le "),
    (r"(?<![-=>])>=|\\geq(?:slant)?", r"\\ge "),
    (r"\\lt(?![a-z])", "<"),
    (r"\\gt(?![a-z])", ">"),
    (r" != |\\neq", r" \\ne "),
    (r"\\varnothing|\\\{ *\\\}", r"\\emptyset"),
    (r"(?<![\\a-zA-Z])(?i:infinity|inf)\b", r"\\infty"),
    (r"(?<![\\a-zA-Z])(?=(?:pi|sqrt|sin|cos|tan|log|ln|exp)(?![a-zA-Z]))", r"\\"),
    (r"(\\(?:sin|cos|tan|cot|sec|csc)(?:\^\{?\d\}?)? ?[({]?)([\d.]+) ?°", r"\1\\frac{\2\\pi}{180}"),
    (r"\\mu ?~", "~μ"),
    (r"(?<=\d)[ ~]+(?:\\Omega|Ω)", "~ohm"),
    (r"\s*~[\s~]*", "~"),
    (r"\s+", " "),
]
_COMPILED = [(re.compile(pattern), replacement) for pattern, replacement in _SPELLINGS]
_OPENER, _CLOSER = r"[(\[{]|\\langle|\\begin", r"[)\]}]|\\rangle|\\end"


def normalize(text: str) -> str:
    """Respell a text, and drop the math delimiters and the punctuation around it."""
    text = text.translate(_UNICODE)
    for pattern, replacement in _COMPILED:
        text = pattern.sub(replacement, text)
    return trim(re.sub(r"(?<!\.)\.$", "", trim(text)))


def trim(text: str) -> str:
    """Drop the spaces, ties and emphasis around a text."""
    return text.strip(" ~*")


def squeeze(text: str) -> str:
    """Drop the spaces and braces that change nothing, so that two texts can be compared as they are."""
    text = re.sub(r"(?<!\d)[ ~]|[ ~](?!\d)", "", text)
    return re.sub(r"(?<=[_^])\{(\w)\}(?!\d)", r"\1", text)


def split(text: str, separator: str) -> list[str]:
    """Split a text where a pattern matches outside all brackets."""
    parts, start, depth = [], 0, 0
    for token in re.finditer(f"({_OPENER})|({_CLOSER})|{separator}", text):
        if token[1] or token[2]:
            depth += 1 if token[1] else -1
        elif depth == 0:
            parts.append(text[start : token.start()])
            start = token.end()
    return [trim(part) for part in (*parts, text[start:])]


def depths(text: str) -> list[int]:
    """How many brackets are open at first, and after each of a text's brackets."""
    counts = [0]
    for token in re.finditer(f"({_OPENER})|{_CLOSER}", text):
        counts.append(counts[-1] + (1 if token[1] else -1))
    return counts


def unwrap(text: str) -> tuple[str, str]:
    """The brackets around the whole of a text, such as `(]`, and what they hold."""
    match = re.fullmatch(r"([(\[]|\\?\{|\\langle)(.*?)([)\]]|\\?\}|\\rangle)", text)
    if match and min(depths(match[2])) == 0:
        return (match[1] + match[3]).replace("\\", ""), trim(match[2])
    return "", text
