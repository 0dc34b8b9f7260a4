"""Lets a checkpoint go on whose model or data an earlier nbllm read in another way.

A checkpoint knows its data only by the tokens. So where those differ, the notices of today's reading must
explain it. Otherwise the data itself has changed, and the run is refused like any other.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from nbllm.datasets.pack.corpus import Corpus
from nbllm.datasets.pack.splitting import DEFAULT_SHARE
from nbllm.formats.ollama.dialect import SPACE_PREFIX
from nbllm.formats.overrides import ignoring
from nbllm.models.body import Body
from nbllm.models.weights import Weights
from nbllm.settings import FinetuneSettings
from nbllm.training.checkpoints.identity import DATA_CONTENTS
from nbllm.training.data import TrainingData

log = logging.getLogger(__name__)

#: It goes up whenever the same files come to give other tokens. A checkpoint without it has version 1.
READING_VERSION = 3


def is_of_first_reading(saved: Mapping[str, Any]) -> bool:
    return bool(saved) and saved.get("reading", 1) == 1


def is_before_third_reading(saved: Mapping[str, Any]) -> bool:
    """Such a run left a server's variables undefined, and took no defaults from its model or adapter.

    It also held out samples without regard to their prompts.
    """
    return bool(saved) and saved.get("reading", 1) < 3


def with_earlier_defaults(settings: FinetuneSettings, saved: Mapping[str, Any]) -> FinetuneSettings:
    """A run from before the third reading goes on with the defaults that it began with."""
    if not is_before_third_reading(saved):
        return settings
    defaults: dict[str, Any] = {"val_split": DEFAULT_SHARE, "replay": 0.0}
    if settings.patience is None:
        defaults["keep_best"] = False
    return replace(settings, **{name: x for name, x in defaults.items() if getattr(settings, name) is None})


def with_stored_rates(
    settings: FinetuneSettings, given: FinetuneSettings, saved: Mapping[str, Any]
) -> FinetuneSettings:
    """What the user has left to the defaults stays as it was when the run began."""
    if not saved or saved["identity"]["settings"]["--optimizer"] != settings.optimizer:
        return settings
    flags = {"learning_rate": "-lr", "schedule": "--schedule", "warmup": "--warmup"}
    stored = saved["identity"]["settings"]
    return replace(
        settings, **{name: stored[flag] for name, flag in flags.items() if getattr(given, name) is None}
    )


def reading_of_run(saved: Mapping[str, Any]) -> int:
    """A resumed run goes on with its own, except that the first has been replaced with the second."""
    return max(2, saved.get("reading", 1)) if saved else READING_VERSION


def as_when_saved(weights: Weights, saved: Mapping[str, Any]) -> Weights:
    """A checkpoint without `keeps_signs` holds `ssm_a` as it is stored, with moments to match.

    It is also from when a space began each stretch of text for Ollama's Gemma. Its run goes on as it began.
    """
    if not saved or saved.get("keeps_signs"):
        return weights
    model = weights.model
    if model.respelling and SPACE_PREFIX in model.respelling.metadata:
        log.warning(
            "The checkpoint was made by an earlier nbllm, which put a space after each marker, as Ollama "
            "does not. The run goes on in that way. To train as the model is served, start afresh."
        )
        model = ignoring(model, [SPACE_PREFIX])
    return Body(Weights(model, replace(weights.tuning, keeps_signs=False))).weights


def with_data_as_read_now(
    saved: Mapping[str, Any], data: TrainingData, corpora: Sequence[Corpus]
) -> Mapping[str, Any]:
    """The description that the checkpoint would have, had its data been read in today's way."""
    if not is_of_first_reading(saved):
        return saved
    contents = saved["identity"]["contents"]
    ours = dict(zip(DATA_CONTENTS, data.digests, strict=True))
    tallies = [corpus.tally for corpus in corpora]
    changes = [tally.sentence(x) for tally in tallies for x in tally.notices if x.differs_from_version_1]
    only_writes = data.steps == saved["steps_done"] < saved["steps"]
    if contents | ours == dict.fromkeys(ours) | contents or not (changes or only_writes):
        return saved
    log.warning(
        "The checkpoint was made by an earlier nbllm, and its data now gives other tokens. %s",
        " ".join(changes) or "As only its result is written, that affects nothing but the verdict.",
    )
    log.warning(
        "The run goes on from step %d with the data as it is read now. Some held-out samples may have been "
        "trained on, and earlier scores in the log are of the old tokens. To write the result as it is, add "
        "--steps %d.",
        *(saved["steps_done"], saved["steps_done"]),
    )
    data.steps = max(data.steps, saved["steps_done"])
    return {
        **saved,
        "identity": saved["identity"] | {"contents": contents | ours},
        "steps": data.steps if data.steps > saved["steps_done"] else saved["steps"],
        "unit_losses": [],
        "right_answers": [],
    }
