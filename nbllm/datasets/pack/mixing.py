"""Adds other data to what trains, in the shares that --mix gives."""

import logging
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from nbllm.datasets.pack.corpus import Corpus
from nbllm.datasets.pack.splitting import is_among, split
from nbllm.datasets.pack.tokens import JoinedTokens, Tokens
from nbllm.dtypes import Array
from nbllm.errors import NbllmError

log = logging.getLogger(__name__)


class Mixable(Tokens, Protocol):
    name: str
    sequences: Array


Mix = Sequence[tuple[Corpus, float]]


def _note_left_out(sequences: Array, name: str) -> None:
    if count := len(np.unique(sequences["sample"])):
        log.warning("%s samples of %s are held out, so they are not mixed in.", f"{count:,}", name)


def without_scored(mix: Mix, scored: Corpus, sequences: Array, unscored: Array | None = None) -> Mix:
    """Leaves out every sample with the prompt or the text of one of these sequences.

    `unscored` is the rest of that corpus, if it was divided. Only this is mixed in of the same data.
    """
    parts = []
    for corpus, share in mix:
        if unscored is not None and corpus.digest == scored.digest:
            kept = unscored[np.isin(unscored["sample"], corpus.sequences["sample"])]
        else:
            is_scored = is_among(corpus, scored, sequences) & bool(len(sequences))
            _note_left_out(corpus.sequences[is_scored], corpus.name)
            kept = corpus.sequences[~is_scored]
        parts.append((corpus.with_sequences(kept), share))
    return parts


def apart_from_watched(mix: Mix, watch_corpus: Corpus, seed: int) -> tuple[Mix, Array]:
    """The mix and the sequences to watch. Data that is given for both is divided between them."""
    if all(corpus.digest != watch_corpus.digest for corpus, _ in mix):
        return without_scored(mix, watch_corpus, watch_corpus.sequences), watch_corpus.sequences
    unwatched, watched = split(watch_corpus, None, None, seed)
    if not len(watched):
        raise NbllmError(f"{watch_corpus.name} is one sample, so it cannot be both mixed in and watched.")
    log.info(
        "%s is also mixed in, so only %s of its tokens are watched, and those do not train.",
        watch_corpus.name,
        f"{watched['tokens'].sum():,}",
    )
    return without_scored(mix, watch_corpus, watched, unwatched), watched


def _unseen(corpus: Mixable, held_out: Array) -> Array:
    """Gives a corpus's sequences, without the samples that are held out."""
    sequences = corpus.sequences
    repeated = sequences[np.isin(sequences["fingerprint"], held_out["fingerprint"])]
    _note_left_out(repeated, corpus.name)
    return np.asarray(
        sequences[~np.isin(sequences["sample"], repeated["sample"]) & (sequences["targets"] > 0)]
    )


def _drawn(sequences: Array, tokens: int, seed: int) -> Array:
    """All of them as often as they fit, and then a random part. Only a document is cut to the count."""
    copies, rest = divmod(tokens, int(sequences["tokens"].sum()))
    shuffled = np.random.default_rng(seed).permutation(sequences)
    before = np.cumsum(shuffled["tokens"]) - shuffled["tokens"]
    part = shuffled[before < rest]
    if len(part) and part["targets"][-1] == part["tokens"][-1] - 1:
        part["tokens"][-1] = max(2, rest - before[len(part) - 1])
        part["targets"][-1] = part["tokens"][-1] - 1
    return np.concatenate([np.tile(sequences, copies), part])


def mixed(
    corpus: Corpus, training: Array, held_out: Array, others: Sequence[tuple[Mixable, float]], seed: int
) -> tuple[Tokens, Array]:
    """The tokens of all the corpora, and the sequences among them that train."""
    tokens = JoinedTokens([corpus, *(other for other, _ in others)])
    total = training["tokens"].sum() / (1 - sum(share for _, share in others))
    parts = [training]
    for (other, share), start in zip(others, tokens.starts[1:], strict=False):
        if not len(sequences := _unseen(other, held_out)):
            raise NbllmError(f"{other.name} has nothing to mix in that is not held out.")
        drawn = _drawn(sequences, max(1, round(share * total)), seed)
        drawn["start"] += start
        drawn["sample"] = parts[-1]["sample"][-1] + 1 + np.arange(len(drawn))
        parts.append(drawn)
        count = drawn["tokens"].sum()
        times = count / sequences["tokens"].sum()
        amount = f"That is {times:.0%} of it" if times < 1.05 else f"So it is repeated {times:.1f} times"
        log.info("Each epoch also trains on %s tokens of %s. %s.", f"{count:,}", other.name, amount)
    return tokens, np.concatenate(parts)
