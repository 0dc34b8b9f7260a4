"""Tokenizes a text of any length in pieces, with the same tokens as in one piece."""

import itertools
import re
from collections.abc import Iterable, Iterator

import numpy as np

from nbllm.dtypes import Array
from nbllm.errors import NbllmError
from nbllm.text.tokenizer import Tokenizer

PIECE = 2**15
#: The most characters in a word. Tokenizing takes about a hundred bytes for each.
LONGEST_WORD = 2**20
#: A text with more characters for each token that is allowed is unlikely to fit.
_USUAL_TOKEN = 8
#: The text on each side of a cut that could bear on it. It is longer than any token.
MARGIN = 512
#: Enough pieces at a time for the tokenizer's threads.
_GROUP = 16
_WORD_END = re.compile(r"(?<=[^\W\d_])\W|(?<=\S)\s")


def _is_clean_cut(tokenizer: Tokenizer, text: str, at: int, parse_special: bool) -> bool:
    """Asks the tokenizer itself, so that no pre-tokenizer or special token can be overlooked."""
    before = text[max(0, at - MARGIN) : at]
    after = text[at : at + MARGIN]
    whole, *halves = tokenizer.encode_continuations([before + after, before, after], parse_special)
    return np.array_equal(whole, np.concatenate(halves))


def _pieces(tokenizer: Tokenizer, chunks: Iterable[str], parse_special: bool, name: str) -> Iterator[str]:
    text = ""
    searched = PIECE
    for chunk in chunks:
        text += chunk
        start = 0
        while searched + 2 * MARGIN <= len(text):
            ends = itertools.islice(_WORD_END.finditer(text, searched, searched + MARGIN), 4)
            cuts = (end.start() for end in ends if _is_clean_cut(tokenizer, text, end.start(), parse_special))
            if cut := next(cuts, None):
                yield text[start:cut]
                start = cut
                searched = cut + PIECE
                continue
            searched += MARGIN
            if searched - start > LONGEST_WORD:
                raise NbllmError(f"{name} runs for over {LONGEST_WORD:,} characters with no end of a word.")
        text = text[start:]
        searched -= start
    yield text


def encode_in_pieces(
    tokenizer: Tokenizer, chunks: Iterable[str], parse_special: bool, name: str
) -> Iterator[Array]:
    pieces = _pieces(tokenizer, chunks, parse_special, name)
    yield tokenizer.encode(next(pieces), parse_special)
    while group := list(itertools.islice(pieces, _GROUP)):
        yield from tokenizer.encode_continuations(group, parse_special)


def is_far_too_long(tokenizer: Tokenizer, text: str, limit: int, parse_special: bool) -> bool:
    """Tells whether a text is sure to have over `limit` tokens, by tokenizing little more than that."""
    if len(text) <= _USUAL_TOKEN * limit:
        return False
    if len(text) > limit * tokenizer.longest_token:
        return True
    counts = itertools.accumulate(map(len, encode_in_pieces(tokenizer, [text], parse_special, "A text")))
    return any(count > limit for count in counts)
