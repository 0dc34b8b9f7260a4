"""Scores several models on held-out data, with each one's distance from the first, a few layers at a time."""

from collections.abc import Iterator, Sequence

import numpy as np

from nbllm.backends.cpu.backend import CpuBackend
from nbllm.datasets.pack.windows import Windows
from nbllm.dtypes import Array
from nbllm.errors import NotFiniteError
from nbllm.evaluation.scoring import HEAD_ROWS, Scored
from nbllm.formats.model_file import ModelFile
from nbllm.models.body import Body
from nbllm.quantizing.algebra import Algebra
from nbllm.quantizing.stream import Stream, batches_of, body_for, stages_of

#: All their values are in memory at once, and each model's weights are loaded once for them.
TOKENS_AT_A_TIME = 8192


def _hidden_states(body: Body, windows: Windows, cpu: CpuBackend) -> Array:
    stream = Stream(body, list(batches_of(windows, body)), cpu)
    for stage in stages_of(body):
        stream.advance(stage, {})
    return np.concatenate([values[body.hidden] for values in stream.values])


def _log_probabilities(body: Body, hidden: Array, algebra: Algebra) -> Iterator[Array]:
    head = body.head.weight
    cap = body.head.cap
    assert head.load
    weight = head.load()
    for start in range(0, len(hidden), HEAD_ROWS):
        logits = algebra.linear(hidden[start : start + HEAD_ROWS], weight, head.dtype)
        if cap:
            logits = cap * np.tanh(logits / cap)
        for row in logits:
            row -= row.max()
            yield row - np.log(np.exp(row).sum())


def _table(bodies: Sequence[Body], windows: Windows, algebra: Algebra) -> Array:
    """For each model and target: the loss, whether it is the top choice, and the KL divergence."""
    hidden = [_hidden_states(body, windows, algebra.cpu) for body in bodies]
    predictions = [_log_probabilities(*pair, algebra) for pair in zip(bodies, hidden, strict=True)]
    segments = windows.segments(range(len(windows)))
    targets = np.concatenate([segment.tokens[1:][segment.scored] for segment in segments])
    table = np.empty((len(bodies), len(targets), 3))
    for at, (target, *rows) in enumerate(zip(targets, *predictions, strict=True)):
        shares = np.exp(rows[0])
        for own, row in zip(table, rows, strict=True):
            own[at] = -row[target], row.argmax() == target, max(0, (shares * (rows[0] - row)).sum())
    return table


def score_against_first(
    models: Sequence[ModelFile], windows: Windows, context: int, cpu: CpuBackend
) -> list[Scored]:
    """Each model's scores. Their one column of figures is the KL divergence from the first model."""
    bodies = [body_for(model, max(context, windows.longest)) for model in models]
    algebra = Algebra(cpu)
    step = max(1, TOKENS_AT_A_TIME // windows.longest)
    parts = (windows.part(start, start + step) for start in range(0, len(windows), step))
    table = np.concatenate([_table(bodies, part, algebra) for part in parts], axis=1)
    if not np.isfinite(table).all():
        raise NotFiniteError("The model's loss is not finite: its weights are damaged or far too large.")
    return [Scored(windows, each[:, 0], each[:, 1] > 0, 0.0, each[:, 2:]) for each in table]


def mean_divergence(scored: Scored) -> float:
    return float(scored.figures.mean())
