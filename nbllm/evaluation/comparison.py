"""How far a model's predictions lie from a reference's, which is another model or a logits file.

Models run one after the other. The reference leaves only its hidden states behind, in a temporary file, and
its head turns them into predictions again. Those are a small fraction of the size of its logits.
"""

import logging
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

from nbllm import cluster
from nbllm.datasets.pack.windows import Windows
from nbllm.dtypes import Array
from nbllm.evaluation.intervals import Change
from nbllm.evaluation.texts import Texts
from nbllm.formats.logits import RANGE, LogitsFile, logits_writer
from nbllm.formats.output import check_space, writing
from nbllm.inference.loaded import LoadedModel
from nbllm.inference.scoring import REFERENCE, Predictions, Scored, Scorer, UnitLosses
from nbllm.progress import OnProgress, Phase

log = logging.getLogger(__name__)

PERCENTILES = (50, 90, 95, 99, 99.9, 100)


@dataclass(frozen=True, kw_only=True)
class Comparison(Change):
    """`perplexity_before` is the reference's."""

    model: str
    #: The size of its files. An adapter's includes its base.
    size_bytes: int
    #: The mean over the tokens of KL(reference ‖ model), in nats, and its percentiles from "50" to "100".
    kl_divergence: float
    kl_percentiles: dict[str, float]
    #: The share of the tokens at which both have the same top choice.
    same_top_token: float


@dataclass(frozen=True)
class Paired:
    """The arrays have an entry for each scored token."""

    model: LoadedModel
    scored: Scored
    reference_losses: Array
    divergences: Array
    same_top: Array

    @property
    def mean_divergence(self) -> float:
        return float(self.divergences.mean())

    def summary(self) -> Comparison:
        reference = UnitLosses.of(self.reference_losses, self.scored.windows.units)
        return Comparison(
            **vars(Change.between(reference, self.scored.by_unit)),
            model=self.model.name,
            size_bytes=self.model.size_bytes,
            kl_divergence=self.mean_divergence,
            kl_percentiles={f"{x:g}": float(np.percentile(self.divergences, x)) for x in PERCENTILES},
            same_top_token=float(self.same_top.mean()),
        )


def _paired(
    model: LoadedModel,
    scorer: Scorer,
    references: Callable[[Predictions], Iterator[Array]],
    on_progress: OnProgress | None,
    phase: Phase = "score",
    exact_losses: Array | None = None,
) -> Paired:
    """The reference is a file if there are no `exact_losses`. Its least probabilities are only a floor."""

    def of_token(target: int, theirs: Array, ours: Array) -> tuple[float, float, bool]:
        shares = np.exp(theirs) if exact_losses is not None else np.exp(theirs) * (theirs > -RANGE)
        return -theirs[target], (shares * (theirs - ours)).sum(), theirs.argmax() == ours.argmax()

    def compare(batch: Predictions) -> Array:
        rows = map(of_token, batch.targets, references(batch), batch.log_probabilities())
        return np.array(list(rows), np.float64).reshape(-1, 3)

    scored = scorer.run(on_progress, compare, phase)
    losses, divergences, same_top = scored.figures.T
    losses = losses if exact_losses is None else exact_losses
    return Paired(model, scored, losses, np.maximum(0, divergences), same_top)


def against_file(
    model: LoadedModel, file: LogitsFile, texts: Texts, on_progress: OnProgress | None
) -> Paired:
    ranks = cluster.current()
    rows = map(file.log_probabilities, texts.windows.targets_dealt(ranks.rank, ranks.size).tolist())
    scorer = model.scorer(texts.windows, texts.context, with_logits=True)
    return _paired(model, scorer, lambda _: rows, on_progress)


def _run_reference(
    scorer: Scorer,
    windows: Windows,
    context: int,
    kept: IO[bytes] | None,
    logits_path: Path | None,
    on_progress: OnProgress | None,
    phase: Phase,
) -> Scored:
    with ExitStack() as stack:
        if logits_path:
            chunks = windows.tokens.read(0, len(windows) * context).reshape(-1, context)
            write = stack.enter_context(logits_writer(logits_path, chunks, scorer.body.head.weight.shape[0]))

        def keep(batch: Predictions) -> None:
            if kept:
                with writing(Path(tempfile.gettempdir())):
                    kept.write(batch.hidden.data)
            for row in batch.log_probabilities() if logits_path else ():
                write(row)

        return scorer.run(on_progress, keep, phase)


def score_against_first(
    models: Sequence[LoadedModel],
    windows: Windows,
    context: int,
    on_progress: OnProgress | None = None,
    phase: Phase = "score",
    logits_path: Path | None = None,
) -> tuple[Scored, list[Paired]]:
    """Scores the first model, and each of the others against it. All are planned before any runs."""
    reference, *others = models
    first = reference.scorer(windows, context, with_logits=bool(logits_path))
    scorers = [each.scorer(windows, context, with_logits=True, reference=first) for each in others]
    if not others:
        return _run_reference(first, windows, context, None, logits_path, on_progress, phase), []

    width = first.body.hidden.shape[1]
    folder = Path(tempfile.gettempdir())
    what = f"The reference's state goes to {folder}, or wherever TMPDIR says. It"
    check_space(folder / "state", 4 * width * int(windows.targets.sum()), what)
    level = logging.INFO if phase == "score" else logging.DEBUG
    results = []
    with tempfile.TemporaryFile() as kept:

        def references(batch: Predictions) -> Iterator[Array]:
            hidden = np.frombuffer(kept.read(4 * width * len(batch.targets)), np.float32)
            return batch.log_probabilities(REFERENCE, hidden.reshape(-1, width))

        log.log(level, "Scoring %s.", reference.name)
        scored = _run_reference(first, windows, context, kept, logits_path, on_progress, phase)
        for model, scorer in zip(others, scorers, strict=True):
            log.log(level, "Scoring %s.", model.name)
            kept.seek(0)
            results.append(_paired(model, scorer, references, on_progress, phase, scored.losses))
    return scored, results
