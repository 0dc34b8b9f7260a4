"""The words that carry a sentence's facts, by which answers in other words are compared."""

import re
from collections import Counter
from collections.abc import Collection, Sequence

from nbllm.evaluation.matching import SPACELESS

#: Words that begin with the same letters count as forms of one word.
STEM_LETTERS = 5
#: A right reply has every number of the expected one, and this share of its other key words.
NEEDED_SHARE = 0.6
#: A word that stands in more than this share of the exchanges names their subject, and is no fact.
SUBJECT_SHARE = 0.15
FEWEST_SUBJECT_MENTIONS = 5
WORD = re.compile(rf"\d+(?:[.,:]\d+)*|[{SPACELESS}]|[^\W\d_{SPACELESS}]+\d*")
_NUMBERS = "zero one two three four five six seven eight nine ten eleven twelve"
_DIGITS = {word: str(value) for value, word in enumerate(_NUMBERS.split())}
_FILLERS = """
    about according after all also and answer any are because been before being but called can could did does
    each every for from had has have her his how into its known may must name named not off only onto our out
    per she should some states such text than that the their them then there these they this those under until
    was were what when where which while who whom whose why will with within would yes you your
"""
_FILLER_WORDS = frozenset(_FILLERS.split())


def is_number(word: str) -> bool:
    return any(letter.isdecimal() for letter in word)


def key_words(text: str) -> set[str]:
    """Gives a text's numbers, and the stems of its words but for the short ones and English fillers."""
    found = set()
    for written in WORD.findall(text.casefold()):
        word = _DIGITS.get(written, written)
        if is_number(word):
            found.add(re.sub(r",(?=\d{3})", "", word))
        elif (len(word) > 2 or not word.isascii()) and word not in _FILLER_WORDS:
            found.add(word.removesuffix("s")[:STEM_LETTERS])
    return found


def subject_words(exchanges: Sequence[str]) -> set[str]:
    counts = Counter(word for text in exchanges for word in key_words(text) if not is_number(word))
    most = max(FEWEST_SUBJECT_MENTIONS - 1, SUBJECT_SHARE * len(exchanges))
    return {word for word, count in counts.items() if count > most}


def facts_in(question: str, answer: str, subject: Collection[str] = ()) -> set[str]:
    """Gives the key words that an answer adds to its question, and if possible to its subject too."""
    added = key_words(answer) - key_words(question)
    return added.difference(subject) or added


def has_facts(wanted: set[str], found: set[str]) -> bool:
    numbers = set(filter(is_number, wanted))
    if numbers:  # what stands beside a number is mostly its unit, or words that fit any other number too
        return numbers <= found
    return bool(wanted) and len(wanted & found) >= NEEDED_SHARE * len(wanted)
