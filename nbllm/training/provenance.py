"""What a run writes about itself into its result. That holds no path, and no text of the data."""

import math

import numpy as np

from nbllm.datasets.pack.splitting import sample_keys
from nbllm.formats.rounds import MOST_SKETCHED, Round, last_part, sketch_of
from nbllm.training.history import History
from nbllm.training.setup import Training

DIGITS = 4


def _held_out(history: History) -> dict[str, tuple[float, float]]:
    before, after = (history.held_out.measures.get(step) for step in (0, history.written_step))
    if not (before and after):
        return {}
    return {
        name: (round(before.figures[name], DIGITS), round(value, DIGITS))
        for name, value in after.figures.items()
        if name != "stderr" and math.isfinite(before.figures.get(name, math.nan) + value)
    }


def _trained_prompts(training: Training) -> bytes:
    corpus = training.data.corpus
    samples = np.unique(training.data.training_sequences["sample"])
    if corpus.is_one_text or len(samples) > MOST_SKETCHED:
        return b""
    return sketch_of(np.unique(sample_keys(corpus)[np.isin(corpus.sequences["sample"], samples)]))


def round_of(training: Training, history: History) -> Round:
    return Round(
        base=last_part(training.model.name),
        base_digest=training.base.file_digest,
        data=training.data_files,
        held_out_data=training.held_out_files,
        settings={name: x for name, x in training.identity.settings.items() if x is not None},
        steps=history.written_step,
        system_prompt=training.chat.system_prompt,
        held_out=_held_out(history),
        trained=_trained_prompts(training),
    )
