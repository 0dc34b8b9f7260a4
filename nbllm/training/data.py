"""The windows of a run: which train, which are held out, and the order of each epoch."""

import functools
import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nbllm import cluster
from nbllm.datasets.pack.corpus import Corpus
from nbllm.datasets.pack.mixing import Mix, Mixable, apart_from_watched, mixed, without_scored
from nbllm.datasets.pack.splitting import require_targets, split
from nbllm.datasets.pack.tokens import Tokens
from nbllm.datasets.pack.windows import SAMPLED_WINDOWS, Windows
from nbllm.dtypes import Array
from nbllm.errors import NbllmError
from nbllm.formats.rounds import Round
from nbllm.graph.extent import Extent, Rows
from nbllm.inference.general import Exchanges
from nbllm.progress import Phase
from nbllm.settings import FinetuneSettings
from nbllm.training.optimizers.base import optimizer_class
from nbllm.training.replay import Replay, Written
from nbllm.training.run import Run

log = logging.getLogger(__name__)


class Corpora(NamedTuple):
    training: Corpus
    held_out: Corpus | None = None
    watched: Corpus | None = None
    mix: Mix = ()
    #: The rounds of tuning that the model has had.
    earlier: Sequence[Round] = ()

    @property
    def every(self) -> list[Corpus]:
        return [*(corpus for corpus in self[:3] if corpus), *(corpus for corpus, _ in self.mix)]


class TrainingData:
    #: How many sequences a step makes of each window.
    replies_per_window = 1
    #: What each step takes beside its windows.
    replay: Replay | None = None
    #: What messages call the windows, and how they say to get more of them in a step.
    window_noun = "windows"
    larger_steps = "Raise -b or lower -c"

    def __init__(
        self, corpora: Corpora, bos: int | None, context: int, run: Run, replay: Exchanges | None = None
    ) -> None:
        """The exchanges of `replay` are mixed into the data."""
        corpus, val_corpus, watch_corpus, mix, self._earlier = corpora
        settings = run.settings
        splits_by_prompt = run.conventions.splits_by_prompt
        self._run = run
        self._is_full_batch = optimizer_class(settings).is_full_batch
        self.context = context
        self.corpus = corpus
        self.digests = [each.digest if each else None for each in (corpus, val_corpus, watch_corpus)]
        self.digests.append(" ".join(f"{each.digest}:{share}" for each, share in mix) or None)
        require_targets(corpus, val_corpus, watch_corpus)
        training, held_out = self._split(corpus, val_corpus, settings)
        if settings.keep_best and not len(held_out):
            raise NbllmError("--keep-best and --patience need held-out data. Give --val-file or -val-split.")
        self.training_sequences = training
        self.held_out_sequences = held_out
        self.mixed_replies = replay
        watched = watch_corpus.sequences if watch_corpus else None
        if splits_by_prompt and mix:
            mix = without_scored(mix, val_corpus or corpus, held_out, None if val_corpus else training)
        if splits_by_prompt and mix and watch_corpus:
            mix, watched = apart_from_watched(mix, watch_corpus, settings.seed)
        others: list[tuple[Mixable, float]] = [*mix, *([(replay, settings.replay or 0)] if replay else [])]
        tokens, training = (
            mixed(corpus, training, held_out, others, settings.seed) if others else (corpus, training)
        )
        self.stride = settings.stride or context
        seed = settings.seed if settings.shuffle else None
        if self.stride > context:
            log.warning("The stride is longer than a window, so the tokens between windows are not trained.")
        self.training = self._windows(tokens, training, bos, self.stride, seed)
        self.held_out = self._windows(val_corpus or corpus, held_out, bos, context, None)
        #: What is scored as the run goes.
        self.scored: dict[Phase, Windows] = {"held-out": self.held_out} if self.held_out else {}
        if watch_corpus and watched is not None:
            self.scored["watched"] = Windows.packed(watch_corpus, watched, bos, context, context)
        #: The rows that a window needs: the context, unless the texts are shorter.
        self.window_length = self._window_length()

        wanted = self._wanted_windows(settings)
        self.windows_per_step = len(self.training) if self._is_full_batch else min(wanted, len(self.training))
        self.steps_per_epoch = -(-len(self.training) // self.windows_per_step)
        epochs = settings.epochs or run.choices.default_length.epochs_for(self.steps_per_epoch)
        self.steps = settings.steps or epochs * self.steps_per_epoch
        order_seed = None if self._is_full_batch else seed
        self._order = functools.lru_cache(maxsize=1)(
            functools.partial(_order, len(self.training), order_seed)
        )
        self._describe(training, held_out, corpus.is_one_text and not others)

    def _split(
        self, corpus: Corpus, val_corpus: Corpus | None, settings: FinetuneSettings
    ) -> tuple[Array, Array]:
        return split(
            corpus,
            val_corpus,
            settings.val_split,
            settings.seed,
            self._run.conventions.splits_by_prompt,
            self._earlier,
        )

    def _windows(
        self, tokens: Tokens, sequences: Array, bos: int | None, stride: int, seed: int | None
    ) -> Windows:
        mixes_lengths = self._run.choices.mixes_lengths
        return Windows.packed(tokens, sequences, bos, self.context, stride, seed, mixes_lengths=mixes_lengths)

    def _window_length(self) -> int:
        return max(each.longest for each in (self.training, *self.scored.values()))

    def _wanted_windows(self, settings: FinetuneSettings) -> int:
        batch_size = settings.batch_size or self.context
        wanted = max(1, round(batch_size / self.context))
        if wanted * self.context != batch_size:
            log.info(
                "A step is whole windows, so it has %d tokens, not %d.", wanted * self.context, batch_size
            )
        return wanted

    def _describe(self, training: Array, held_out: Array, is_one_text: bool) -> None:
        windows = self.training
        tokens = [each["tokens"].sum() for each in (training, held_out)]
        kind = " of plain text" if is_one_text else ""
        more = f"{tokens[1]:,} more" if tokens[1] else "none"
        lines = [
            f"The training data has {tokens[0]:,} tokens{kind}, and {more} are held out. "
            f"The run takes {self.steps:,} steps of {self.windows_per_step * windows.longest:,} tokens."
        ]
        if not is_one_text:
            samples = [len(np.unique(each["sample"])) for each in (training, held_out)]
            lines.append(
                f"Samples: {samples[0]:,} to train on and {samples[1]:,} held out. Packed, they fill "
                f"{windows.lengths.mean() / self.window_length:.1%} of {len(windows):,} windows. "
                f"Of their tokens, {windows.targets.sum():,} are targets, which the model learns to write."
            )
            if cut := (training["tokens"] > self.context + 1).sum():
                lines.append(f"Documents that are longer than a window, and so are split: {cut:,}.")
        for line in lines:
            log.info("%s", line)

    @property
    def micro_batch_unit(self) -> int:
        """The tokens that -ub counts for each window."""
        return self.context

    @property
    def settled(self) -> dict[str, int | None]:
        """The settings that the windows have rounded or limited."""
        tokens = None if self._is_full_batch else self.windows_per_step * self.context
        return {"context": self.context, "batch_size": tokens}

    @property
    def mean_targets(self) -> float:
        """The mean number of targets in a window that trains."""
        return float(self.training.targets.mean())

    @property
    def longest_sequence(self) -> int:
        return max(self.context, self.replay.longest if self.replay else 0)

    def add_replay(
        self, prompts: list[list[int]], tool_requests: list[list[list[int]]], share: float, written: Written
    ) -> None:
        sequences = self.windows_per_step * self.replies_per_window
        rows = sequences * self.window_length
        computed_rows = rows * self.computed_share(rows, self.context)
        targets = sequences * self.mean_targets
        self.replay = Replay(prompts, tool_requests, share, computed_rows, targets, written)
        self.window_length = max(self.window_length, self.replay.needed_rows)

    def hold_out_only(self, windows: int) -> None:
        """Keeps only the first held-out windows. The rest is neither scored nor trained on."""
        self.held_out = self.scored["held-out"] = self.held_out.first(windows)

    def windows_of_step(self, done: int) -> Sequence[int]:
        """A step's windows depend only on the seed and the steps done, so a checkpoint needs no more."""
        epoch, step = divmod(done, self.steps_per_epoch)
        return list(self._order(epoch)[step * self.windows_per_step :][: self.windows_per_step])

    def first_windows(self, steps: int) -> list[int]:
        """Gives the windows that so many steps train on, in the order in which they first do."""
        return [at for done in range(min(steps, self.steps_per_epoch)) for at in self.windows_of_step(done)]

    def own_windows(self, done: int) -> Sequence[int]:
        """Gives this rank's share of a step's windows."""
        ranks = cluster.current()
        return self.windows_of_step(done)[ranks.rank :: ranks.size]

    def computed_share(self, rows: int, sharing_limit: int) -> float:
        """The rows that the first steps compute, over those that their windows would fill without sharing."""
        computed = filled = 0
        for done in range(SAMPLED_WINDOWS // min(self.windows_per_step, SAMPLED_WINDOWS)):
            windows = self.windows_of_step(done)[:SAMPLED_WINDOWS]
            filled += len(windows) * self.window_length
            for batch, _ in self.training.batches(windows, rows, sharing_limit):
                computed += Extent.covering(batch.length, batch.count, rows).size(Rows(rows))
        return computed / filled

    def tokens_trained(self, steps: int) -> int:
        epochs, more_steps = divmod(steps, self.steps_per_epoch)
        targets = self.training.targets
        return int(
            epochs * targets.sum() + targets[self._order(epochs)[: more_steps * self.windows_per_step]].sum()
        )


def _order(windows: int, seed: int | None, epoch: int) -> Array:
    return np.arange(windows) if seed is None else np.random.default_rng([seed, epoch]).permutation(windows)
