"""Compare two formulas with Math-Verify, guarded against the ways in which it accepts a wrong one.

It never searches a text for an answer here, or falls back to a part of one. Nor does it see units, lists or
assignments, which it would drop or confuse. Its arithmetic rounds, so exact arithmetic has to agree with it.
"""

import functools
import re
import threading
from fractions import Fraction
from typing import Any

import sympy
from latex2sympy2_extended.latex2sympy2 import ConversionConfig, NormalizationConfig, latex2sympy
from math_verify import verify
from math_verify.errors import TimeoutException
from math_verify.utils import timeout
from sympy.core.function import AppliedUndef

from forge.data.rewards.math_notation import depths
from forge.data.rewards.math_numbers import is_rounded
from forge.util.logging import get_logger

logger = get_logger(__name__)

_SECONDS = 5
_MAX_DEPTH, _MAX_BARS = 8, 12  # nested brackets and absolute values are what the parser is slow at
_MAX_DIGITS = 50_000
_FAST_GROWING = (sympy.exp, sympy.sinh, sympy.cosh, sympy.factorial, sympy.binomial, sympy.gamma)
# The parser would drop a part of these, or compute without a bound. They only match letter for letter.
_MISREAD = re.compile(
    r"""['"%]|dots|\.\.\.|\d ?_|[\d.][ ~]+\d|:\d\d|:.*:|\d[eE][-+]?\d{4}|\^\{?T"""
    r"|\\(?:approx|in\b|sum|prod|int|lim|det|gcd|lcm|operatorname|[a-z]*arrow)|vmatrix"
)
_REWRITES = [
    (r"~", " "),
    (r"(?<=\\log)_(\d+)", r"_{\1}"),
    (r"\\sqrt ?(\d+(?:\.\d+)?|\((?:[^()]|\([^()]*\))*\))", r"\\sqrt{\1}"),
    (r"\^ ?(-?\d+(?:\.\d+)?|\((?:[^()]|\([^()]*\))*\))", r"^{\1}"),
    (r"(?<![\d_.])(\d+) ?(\\frac\{\d+\}\{\d+\})", r"(\1+\2)"),
    (r"((?<![\d_])\d+|\)) ?(?=\(|\\binom)", r"\1 \\cdot "),  # it takes 2(3) for the mixed number 2 + 3
    (r"\\([gG]amma)(?! ?\()", r"\\variable{\1}"),  # it takes \gamma + 1 for the gamma function of 1
    (r"°", ""),
]


def same_formula(answer: str, target: str) -> bool:
    """Whether two normalised expressions, equations or inequalities are equivalent."""
    # The time limit is an alarm signal, which only the main thread can set.
    seconds = _SECONDS if threading.current_thread() is threading.main_thread() else None
    try:
        return timeout(seconds)(lambda: _same(_parse(answer), _parse(target), seconds))()
    except TimeoutException:
        logger.warning(
            "Comparing %r with %r took over %d s, so it counts as wrong.", answer, target, _SECONDS
        )
    except Exception as error:  # the parser raises plain Exceptions, and SymPy almost any kind
        logger.debug("%r can't be compared with %r: %r", answer, target, error)
    return False


@functools.lru_cache(maxsize=1024)
def _parse(text: str) -> Any:
    """Parse the whole of a text, with exact decimals and without computing anything."""
    for pattern, replacement in _REWRITES:
        text = re.sub(pattern, replacement, text)
    if _MISREAD.search(text) or max(depths(text)) > _MAX_DEPTH or text.count("|") > _MAX_BARS:
        raise ValueError("the parser would misread it")
    with sympy.evaluate(False):
        formula = latex2sympy(
            text,
            is_real=True,
            normalization_config=NormalizationConfig(malformed_operators=True, boxed="none"),
            conversion_config=ConversionConfig(lowercase_symbols=False),
        )
        exact = {decimal: sympy.Rational(str(decimal)) for decimal in formula.atoms(sympy.Float)}
        calls = {call: sympy.Symbol(str(call), real=True) for call in formula.atoms(AppliedUndef)}
        imaginary = {sympy.Symbol("i", real=True): sympy.I, sympy.I: sympy.Symbol("I", real=True)}
        return formula.xreplace(exact | calls | imaginary)


def _same(answer: Any, target: Any, seconds: int | None) -> bool:
    if isinstance(answer, sympy.Expr) and isinstance(target, sympy.Expr):
        return _same_value(answer, target, seconds)
    given, expected = _comparisons(answer), _comparisons(target)
    return len(given) == len(expected) and all(
        any(_same_comparison(a, b) for a in one)
        for one, other in [(given, expected), (expected, given)]
        for b in other
    )


def _same_value(answer: Any, target: Any, seconds: int | None) -> bool:
    point = _test_point(answer, target)
    if any(formula.has(sympy.oo, -sympy.oo) for formula in (answer, target)):
        return answer.doit() == target.doit() and answer.doit().is_infinite is True
    if not point and (_is_decimal_of(answer, target) or _is_decimal_of(target, answer)):
        return True
    # The first test is cheap. The second, on exact terms, also tells 2^1000 + 1 from 2^1000.
    if _is_nonzero(sympy.Add(answer, -target, evaluate=False), point):
        return False
    answer, target = answer.doit(), target.doit()
    if answer.has(sympy.nan, sympy.zoo) or _is_nonzero(answer - target, point):
        return False
    return verify(target, answer, timeout_seconds=seconds)


def _comparisons(formula: Any) -> list[tuple[str, Any]]:
    """A relation, or a chain of them, as operators with what each compares with zero."""
    relations = formula.args if isinstance(formula, sympy.And) else [formula]
    facing_left = [r.reversed if r.rel_op in (">", ">=") else r for r in relations]
    return [
        (r.rel_op, sympy.Add(r.lhs, sympy.Mul(-1, r.rhs, evaluate=False), evaluate=False))
        for r in facing_left
    ]


def _same_comparison(a: tuple[str, Any], b: tuple[str, Any]) -> bool:
    """Whether one comparison is a multiple of the other. Math-Verify would equate all that it can't solve."""
    (operator, left), (other_operator, right) = a, b
    if operator != other_operator or not (point := _test_point(left, right)):
        return False
    elsewhere = {symbol: value**2 / 3 for symbol, value in point.items()}
    here, there = (left.evalf(30, subs=at) / right.evalf(30, subs=at) for at in (point, elsewhere))
    if not abs(here - there) < abs(here) * 1e-20:
        return False
    ratio = sympy.simplify(left.doit() / right.doit())
    return bool(ratio.is_number and (ratio.is_nonzero if operator in ("==", "!=") else ratio.is_positive))


def _test_point(*formulas: Any) -> dict[Any, Any]:
    """A value for each variable. Raises OverflowError if a formula is too large to compute there."""
    symbols = sorted(set().union(*(formula.free_symbols for formula in formulas)), key=str)
    point = {symbol: sympy.Rational(137 + 41 * index, 101) for index, symbol in enumerate(symbols)}
    for formula in formulas:
        _count_digits(formula, point)
    return point


def _count_digits(formula: Any, point: dict[Any, Any]) -> Any:
    """About how many digits a formula's exact value needs. Its parts are checked before any is computed."""
    digits = sum(_count_digits(part, point) for part in formula.args) or len(str(formula))
    exponents = (
        formula.args if isinstance(formula, _FAST_GROWING) else formula.args[1:] if formula.is_Pow else ()
    )
    digits *= max([1, *(abs(exponent.evalf(5, subs=point)) for exponent in exponents)])
    if digits > _MAX_DIGITS:
        raise OverflowError("too large a power or factorial")
    return digits


def _is_nonzero(difference: Any, point: dict[Any, Any]) -> bool:
    """Whether a difference is certainly not zero, however small it is."""
    try:
        return difference.evalf(5, subs=point, strict=True) != 0
    except sympy.PrecisionExhausted:
        return False


def _is_decimal_of(decimal: Any, exact: Any) -> bool:
    if not decimal.is_Rational or not (value := exact.evalf(80)).is_Float:
        return False
    return is_rounded(Fraction(decimal.p, decimal.q), Fraction(str(value)))
