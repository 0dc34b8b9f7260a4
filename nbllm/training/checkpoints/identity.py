"""What makes two runs the same run, so that a checkpoint is never resumed into another."""

import logging
from collections.abc import Mapping
from pathlib import Path

import msgspec

from nbllm.errors import NbllmError
from nbllm.formats.snapshot import content_digest, digest
from nbllm.models.weights import Tuning
from nbllm.settings import FinetuneSettings
from nbllm.settings.base import FIXED, options_of
from nbllm.training.checkpoints.schema import Checkpoint, StoredRun
from nbllm.training.data import Corpora, TrainingData
from nbllm.training.run import Run

log = logging.getLogger(__name__)

_OPTIONS = options_of(FinetuneSettings)
#: The settings that a resumed run may not change.
_FIXED = [name for name, declared in _OPTIONS.items() if declared.sameness is FIXED]
#: These are in the order of `TrainingData.digests`.
DATA_CONTENTS = (
    "the training data (or its chat template or fields)",
    "the held-out data",
    "the watched data",
    "the --mix data",
)


def stored_run(
    run: Run, model_digest: str, tuning: Tuning, data: TrainingData, more: Mapping[str, str | None]
) -> StoredRun:
    """`more` has the method's own digests."""
    pair = tuning.first_pair
    settled = vars(run.settings) | data.settled
    settled["lora_rank"] = pair.rank if pair else None
    settled["lora_alpha"] = round(pair.scale * pair.rank, 6) if pair else None
    contents = {
        "the model": model_digest,
        **dict(zip(DATA_CONTENTS, data.digests, strict=True)),
        "the choice of tensors to train": digest(sorted(tuning.trained)),
        "the --lora adapter": content_digest(tuning.adapters[0].file) if run.settings.lora else None,
        **more,
    }
    settings = {name: settled[name] for name in (*_FIXED, "keep_best")}
    return StoredRun(settings, contents, run.conventions, run.choices)


def _differences(theirs: StoredRun, ours: StoredRun) -> list[str]:
    differences = []
    for name in _FIXED:
        now = ours.settings[name]
        then = theirs.settings.get(name, now)
        if then != now:
            unset = "auto" if name == "matmul" else None
            then, now = (unset if value is None else value for value in (then, now))
            differences.append(f"{_OPTIONS[name].flags[0].partition('/')[0]} was {then} and is now {now}")
    return differences + [
        f"{what} differs" for what, x in ours.contents.items() if theirs.contents.get(what) != x
    ]


def require_same_run(
    saved: Checkpoint, ours: StoredRun, settings: FinetuneSettings, steps: int, folder: Path
) -> None:
    """The length may change if the rates so far do not depend on it, or to stop at the checkpoint."""
    differences = _differences(saved.run, ours)
    is_paced = settings.schedule not in ("constant", None) or 0 < (settings.warmup or 0) < 1
    suggestion = "Repeat the first command, or choose another -o to start afresh."
    is_other_length = steps not in (saved.steps, saved.steps_done)
    if not differences and (steps < saved.steps_done or (is_paced and is_other_length)):
        length = f"the run had {saved.steps:,} steps, of which {saved.steps_done:,} are done"
        differences = [f"{length}, and --steps or -epochs now gives {steps:,}"]
        if steps > saved.steps:
            suggestion = (
                "Its learning rate was planned for the first length. To train further, finish that run. "
                "Then start a new one from its result, with another -o: "
                "give an adapter with --lora, or a model with -m."
            )
    if differences:
        raise NbllmError(f"Cannot resume from {folder}: {'; '.join(differences)}. {suggestion}")


def with_data_as_read_now(saved: Checkpoint, data: TrainingData, corpora: Corpora) -> Checkpoint:
    """Lets a checkpoint go on whose data gives other tokens than it did, if today's notices explain that.

    Otherwise the data itself has changed, and the run is refused like any other.
    """
    contents = saved.run.contents
    ours = dict(zip(DATA_CONTENTS, data.digests, strict=True))
    tallies = [corpus.tally for corpus in corpora.every]
    changes = [
        tally.sentence(x) for tally in tallies for x in tally.notices if x.since_reading > saved.reading
    ]
    only_writes = saved.reading == 1 and data.steps == saved.steps_done < saved.steps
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
        saved.steps_done,
        saved.steps_done,
    )
    data.steps = max(data.steps, saved.steps_done)
    steps = data.steps if data.steps > saved.steps_done else saved.steps
    run = msgspec.structs.replace(saved.run, contents=contents | ours)
    return msgspec.structs.replace(saved, run=run, steps=steps, measures=[])
