"""What makes two runs the same run, so that a checkpoint is never resumed into another."""

from collections.abc import Mapping
from typing import Any

from nbllm.errors import NbllmError
from nbllm.formats.model_file import ModelFile
from nbllm.formats.snapshot import content_digest, digest
from nbllm.models.weights import Tuning
from nbllm.settings import FinetuneSettings
from nbllm.settings.base import FIXED, options_of
from nbllm.settings.checks import function_of, name_of
from nbllm.training.data import TrainingData
from nbllm.training.feedback_data import RewardData

#: By their flags, the settings that a resumed run may not change.
_OPTIONS = options_of(FinetuneSettings)
_FIXED = {x.flags[0].partition("/")[0]: name for name, x in _OPTIONS.items() if x.sameness is FIXED}
#: In the order of `TrainingData.digests`.
DATA_CONTENTS = (
    "the training data (or its chat template or fields)",
    "the held-out data",
    "the watched data",
    "the --mix data",
)


def _rewards(data: TrainingData, settings: FinetuneSettings) -> str | None:
    """A function counts by its name alone, so that one that has failed can be mended."""
    if not isinstance(data, RewardData):
        return None
    names = [function_of(name)[1] or name for name in (name_of(x) for x, _ in settings.weighted_rewards)]
    return digest(names, [float(weight) for _, weight in settings.weighted_rewards], data.limit)


def identity(
    model: ModelFile, tuning: Tuning, data: TrainingData, settings: FinetuneSettings
) -> dict[str, Any]:
    """It reads the whole model. The keys are the words of the message that names a difference."""
    pair = tuning.first_pair
    settled = vars(settings) | {
        "context": data.context,
        "batch_size": data.windows_per_step * data.context if settings.batch_size else data.context,
        "matmul": settings.matmul or "auto",
        "objective": settings.chosen_objective,
        "lora_rank": pair.rank if pair else None,
        "lora_alpha": round(pair.scale * pair.rank, 6) if pair else None,
    }
    return {
        "settings": {flag: settled[name] for flag, name in _FIXED.items()},
        "contents": {
            "the model": content_digest(model),
            **dict(zip(DATA_CONTENTS, data.digests, strict=True)),
            "the choice of tensors to train": digest(sorted(tuning.trained)),
            "the teacher": data.teacher.digest if data.teacher else None,
            "the choice of rewards (or -n)": _rewards(data, settings),
            "the --lora adapter": settings.lora and content_digest(tuning.adapters[0].file),
        },
    }


def require_same_run(saved: Mapping[str, Any], ours: Mapping[str, Any], steps: int, folder: object) -> None:
    """The length may change if the rates so far do not depend on it, or to stop at the checkpoint."""
    theirs = saved["identity"]
    settings = ours["settings"]
    # A checkpoint that is older than an option was made with that option's default.
    defaults = {flag: getattr(FinetuneSettings, name) for flag, name in _FIXED.items()}
    earlier = defaults | {"--objective": "sft", "--replay": 0.0} | theirs["settings"]
    differences = [
        f"{flag} was {earlier[flag]} and is now {x}" for flag, x in settings.items() if earlier[flag] != x
    ]
    differences += [
        f"{what} differs" for what, value in ours["contents"].items() if theirs["contents"].get(what) != value
    ]
    is_paced = settings["--schedule"] not in ("constant", None) or 0 < (settings["--warmup"] or 0) < 1
    way_out = "Repeat the first command, or choose another -o to start afresh."
    is_other_length = steps not in (saved["steps"], saved["steps_done"])
    if not differences and (steps < saved["steps_done"] or (is_paced and is_other_length)):
        length = f"the run had {saved['steps']:,} steps, of which {saved['steps_done']:,} are done"
        differences = [f"{length}, and --steps or -epochs now gives {steps:,}"]
        if steps > saved["steps"]:
            way_out = (
                "Its learning rate was planned for the first length. To train further, finish that run. "
                "Then start a new one from its result, with another -o: "
                "give an adapter with --lora, or a model with -m."
            )
    if differences:
        raise NbllmError(f"Cannot resume from {folder}: {'; '.join(differences)}. {way_out}")
