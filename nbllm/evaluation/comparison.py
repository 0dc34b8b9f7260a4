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
from nbllm.dtypes import Array
from nbllm.evaluation.candidates import Candidate
from nbllm.evaluation.intervals import Change, UnitLosses
from nbllm.evaluation.scoring import REFERENCE, Predictions, Scored, Scorer
from nbllm.evaluation.texts import Texts
from nbllm.formats.logits import RANGE, LogitsFile, logits_writer
from nbllm.formats.output import check_space, writing
from nbllm.progress import OnProgress
from nbllm.settings import PerplexitySettings

log = logging.getLogger(__name__)

PERCENTILES = (50, 90, 95, 99, 99.9, 100)


@dataclass(frozen=True, kw_only=True)
class Comparison(Change):
    """`perplexity_before` is the reference's."""

    model: str
    #: Of its files. An adapter's includes its base.
    size_bytes: int
    #: The mean over the tokens of KL(reference ‖ model), in nats, and its percentiles from "50" to "100".
    kl_divergence: float
    kl_percentiles: dict[str, float]
    #: The share of the tokens at which both have the same top choice.
    same_top_token: float


@dataclass(frozen=True)
class Paired:
    """The arrays have an entry for each scored token."""

    candidate: Candidate
    scored: Scored
    reference_losses: Array
    divergences: Array
    same_top: Array

    def summary(self) -> Comparison:
        reference = UnitLosses.of(self.reference_losses, self.scored.windows.units)
        return Comparison(
            **vars(Change.between(reference, self.scored.by_unit)),
            model=self.candidate.name,
            size_bytes=self.candidate.size_bytes,
            kl_divergence=float(self.divergences.mean()),
            kl_percentiles={f"{x:g}": float(np.percentile(self.divergences, x)) for x in PERCENTILES},
            same_top_token=float(self.same_top.mean()),
        )


def _paired(
    scorer: Scorer,
    references: Callable[[Predictions], Iterator[Array]],
    on_progress: OnProgress | None,
    exact_losses: Array | None = None,
) -> Paired:
    """Without `exact_losses` the reference is a file, whose least probabilities are only a floor."""

    def of_token(target: int, theirs: Array, ours: Array) -> tuple[float, float, bool]:
        shares = np.exp(theirs) if exact_losses is not None else np.exp(theirs) * (theirs > -RANGE)
        return -theirs[target], (shares * (theirs - ours)).sum(), theirs.argmax() == ours.argmax()

    def compare(batch: Predictions) -> Array:
        rows = map(of_token, batch.targets, references(batch), batch.log_probabilities())
        return np.array(list(rows), np.float64).reshape(-1, 3)

    scored = scorer.run(on_progress, compare)
    losses, divergences, same_top = scored.figures.T
    losses = losses if exact_losses is None else exact_losses
    return Paired(scorer.candidate, scored, losses, np.maximum(0, divergences), same_top)


def against_file(
    candidate: Candidate,
    file: LogitsFile,
    texts: Texts,
    settings: PerplexitySettings,
    on_progress: OnProgress | None,
) -> Paired:
    ranks = cluster.current()
    rows = map(file.log_probabilities, texts.windows.targets_dealt(ranks.rank, ranks.size).tolist())
    scorer = Scorer(candidate, texts.windows, texts.context, settings, with_logits=True)
    return _paired(scorer, lambda _: rows, on_progress)


def _run_reference(
    scorer: Scorer,
    texts: Texts,
    kept: IO[bytes] | None,
    logits_path: Path | None,
    on_progress: OnProgress | None,
) -> Scored:
    with ExitStack() as stack:
        if logits_path:
            chunks = texts.windows.tokens.read(0, len(texts.windows) * texts.context).reshape(
                -1, texts.context
            )
            write = stack.enter_context(logits_writer(logits_path, chunks, len(texts.tokenizer.tokens)))

        def keep(batch: Predictions) -> None:
            if kept:
                with writing(Path(tempfile.gettempdir())):
                    kept.write(batch.hidden.data)
            for row in batch.log_probabilities() if logits_path else ():
                write(row)

        return scorer.run(on_progress, keep)


def score_all(
    candidates: Sequence[Candidate],
    texts: Texts,
    settings: PerplexitySettings,
    on_progress: OnProgress | None,
) -> tuple[Scored, list[Paired]]:
    """The first candidate by itself, and each of the others against it. All are planned before any runs."""
    logits_path = None if settings.kl_divergence_base is None else Path(settings.kl_divergence_base)
    common = texts.windows, texts.context, settings
    first = Scorer(candidates[0], *common, with_logits=bool(logits_path))
    others = [Scorer(each, *common, with_logits=True, reference=first) for each in candidates[1:]]
    if not others:
        return _run_reference(first, texts, None, logits_path, on_progress), []

    width = first.body.hidden.shape[1]
    folder = Path(tempfile.gettempdir())
    results = []
    what = f"The reference's state goes to {folder}, or wherever TMPDIR says. It"
    check_space(folder / "state", 4 * width * int(texts.windows.targets.sum()), what)
    with tempfile.TemporaryFile() as kept:

        def references(batch: Predictions) -> Iterator[Array]:
            hidden = np.frombuffer(kept.read(4 * width * len(batch.targets)), np.float32)
            return batch.log_probabilities(REFERENCE, hidden.reshape(-1, width))

        log.info("Scoring %s.", first.candidate.name)
        scored = _run_reference(first, texts, kept, logits_path, on_progress)
        for scorer in others:
            log.info("Scoring %s.", scorer.candidate.name)
            kept.seek(0)
            results.append(_paired(scorer, references, on_progress, scored.losses))
    return scored, results
