"""The windows of a run: which train, which are held out, and the order of each epoch."""

import functools
import logging
from collections.abc import Sequence

import numpy as np

from nbllm.datasets.corpus import Corpus
from nbllm.datasets.windows import SAMPLED_WINDOWS, Windows
from nbllm.dtypes import Array
from nbllm.errors import NbllmError
from nbllm.generation.general import Exchanges
from nbllm.progress import Phase
from nbllm.settings import FinetuneSettings
from nbllm.settings.training import DEFAULT_EPOCHS, DEFAULT_ITERATIONS
from nbllm.training.mixing import Mixable, mixed

log = logging.getLogger(__name__)

#: One to read and one to predict.
LEAST_TOKENS = 2


class TrainingData:
    def __init__(
        self,
        corpus: Corpus,
        val_corpus: Corpus | None,
        watch_corpus: Corpus | None,
        bos: int | None,
        context: int,
        settings: FinetuneSettings,
        is_full_batch: bool = False,
        mix: Sequence[tuple[Corpus, float]] = (),
        replay: Exchanges | None = None,
    ) -> None:
        self.context = context
        self.digests = [each and each.digest for each in (corpus, val_corpus, watch_corpus)]
        self.digests.append(" ".join(f"{each.digest}:{share}" for each, share in mix) or None)
        for each in filter(None, (corpus, val_corpus, watch_corpus)):
            if not each.sequences["targets"].any():
                raise NbllmError(f"{each.name} has only 1 of the {LEAST_TOKENS} tokens that are needed.")
        if val_corpus:
            training, held_out = corpus.sequences, val_corpus.sequences
        else:
            training, held_out = (_split_text if corpus.is_one_text else _split_samples)(corpus, settings)
        if settings.keep_best and not len(held_out):
            raise NbllmError("--keep-best and --patience need held-out data. Give --val-file or -val-split.")
        _warn_of_overlap(training, held_out)
        self.held_out_sequences, self.replay = held_out, replay
        others: list[tuple[Mixable, float]] = [*mix, *([(replay, settings.replay)] if replay else [])]
        tokens, training = (
            mixed(corpus, training, held_out, others, settings.seed) if others else (corpus, training)
        )
        self.stride, seed = settings.stride or context, settings.seed if settings.shuffle else None
        if self.stride > context:
            log.warning("The stride is longer than a window, so the tokens between windows are not trained.")
        self.training = Windows.packed(tokens, training, bos, context, self.stride, seed)
        self.held_out = Windows.packed(val_corpus or corpus, held_out, bos, context, context)
        #: What is scored as the run goes.
        self.scored: dict[Phase, Windows] = {"held-out": self.held_out} if self.held_out else {}
        if watch_corpus:
            self.scored["watched"] = Windows.packed(
                watch_corpus, watch_corpus.sequences, bos, context, context
            )
        #: The rows that a window needs: the context, unless the texts are shorter.
        self.window_length = max(each.longest for each in (self.training, *self.scored.values()))

        batch_size = settings.batch_size or context
        wanted = max(1, round(batch_size / context))
        if wanted * context != batch_size:
            log.info("A step is whole windows, so it has %d tokens, not %d.", wanted * context, batch_size)
        self.windows_per_step = len(self.training) if is_full_batch else min(wanted, len(self.training))
        self.steps_per_epoch = -(-len(self.training) // self.windows_per_step)
        epochs = settings.epochs or (DEFAULT_ITERATIONS if is_full_batch else DEFAULT_EPOCHS)
        self.steps = settings.steps or epochs * self.steps_per_epoch
        order_seed = None if is_full_batch else seed
        self._order = functools.lru_cache(maxsize=1)(
            functools.partial(_order, len(self.training), order_seed)
        )
        self._describe(training, held_out, corpus.is_one_text and not others)

    def _describe(self, training: Array, held_out: Array, is_one_text: bool) -> None:
        windows, tokens = self.training, [each["tokens"].sum() for each in (training, held_out)]
        kind = " of plain text" if is_one_text else ""
        lines = [
            f"{tokens[0]:,} tokens{kind} to train on and {tokens[1]:,} held out; "
            f"{self.steps:,} steps of {self.windows_per_step * windows.longest:,} tokens."
        ]
        if not is_one_text:
            samples = [len(np.unique(each["sample"])) for each in (training, held_out)]
            lines.append(
                f"Samples: {samples[0]:,} to train on and {samples[1]:,} held out. Packed, they fill "
                f"{windows.lengths.mean() / self.window_length:.1%} of {len(windows):,} windows, "
                f"with {windows.targets.sum():,} targets."
            )
            if split := (training["tokens"] > self.context + 1).sum():
                lines.append(f"Documents that are longer than a window, and so are split: {split:,}.")
        for line in lines:
            log.info("%s", line)

    def windows_of_step(self, done: int) -> Sequence[int]:
        """They depend only on the seed and the steps done, so a checkpoint needs no other position."""
        epoch, step = divmod(done, self.steps_per_epoch)
        return list(self._order(epoch)[step * self.windows_per_step :][: self.windows_per_step])

    def computed_share(self, rows: int, sharing_limit: int) -> float:
        """The share of the first step's inputs that need a row, once prefixes are shared."""
        windows = self.windows_of_step(0)[:SAMPLED_WINDOWS]
        batches = [batch for batch, _ in self.training.batches(windows, rows, sharing_limit)]
        return sum(batch.length for batch in batches) / sum(batch.inputs for batch in batches)

    def tokens_trained(self, steps: int) -> int:
        epochs, more_steps = divmod(steps, self.steps_per_epoch)
        targets = self.training.targets
        return int(
            epochs * targets.sum() + targets[self._order(epochs)[: more_steps * self.windows_per_step]].sum()
        )


def _order(windows: int, seed: int | None, epoch: int) -> Array:
    return np.arange(windows) if seed is None else np.random.default_rng([seed, epoch]).permutation(windows)


def _split_text(corpus: Corpus, settings: FinetuneSettings) -> tuple[Array, Array]:
    tokens = int(corpus.sequences["tokens"][0])
    held_out = max(LEAST_TOKENS, round(tokens * settings.val_split)) if settings.val_split else 0
    if tokens - held_out < LEAST_TOKENS:
        raise NbllmError(
            f"{corpus.name} has {tokens:,} tokens, and holding out {held_out:,} leaves nothing to train on: "
            f"at least {LEAST_TOKENS} are needed. Use a longer text or a lower -val-split."
        )
    parts = np.repeat(corpus.sequences, 2)
    parts["start"][1], parts["tokens"] = tokens - held_out, (tokens - held_out, held_out)
    parts["targets"], parts["fingerprint"] = parts["tokens"] - 1, (0, 1)
    return parts[:1], parts[1 : 1 + bool(held_out)]


def _split_samples(corpus: Corpus, settings: FinetuneSettings) -> tuple[Array, Array]:
    sequences, share = corpus.sequences, settings.val_split
    sizes = np.bincount(sequences["sample"], sequences["tokens"])
    if share and len(sizes) == 1:
        log.warning("There is only one sample, so nothing is held out. --val-file names other data to score.")
    count = min(len(sizes) - 1, max(1, round(len(sizes) * share))) if share else 0
    order = np.random.default_rng(settings.seed).permutation(len(sizes))
    # One huge document among small ones must not take most of the text out of training.
    is_huge = sizes[order] > max(2 * share * sizes.sum(), float(np.median(sizes)))
    chosen = order[np.argsort(is_huge, kind="stable")][:count]
    if sizes[chosen].sum() > max(0.2, 3 * share) * sizes.sum():
        log.warning(
            "Samples are held out whole, which takes %.0f%% of the tokens. See -val-split and --val-file.",
            100 * sizes[chosen].sum() / sizes.sum(),
        )
    is_held_out = np.isin(sequences["sample"], chosen)
    return sequences[~is_held_out], sequences[is_held_out]


def _warn_of_overlap(training: Array, held_out: Array) -> None:
    samples, unseen = held_out["sample"], ~np.isin(held_out["fingerprint"], training["fingerprint"])
    if repeated := len(np.setdiff1d(samples, samples[unseen])):
        log.warning(
            "%s of the %s held-out samples also occur in training, so the held-out loss will look too good.",
            f"{repeated:,}",
            f"{len(np.unique(samples)):,}",
        )
