"""Finds an expected number, phrase or formula in a reply that may say more."""

import json
import re
import threading
import unicodedata
from contextlib import suppress
from decimal import Decimal
from fractions import Fraction
from typing import Any

#: Thai, Lao, Japanese, Chinese and Korean may put no space between a word and what follows it.
SPACELESS = r"\u0e00-\u0eff\u3040-\u9fff\uac00-\ud7af"
_WORD_CHARACTER = rf"[^\W{SPACELESS}]"
_BOXED = re.compile(r"\\boxed\s*\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*)\}")
#: Each turns another way of writing a number into the one that `_NUMBER` reads.
_SPELLINGS = [
    (r"\{([,.])\}", r"\1"),
    (r"\\[,! ]|[\u00a0\u2009\u202f]", " "),
    (r"(?<=\d)(?=\\[dt]?frac|[¼-¾⅐-⅞])", " "),
    (r"\\[dt]?frac\s*(?:\{(-?[\d.]+)\}|(\d))\s*(?:\{([\d.]+)\}|(\d))", r"\1\2/\3\4"),
    (r"[¼-¾⅐-⅞]", lambda sign: unicodedata.normalize("NFKC", sign[0]).replace("⁄", "/")),
    (r"[−–－]", "-"),
    (r"\^\{(-?\d+)\}", r"^\1"),
    (r"(?<=\d) ?(?:[×x*·]|\\times|\\cdot) ?10\^", "e"),
    (r"(?<![\d)])\^-?\d+|(?:(?<=\bm)|(?<=\b[cdkm]m))[23]\b", ""),  # the power of a unit
    (r"\\?[$€£¥]", ""),
]
_NUMBER = re.compile(
    rf"""(?P<minus>(?<!{_WORD_CHARACTER})(?<!\))-)?(?:
        (?:(?P<whole>\d+)\ )?(?<![\d/])(?P<above>\d+)/(?P<below>0*[1-9]\d*)(?![\d/]|[.,]\d)
      | (?:
            (?P<grouped>[1-9]\d{{0,2}}(?:,\d\d)*(?:[,'’\ ]\d{{3}})+(?!\d)(?:\.\d+)?)(?!,\d)
          | (?P<european>
                [1-9]\d{{0,2}}(?:[.\ ]\d{{3}})+,\d+
              | [1-9]\d{{0,2}}(?:\.\d{{3}}){{2,}}(?!\d)
              | (?<!\d,)\d+,\d+(?![.,]?\d))
          | (?P<plain>\d+(?:\.\d+)? | (?<![\w.])\.\d+)
        )(?:(?P<operator>[eE^])(?P<exponent>[-+]?\d{{1,3}})(?!\d))?
    )""",
    re.VERBOSE,
)
#: Math-Verify stops a slow comparison with a signal, which only the main thread can get.
MATH_SECONDS = 5


def _exactly(digits: str) -> Fraction:
    return Fraction(Decimal(digits))  # int() refuses very many digits


def _magnitude(found: re.Match[str]) -> Fraction:
    if found["above"]:
        share = _exactly(found["above"]) / _exactly(found["below"])
        return share + _exactly(found["whole"]) if found["whole"] and share < 1 else share
    if found["european"]:
        value = _exactly(re.sub(r"[. ]", "", found["european"]).replace(",", "."))
    else:
        value = _exactly(re.sub(r"[,'’ ]", "", found["grouped"] or found["plain"]))
    if not (found["exponent"] and value):
        return value
    exponent = int(found["exponent"])
    return value**exponent if found["operator"] == "^" else value * Fraction(10) ** exponent


def last_number(text: str) -> Fraction | None:
    """Gives the last number in a text, or in its last \\boxed{} if it has one."""
    text = [text, *_BOXED.findall(text)][-1]
    for pattern, replacement in _SPELLINGS:
        text = re.sub(pattern, replacement, text)  # type: ignore[call-overload]
    numbers = list(_NUMBER.finditer(text))
    if not numbers:
        return None
    magnitude = _magnitude(numbers[-1])
    return -magnitude if numbers[-1]["minus"] else magnitude


def has_number(expected: str, reply: str) -> bool:
    wanted = last_number(expected)
    return wanted is not None and wanted == last_number(reply)


def has_phrase(expected: str, reply: str) -> bool:
    """The phrase must not be a part of a longer word or number. A unit may follow a number."""
    before = rf"(?<!{_WORD_CHARACTER})" if re.match(_WORD_CHARACTER, expected) else ""
    after = rf"(?!{_WORD_CHARACTER})" if re.match(_WORD_CHARACTER, expected[-1:]) else ""
    if expected[:1].isdecimal():
        before += rf"(?<!\d[.,])(?<!(?<!{_WORD_CHARACTER})[-−])"
    if expected[-1:].isdecimal():
        after = r"(?![.,]?\d)"
    return bool(expected and re.search(before + re.escape(expected) + after, reply))


def _math_seconds() -> int | None:
    return MATH_SECONDS if threading.current_thread() is threading.main_thread() else None


def formula_in(text: str) -> list[Any]:
    """Gives Math-Verify's readings of a text's final answer. A data set's bare LaTeX needs its dollars."""
    from math_verify import parse

    is_bare = not re.search(r"\$|\\boxed|\\[(\[]|\n|(?<![\\\w{])[^\W\d]{3}", text)
    return list(parse(f"${text}$" if is_bare else text, parsing_timeout=_math_seconds()))


def has_formula(expected: str, reply: str) -> bool:
    from math_verify import verify

    return bool(verify(formula_in(expected), formula_in(reply), timeout_seconds=_math_seconds()))


def alternatives_in(expected: str) -> list[str]:
    """A JSON list of texts or numbers stands for any of them. So does SQuAD's object around such a list."""
    with suppress(ValueError, RecursionError):
        value = json.loads(expected)
        items = value.get("text") if isinstance(value, dict) else value
        if isinstance(items, list) and items and all(isinstance(x, str | int | float) for x in items):
            return [x.strip() if isinstance(x, str) else json.dumps(x) for x in items]
    return [expected]
