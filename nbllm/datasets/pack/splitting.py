"""Divides data into the part that a job learns from and the part that it holds out."""

import hashlib
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from nbllm.datasets.chat.replies import unmarked
from nbllm.datasets.pack.corpus import Corpus
from nbllm.dtypes import Array
from nbllm.errors import NbllmError
from nbllm.formats.rounds import Round, may_have_trained

log = logging.getLogger(__name__)

#: A sequence needs one token to read and one to predict.
LEAST_TOKENS = 2
DEFAULT_SHARE = 0.05
#: By default so many replies are held out, as long as that takes no more than this share.
ENOUGH_REPLIES = 50
LARGEST_DEFAULT_SHARE = 0.2


def require_targets(*corpora: Corpus | None) -> None:
    for each in filter(None, corpora):
        if not each.sequences["targets"].any():
            raise NbllmError(f"{each.name} has only 1 of the {LEAST_TOKENS} tokens that are needed.")


def split(
    corpus: Corpus,
    val_corpus: Corpus | None,
    share: float | None,
    seed: int,
    by_prompt: bool = True,
    earlier: Sequence[Round] = (),
) -> tuple[Array, Array]:
    """Returns the training and the held-out sequences. The latter are `val_corpus`'s, if there is one.

    No prompt or document is in both. Without `by_prompt`, a sample is only kept from itself.
    What trained in an `earlier` round is not held out, as the model before the run may know it by heart.
    """
    if val_corpus:
        if not by_prompt:
            return corpus.sequences, val_corpus.sequences
        is_held_out = is_among(corpus, val_corpus, val_corpus.sequences)
        return _without(corpus, val_corpus, is_held_out), val_corpus.sequences
    if corpus.is_one_text:
        return _split_text(corpus, DEFAULT_SHARE if share is None else share)
    if not by_prompt or share == 0:
        return _split_groups(corpus, corpus.sequences["sample"], share, seed, "sample", earlier)
    replies = _exchange_keys(corpus)[:, 1]
    training, held_out = _split_groups(corpus, _groups(corpus), share, seed, "sample", earlier, replies)
    return training, _without_copies(held_out)


def _of_last_sequence(sequences: Array, values: Array) -> Array:
    """Gives each sequence the value of its sample's last."""
    samples = sequences["sample"]
    lasts = np.searchsorted(samples, samples, "right") - 1
    return np.asarray(values[lasts])


def _without_copies(held_out: Array) -> Array:
    """Drops repeated samples, which would count as further evidence and narrow an interval."""
    firsts = np.unique(_of_last_sequence(held_out, held_out["fingerprint"]), return_index=True)[1]
    if copies := len(np.unique(held_out["sample"])) - len(firsts):
        log.info("Copies of held-out samples, which neither train nor are scored: %s.", f"{copies:,}")
    return np.asarray(held_out[np.isin(held_out["sample"], held_out["sample"][firsts])])


def _key_of(tokens: Array) -> int:
    return int.from_bytes(hashlib.blake2b(tokens.data, digest_size=8).digest(), signed=True)


def last_exchange(corpus: Corpus, sequence: Any) -> tuple[Array, Array]:
    """Returns the tokens before a sequence's last reply, and that reply. A document is all reply."""
    start = int(sequence["start"])
    marked = corpus.read(start, int(sequence["tokens"]))
    after_context = int(np.flatnonzero(marked < 0).max(initial=-1)) + 1
    prompt_length = corpus.prompt_lengths.get(start, after_context)
    return unmarked(marked[:prompt_length]), marked[prompt_length:]


def _exchange_keys(corpus: Corpus) -> Array:
    """Gives each sequence the hashes of its sample's last prompt and reply, or twice that of its document."""
    if corpus.exchange_keys is None:
        sequences = corpus.sequences
        keys = np.stack([sequences["fingerprint"]] * 2, axis=1)
        has_context = sequences["targets"] < sequences["tokens"] - 1
        has_prompt = has_context | np.isin(sequences["start"], list(corpus.prompt_lengths))
        for at in np.flatnonzero(has_prompt):
            keys[at] = [_key_of(side) for side in last_exchange(corpus, sequences[at])]
        corpus.exchange_keys = _of_last_sequence(sequences, keys)
    return corpus.exchange_keys


def _question_keys(corpus: Corpus) -> Array:
    return _exchange_keys(corpus)[:, 0]


def _is_closed_set(replies: int, samples: int) -> bool:
    return 2 * replies <= samples


def label_count(corpus: Corpus) -> int:
    """Counts the different replies, or gives 0 if they are no closed set."""
    count = len(np.unique(_exchange_keys(corpus)[:, 1]))
    samples = len(np.unique(corpus.sequences["sample"]))
    return count if corpus.tally.has_replies and _is_closed_set(count, samples) else 0


def sample_keys(corpus: Corpus) -> Array:
    """Gives each sequence a hash of what tells its sample from others, which is the prompt as a rule."""
    keys = _question_keys(corpus)
    if (keys == keys[0]).all():  # the replies are all that there is to learn, as for "Write a poem"
        return _of_last_sequence(corpus.sequences, corpus.sequences["fingerprint"])
    return keys


def _groups(corpus: Corpus) -> Array:
    """Numbers the groups of samples that have the same prompt, in the order of the data."""
    _, firsts, groups = np.unique(sample_keys(corpus), return_index=True, return_inverse=True)
    return np.asarray(np.argsort(np.argsort(firsts))[groups])


def _is_the_text(corpus: Corpus, text: Corpus) -> Array:
    """Marks the sequences that equal one plain text, which gets an EOS only among others."""
    length = len(text)
    result = np.isin(corpus.sequences["tokens"], (length, length + 1))
    for at in np.flatnonzero(result):
        start = int(corpus.sequences["start"][at])
        result[at] = np.array_equal(corpus.read(start, length), text.read(0, length))
    return result


def is_among(corpus: Corpus, other: Corpus, others_sequences: Array) -> Array:
    """Marks the corpus's sequences that have the prompt or the text of one of `others_sequences`."""
    if other.is_one_text:
        return _is_the_text(corpus, other)
    keys = _question_keys(other)[np.isin(other.sequences["sample"], others_sequences["sample"])]
    return np.isin(_question_keys(corpus), keys)


def _without(corpus: Corpus, val_corpus: Corpus, is_held_out: Array) -> Array:
    if is_held_out.all():
        raise NbllmError(
            f"All of {corpus.name} is also in {val_corpus.name}, which is held out, so nothing is left to "
            "train on. Give other data with --val-file, or leave it out."
        )
    if repeated := len(np.unique(corpus.sequences["sample"][is_held_out])):
        log.warning(
            "Samples of %s that are left out of training, as their prompt or text is held out: %s.",
            corpus.name,
            f"{repeated:,}",
        )
    return np.asarray(corpus.sequences[~is_held_out])


def _prompt_keys(corpus: Corpus) -> Array:
    """Gives each sequence a hash of its sample's tokens before the first target."""
    keys = []
    for start, count in corpus.sequences[["start", "tokens"]].tolist():
        marked = corpus.read(start, count)
        prompt = marked[: (marked >= 0).argmax()]
        keys.append(_key_of(prompt))
    samples = corpus.sequences["sample"]
    return np.array(keys, np.int64)[np.searchsorted(samples, samples)]


def split_by_prompt(
    corpus: Corpus,
    val_corpus: Corpus | None,
    share: float | None,
    seed: int,
    keeps_repeats: bool = False,
    earlier: Sequence[Round] = (),
) -> tuple[Array, Array]:
    """Splits the data so that all the replies to one prompt stay together.

    `keeps_repeats` lets the prompts of `val_corpus` train too.
    """
    keys = _prompt_keys(corpus)
    if val_corpus is None:
        return _split_groups(corpus, np.unique(keys, return_inverse=True)[1], share, seed, "prompt", earlier)
    if keeps_repeats:
        return corpus.sequences, val_corpus.sequences
    is_held_out = np.isin(keys, _prompt_keys(val_corpus))
    return _without(corpus, val_corpus, is_held_out), val_corpus.sequences


def _split_text(corpus: Corpus, share: float) -> tuple[Array, Array]:
    tokens = int(corpus.sequences["tokens"][0])
    held_out = max(LEAST_TOKENS, round(tokens * share)) if share else 0
    if tokens - held_out < LEAST_TOKENS:
        raise NbllmError(
            f"{corpus.name} has {tokens:,} tokens, and holding out {held_out:,} leaves nothing to train on: "
            f"at least {LEAST_TOKENS} are needed. Use a longer text or a lower -val-split."
        )
    parts = np.repeat(corpus.sequences, 2)
    parts["start"][1] = tokens - held_out
    parts["tokens"] = tokens - held_out, held_out
    parts["targets"] = parts["tokens"] - 1
    parts["fingerprint"] = 0, 1
    return parts[:1], (parts[1:] if held_out else parts[:0])


def _default_share(corpus: Corpus, groups: int) -> float:
    if not corpus.tally.has_replies:  # a document gives many windows to judge by
        return DEFAULT_SHARE
    return max(DEFAULT_SHARE, min(LARGEST_DEFAULT_SHARE, ENOUGH_REPLIES / groups))


def _by_label(order: Array, labels: Array) -> Array:
    """Reorders groups so that any first part has every label, and then each label in its proportion.

    The last group of each label comes at the end, so that it trains. `labels` has one for each group.
    """
    _, kinds, sizes = np.unique(labels[order], return_inverse=True, return_counts=True)
    if not _is_closed_set(len(sizes), len(order)):
        return order
    ranks = np.empty(len(order))
    first_of_label = np.repeat(np.cumsum(sizes) - sizes, sizes)
    ranks[np.argsort(kinds, kind="stable")] = np.arange(len(order)) - first_of_label
    places = np.where(ranks == sizes[kinds] - 1, 1, ranks / sizes[kinds])
    return np.asarray(order[np.argsort(places, kind="stable")])


def _untrained(order: Array, is_trained: Array) -> Array:
    """Keeps the groups on which no earlier round has trained, if there are any."""
    if is_trained.all():
        log.warning(
            "An earlier round has trained on all of this data, so the held-out scores are too good. "
            "Give --val-file to measure on other data."
        )
        return order
    return np.asarray(order[~is_trained[order]])


def _split_groups(
    corpus: Corpus,
    groups: Array,
    share: float | None,
    seed: int,
    noun: str,
    earlier: Sequence[Round],
    labels: Array | None = None,
) -> tuple[Array, Array]:
    """Holds out whole groups at random. `groups` and `labels` have a number for each sequence."""
    sequences = corpus.sequences
    sizes = np.bincount(groups, sequences["tokens"])
    if share is None:
        share = _default_share(corpus, len(sizes))
    if share and len(sizes) == 1:
        log.warning(
            "There is only one %s, so nothing is held out. Give --val-file to measure on other data.", noun
        )
    count = min(len(sizes) - 1, max(1, round(len(sizes) * share))) if share else 0
    order = np.random.default_rng(seed).permutation(len(sizes))
    firsts = np.unique(groups, return_index=True)[1]
    if labels is not None:
        order = _by_label(order, labels[firsts])
    if earlier and count:
        order = _untrained(order, may_have_trained(earlier, sample_keys(corpus)[firsts]))
    # One huge document among small ones must not take most of the text out of training.
    is_huge = sizes[order] > max(2 * share * sizes.sum(), float(np.median(sizes)))
    held_out = order[np.argsort(is_huge, kind="stable")][:count]
    if sizes[held_out].sum() > max(0.2, 3 * share) * sizes.sum():
        log.warning(
            "Samples are held out whole, which takes %.0f%% of the tokens. See -val-split and --val-file.",
            100 * sizes[held_out].sum() / sizes.sum(),
        )
    is_held_out = np.isin(groups, held_out)
    return sequences[~is_held_out], sequences[is_held_out]
