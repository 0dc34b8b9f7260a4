"""Runs of tokens that windows can be cut from. A token that is only context is stored as ~token."""

import bisect
import itertools
from collections.abc import Sequence
from typing import Protocol

from nbllm.dtypes import Array


class Tokens(Protocol):
    def __len__(self) -> int: ...

    def read(self, start: int, count: int) -> Array: ...


class HeldTokens:
    def __init__(self, tokens: Array) -> None:
        self._tokens = tokens

    def __len__(self) -> int:
        return len(self._tokens)

    def read(self, start: int, count: int) -> Array:
        return self._tokens[start : start + count]


class JoinedTokens:
    """Several runs of tokens, end to end. No read may cross from one part to the next."""

    def __init__(self, parts: Sequence[Tokens]) -> None:
        self._parts = parts
        self.starts = [0, *itertools.accumulate(map(len, parts))]

    def __len__(self) -> int:
        return self.starts[-1]

    def read(self, start: int, count: int) -> Array:
        at = bisect.bisect(self.starts, start) - 1
        return self._parts[at].read(start - self.starts[at], count)
