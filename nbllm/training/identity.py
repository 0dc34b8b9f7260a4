"""What makes two runs the same run, so that a checkpoint is never resumed into another."""

from collections.abc import Mapping
from typing import Any

from nbllm.errors import NbllmError
from nbllm.formats.model_file import ModelFile
from nbllm.formats.snapshot import content_digest, digest
from nbllm.models.weights import Tuning
from nbllm.settings import FinetuneSettings
from nbllm.training.data import TrainingData

#: The settings that bear on the weights just as they are given, by their flags.
_FLAGS = {
    "--seed": "seed",
    "--shuffle": "shuffle",
    "--optimizer": "optimizer",
    "--momentum": "momentum",
    "-lr": "learning_rate",
    "-lr-min": "learning_rate_min",
    "-decay-epochs": "decay_epochs",
    "--schedule": "schedule",
    "--warmup": "warmup",
    "--grad-clip": "grad_clip",
    "-wd": "weight_decay",
    "--dtype": "dtype",
    "-val-split": "val_split",
    "--keep-best": "keep_best",
    "--train-on-prompts": "train_on_prompts",
    "--lbfgs-history": "lbfgs_history",
    "--line-search": "line_search",
    "--lbfgs-armijo": "lbfgs_armijo",
    "--lbfgs-wolfe": "lbfgs_wolfe",
}


def identity(
    model: ModelFile, tuning: Tuning, data: TrainingData, settings: FinetuneSettings
) -> dict[str, Any]:
    """It reads the whole model. The keys are the words of the message that names a difference."""
    pair = tuning.first_pair
    rank = pair and pair.rank
    return {
        "settings": {flag: getattr(settings, name) for flag, name in _FLAGS.items()}
        | {
            "-c": data.context,
            "-b": data.windows_per_step * data.context if settings.batch_size else data.context,
            "--matmul": settings.matmul or "f32",
            "--stride": settings.stride,
            "--lora-rank": rank,
            "--lora-alpha": pair and rank and round(pair.scale * rank, 6),
        },
        "contents": {
            "the model": content_digest(model),
            "the training data (or its chat template or fields)": data.digests[0],
            "the held-out data": data.digests[1],
            "the watched data": data.digests[2],
            "the choice of tensors to train": digest(sorted(tuning.trained)),
            "the --lora adapter": settings.lora and content_digest(tuning.adapters[0].file),
        },
    }


def require_same_run(saved: Mapping[str, Any], ours: Mapping[str, Any], steps: int, folder: object) -> None:
    """The length may change if the rates so far do not depend on it, or to stop at the checkpoint."""
    theirs, settings = saved["identity"], ours["settings"]
    differences = [
        f"{flag} was {theirs['settings'][flag]} and is now {value}"
        for flag, value in settings.items()
        if theirs["settings"].get(flag, value) != value
    ]
    differences += [
        f"{what} differs" for what, value in ours["contents"].items() if theirs["contents"].get(what) != value
    ]
    is_paced = settings["--schedule"] not in ("constant", None) or 0 < (settings["--warmup"] or 0) < 1
    if steps < saved["steps_done"] or (is_paced and steps not in (saved["steps"], saved["steps_done"])):
        length = f"the run had {saved['steps']:,} steps, of which {saved['steps_done']:,} are done"
        differences = differences or [f"{length}, and --steps or -epochs now gives {steps:,}"]
    if differences:
        raise NbllmError(
            f"Cannot resume from {folder}: {'; '.join(differences)}. "
            "Repeat the first command, or choose another -o to start afresh."
        )
