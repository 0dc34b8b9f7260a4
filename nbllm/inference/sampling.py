"""Chooses a token from logits, in llama.cpp's order: penalties, top-k, top-p, min-p, temperature."""

import math
from collections.abc import Collection, Sequence
from typing import Protocol

import numpy as np

from nbllm.dtypes import Array
from nbllm.settings import GenerateSettings
from nbllm.text.tokenizer import Tokenizer


def _softmax(logits: Array) -> Array:
    weights = np.exp(logits - logits.max())
    return np.asarray(weights / weights.sum())


class Chooser(Protocol):
    def choose(self, logits: Array, earlier: Sequence[int]) -> int: ...


class PolicySampler:
    """Draws from the model's whole distribution, as a policy gradient assumes. So it needs no sorting."""

    def __init__(self, seed: Sequence[int], banned: Collection[int]) -> None:
        self._random = np.random.default_rng(seed)
        self._banned = list(banned)

    def choose(self, logits: Array, earlier: Sequence[int]) -> int:
        weights = np.exp(logits - logits.max())
        weights[self._banned] = 0
        sums = np.cumsum(weights, dtype=np.float64)
        return int(np.searchsorted(sums, (1 - self._random.random()) * sums[-1]))


class Sampler:
    def __init__(self, settings: GenerateSettings, banned: Collection[int] = (), stream: int = 0) -> None:
        """Samplers with the same seed and different streams draw independently."""
        self._settings = settings
        self._banned = list(banned)
        self._random = np.random.default_rng(None if settings.seed == -1 else [settings.seed, stream])

    def _penalized(self, logits: Array, earlier: Sequence[int]) -> Array:
        settings = self._settings
        logits = logits.astype(np.float64)
        first = 0 if settings.repeat_last_n == -1 else max(0, len(earlier) - settings.repeat_last_n)
        seen, counts = np.unique(np.array(earlier[first:], int), return_counts=True)
        logits[seen] *= np.where(logits[seen] > 0, 1 / settings.repeat_penalty, settings.repeat_penalty)
        logits[seen] -= counts * settings.frequency_penalty + settings.presence_penalty
        logits[self._banned] = -np.inf
        return logits

    def distribution(self, logits: Array, earlier: Sequence[int]) -> tuple[Array, Array]:
        """The tokens that may be chosen, the likeliest first, and their probabilities."""
        settings = self._settings
        logits = self._penalized(logits, earlier)
        if settings.temperature == 0:
            return np.array([logits.argmax()]), np.ones(1)
        count = min(settings.top_k or len(logits), len(logits))
        tokens = np.sort(np.argpartition(-logits, count - 1)[:count])
        tokens = tokens[np.argsort(-logits[tokens], kind="stable")]
        shares = _softmax(logits[tokens])
        kept = (np.cumsum(shares) - shares < settings.top_p) & (shares >= settings.min_p * shares[0])
        tokens = tokens[: max(1, kept.sum())]
        with np.errstate(over="ignore"):  # a tiny temperature rightly gives −∞
            return tokens, _softmax((logits[tokens] - logits[tokens[0]]) / settings.temperature)

    def choose(self, logits: Array, earlier: Sequence[int]) -> int:
        tokens, shares = self.distribution(logits, earlier)
        return int(self._random.choice(tokens, p=shares))


class Recorder:
    """Lets a sampler choose, and notes the model's own cross-entropy of each choice."""

    def __init__(self, sampler: Chooser) -> None:
        self._sampler = sampler
        self.losses: list[float] = []

    def choose(self, logits: Array, earlier: Sequence[int]) -> int:
        token = self._sampler.choose(logits, earlier)
        shifted = logits - logits.max()
        self.losses.append(float(np.log(np.exp(shifted).sum()) - shifted[token]))
        return token

    def confidence(self, start: int = 0, stop: int | None = None) -> float | None:
        """Gives the probability of those of the reply's tokens, or None if none were noted."""
        losses = self.losses[start:stop]
        return math.exp(-math.fsum(losses)) if losses else None


def greedy_sampler(tokenizer: Tokenizer) -> Sampler:
    return Sampler(GenerateSettings(temperature=0), tokenizer.suppressed_ids)


def samplers_for(settings: GenerateSettings, count: int, tokenizer: Tokenizer) -> list[Sampler]:
    banned = tokenizer.suppressed_ids | (tokenizer.end_ids if settings.ignore_eos else set())
    return [Sampler(settings, banned, stream) for stream in range(count)]
