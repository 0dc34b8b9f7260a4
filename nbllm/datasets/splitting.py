"""Divides data into the part that a job learns from and the part that it holds out."""

import hashlib
import logging

import numpy as np

from nbllm.datasets.corpus import Corpus
from nbllm.dtypes import Array
from nbllm.errors import NbllmError

log = logging.getLogger(__name__)

#: One to read and one to predict.
LEAST_TOKENS = 2


def require_targets(*corpora: Corpus | None) -> None:
    for each in filter(None, corpora):
        if not each.sequences["targets"].any():
            raise NbllmError(f"{each.name} has only 1 of the {LEAST_TOKENS} tokens that are needed.")


def split(corpus: Corpus, val_corpus: Corpus | None, share: float, seed: int) -> tuple[Array, Array]:
    """The sequences of each part. Those that are held out are `val_corpus`'s, if there is one."""
    if val_corpus:
        training, held_out = corpus.sequences, val_corpus.sequences
    elif corpus.is_one_text:
        training, held_out = _split_text(corpus, share)
    else:
        training, held_out = _split_groups(
            corpus.sequences, corpus.sequences["sample"], share, seed, "sample"
        )
    _warn_of_overlap(training, held_out)
    return training, held_out


def _prompt_keys(corpus: Corpus) -> Array:
    """For each sequence, a number that stands for its tokens before the first target."""
    keys = []
    for start, count in corpus.sequences[["start", "tokens"]].tolist():
        marked = corpus.read(start, count)
        prompt = marked[: (marked >= 0).argmax()]
        keys.append(int.from_bytes(hashlib.blake2b(prompt.data, digest_size=8).digest(), signed=True))
    samples = corpus.sequences["sample"]
    return np.array(keys, np.int64)[np.searchsorted(samples, samples)]


def split_by_prompt(
    corpus: Corpus, val_corpus: Corpus | None, share: float, seed: int
) -> tuple[Array, Array]:
    """The same, but no prompt is in both parts unless `val_corpus` repeats it."""
    keys = _prompt_keys(corpus)
    if val_corpus is None:
        return _split_groups(corpus.sequences, np.unique(keys, return_inverse=True)[1], share, seed, "prompt")
    held_out = np.unique(_prompt_keys(val_corpus))
    if repeated := int(np.isin(held_out, keys).sum()):
        log.warning(
            "%s of the %s held-out prompts also occur in training, so the verdict will look too good.",
            f"{repeated:,}",
            f"{len(held_out):,}",
        )
    return corpus.sequences, val_corpus.sequences


def _split_text(corpus: Corpus, share: float) -> tuple[Array, Array]:
    tokens = int(corpus.sequences["tokens"][0])
    held_out = max(LEAST_TOKENS, round(tokens * share)) if share else 0
    if tokens - held_out < LEAST_TOKENS:
        raise NbllmError(
            f"{corpus.name} has {tokens:,} tokens, and holding out {held_out:,} leaves nothing to train on: "
            f"at least {LEAST_TOKENS} are needed. Use a longer text or a lower -val-split."
        )
    parts = np.repeat(corpus.sequences, 2)
    parts["start"][1], parts["tokens"] = tokens - held_out, (tokens - held_out, held_out)
    parts["targets"], parts["fingerprint"] = parts["tokens"] - 1, (0, 1)
    return parts[:1], parts[1 : 1 + bool(held_out)]


def _split_groups(sequences: Array, groups: Array, share: float, seed: int, noun: str) -> tuple[Array, Array]:
    """`groups` has a number for each sequence. Those with the same one stay together."""
    sizes = np.bincount(groups, sequences["tokens"])
    if share and len(sizes) == 1:
        log.warning(
            "There is only one %s, so nothing is held out. Give --val-file to measure on other data.", noun
        )
    count = min(len(sizes) - 1, max(1, round(len(sizes) * share))) if share else 0
    order = np.random.default_rng(seed).permutation(len(sizes))
    # One huge document among small ones must not take most of the text out of training.
    is_huge = sizes[order] > max(2 * share * sizes.sum(), float(np.median(sizes)))
    chosen = order[np.argsort(is_huge, kind="stable")][:count]
    if sizes[chosen].sum() > max(0.2, 3 * share) * sizes.sum():
        log.warning(
            "Samples are held out whole, which takes %.0f%% of the tokens. See -val-split and --val-file.",
            100 * sizes[chosen].sum() / sizes.sum(),
        )
    is_held_out = np.isin(groups, chosen)
    return sequences[~is_held_out], sequences[is_held_out]


def _warn_of_overlap(training: Array, held_out: Array) -> None:
    samples, unseen = held_out["sample"], ~np.isin(held_out["fingerprint"], training["fingerprint"])
    if repeated := len(np.setdiff1d(samples, samples[unseen])):
        log.warning(
            "%s of the %s held-out samples also occur in training, so the held-out loss will look too good.",
            f"{repeated:,}",
            f"{len(np.unique(samples)):,}",
        )
