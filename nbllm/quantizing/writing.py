"""Writes a model in its new types, and describes the file."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from nbllm import host
from nbllm.datasets.pack.windows import Windows
from nbllm.formats.file_types import shares_by_type
from nbllm.formats.gguf_writer import write_gguf
from nbllm.formats.migrate import ROUNDED_FILE, BestStep, with_trained_scales
from nbllm.formats.model_file import ROPE_FACTORS, ModelFile
from nbllm.formats.output import check_space
from nbllm.formats.snapshot import ROUNDING_CACHE, Snapshot
from nbllm.formats.stored_tensor import StoredTensor, element_count
from nbllm.progress import OnProgress
from nbllm.quantizing.calibration import RoundingData, general_text
from nbllm.quantizing.layers import Task
from nbllm.quantizing.model import Rounded, require_roundable, round_model
from nbllm.settings.writing import RoundingSettings
from nbllm.units import format_bytes

log = logging.getLogger(__name__)

NOTHING_HELD_OUT = (
    "Nothing was held out, so the file is not checked on your data. See -val-split and --val-file."
)


@dataclass(frozen=True, kw_only=True)
class WrittenModel:
    output: str
    type: str
    parameters: int
    size_bytes: int
    #: Each tensor type's share of the weights, with the largest first.
    tensor_types: dict[str, float]


def describe_written(output: Path, file_type: str, tensors: Mapping[str, StoredTensor]) -> WrittenModel:
    parameters = element_count(x for name, x in tensors.items() if not name.startswith(ROPE_FACTORS))
    size = sum(file.stat().st_size for file in (output.iterdir() if output.is_dir() else [output]))
    return WrittenModel(
        output=str(output),
        type=file_type,
        parameters=parameters,
        size_bytes=size,
        tensor_types=shares_by_type(tensors),
    )


def write_model(model: ModelFile, output: Path, file_type: str) -> WrittenModel:
    check_space(output, model.nbytes)
    write_gguf(model, output)
    return describe_written(output, file_type, model.tensors)


def describe_size(size_bytes: int, tensor_types: Mapping[str, float]) -> str:
    """A file type is a mix, so this names the types that the weights really have."""
    shares = {name: share for name, share in tensor_types.items() if share >= 0.005}
    if len(shares) == 1:
        return f"{format_bytes(size_bytes)}, as {next(iter(shares))}"
    *most, last = (f"{share:.0%} {name}" for name, share in shares.items())
    return f"{format_bytes(size_bytes)}, as {', '.join(most)} and {last}"


@dataclass(frozen=True)
class Rounding:
    task: Task
    #: The model that writes the general text.
    writer: ModelFile
    data: RoundingData | None
    #: The rounding is refused if it needs more bytes than this, or without a limit more than are free.
    memory_limit: int | None
    #: The folder in which an earlier release left a stopped run of the same job.
    stopped_run: Path | None = None
    on_rounded: Callable[[Rounded], None] = lambda _: None
    #: It merges a tuning into the base's own types.
    is_merge: bool = False


def stopped_run_of(output: Path, settings: RoundingSettings) -> Path | None:
    folder = Path(f"{output}.checkpoints")
    return folder if settings.resume and (folder / ROUNDED_FILE).exists() else None


def _from_stopped_run(folder: Path, task: Task) -> ModelFile:
    """Gives the model as the best step of that run left it."""
    cache = Snapshot(folder / ROUNDED_FILE, object, ROUNDING_CACHE)
    tensors = {name: cache.tensor(name, task.plain.tensors[name]) for name in task.changed}
    model = replace(task.plain, tensors=task.plain.tensors | tensors)
    latest = folder / "latest.checkpoint"
    step = Snapshot(latest, BestStep).description.best_step if latest.exists() else None
    log.info("The model is taken from %s, at step %d. Delete that folder afterwards.", folder, step or 0)
    if not step:
        return model
    best = Snapshot(folder / f"best-{step}.checkpoint", object)
    return with_trained_scales(model, {name: best.tensor(name) for name in best.names})


def write_rounded(
    rounding: Rounding, output: Path, settings: RoundingSettings, on_progress: OnProgress | None
) -> Windows | None:
    """Rounds the model with its data, and writes it. Gives the general text on which to check the file."""
    task = rounding.task
    require_roundable(task)
    mixed_count = rounding.data.general_prompt_count(rounding.is_merge) if rounding.data else 0
    general = general_text(rounding.writer, settings, mixed_count)
    if rounding.stopped_run:
        write_gguf(_from_stopped_run(rounding.stopped_run, task), output)
        return general.checked
    rounded = round_model(task, rounding.data, general.mixed, settings, rounding.memory_limit, on_progress)
    rounding.on_rounded(rounded)
    write_gguf(rounded.model, output)
    del rounded
    host.release_freed_memory()
    return general.checked
