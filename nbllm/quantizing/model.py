"""Rounds a whole model with a job's data, once it is clear that the memory will do."""

import logging
import math
from dataclasses import dataclass, replace

from nbllm import host
from nbllm.backends.cpu.backend import CpuBackend
from nbllm.backends.cpu.gemm.matmul import matmul_scratch
from nbllm.datasets.pack.windows import Windows
from nbllm.errors import NbllmError
from nbllm.formats.imatrix import Importance
from nbllm.formats.model_file import ModelFile
from nbllm.graph.extent import follows_batch
from nbllm.models.body import Body
from nbllm.progress import OnProgress
from nbllm.quantizing.calibration import RoundingData, drawn_batches
from nbllm.quantizing.layers import Quantizer, Task, require_storable
from nbllm.quantizing.stream import Stage, batches_of, body_for, stages_of
from nbllm.settings.writing import RoundingSettings
from nbllm.units import format_bytes

log = logging.getLogger(__name__)

#: A layer's second moments exist so many times at once: as they are, and as two triangles.
MOMENT_COPIES = 3


@dataclass(frozen=True)
class Rounded:
    model: ModelFile
    importance: dict[str, Importance]
    #: The tokens of the user's data that it was rounded with.
    tokens: int


def _moment_bytes(stage: Stage) -> int:
    """Each matrix also has what its outputs lack, for both halves of the data."""
    columns = stage.products[0].inputs[0].shape[1]
    rows = sum(node.outputs[0].shape[1] for node in stage.products)
    return 4 * columns * (MOMENT_COPIES * columns + 2 * rows)


def rounding_bytes(body: Body, tokens: int, file_bytes: int, workers: int) -> int:
    """Both models' values for all the tokens, the largest stage's moments, the file, and scratch space."""
    stages = stages_of(body)
    per_token = max(sum(x.nbytes for x in stage.kept if follows_batch(x)) for stage in stages) / body.rows
    moments = max(_moment_bytes(stage) for stage in stages if stage.products)
    # Both models' passes and the sums each have their own.
    scratch = 3 * sum(4 * math.prod(shape) for shape in matmul_scratch(None, workers))
    return math.ceil(2 * per_token * tokens) + moments + file_bytes + scratch


def _require_memory(task: Task, body: Body, tokens: int, limit: int | None, workers: int) -> None:
    needed = rounding_bytes(body, tokens, task.plain.nbytes, workers)
    available = host.available_memory() if limit is None else max(0, limit - host.resident_memory())
    if needed > available:
        raise NbllmError(
            f"Rounding with {tokens:,} tokens needs about {format_bytes(needed)} of memory, and "
            f"{format_bytes(available)} is {'free' if limit is None else 'left of --max-memory'}. "
            "`nbllm quantize` and `nbllm merge` take fewer with --chunks."
        )


def require_roundable(task: Task) -> None:
    """Refuses values that no block can hold, before the long work."""
    for name in filter(task.needs_rounding, task.exact.tensors):
        for piece in task.exact.tensors[name].float_pieces():
            require_storable(name, piece)


def round_model(
    task: Task,
    data: RoundingData | None,
    mixed: Windows | None,
    settings: RoundingSettings,
    memory_limit: int | None,
    on_progress: OnProgress | None,
) -> Rounded:
    """`mixed` is general text to use beside the data."""
    cpu = CpuBackend(settings.threads)
    quantizer = Quantizer(task, cpu)
    tokens = 0
    if data is None:
        quantizer.without_data()
    else:
        body = body_for(task.exact, max(data.context, mixed.longest if mixed else 0))
        own = list(drawn_batches(data.windows, body, settings.chunks, settings.seed))
        others = list(batches_of(mixed, body)) if mixed else []
        _require_memory(task, body, sum(batch.length for batch in own + others), memory_limit, cpu.workers)
        tokens = sum(batch.inputs for batch in own)
        log.info(
            "Rounding with %s of the data's %s tokens%s.",
            f"{tokens:,}",
            f"{data.windows.lengths.sum():,}",
            f", and {mixed.lengths.sum():,} of general text that the model wrote" if mixed else "",
        )
        quantizer.with_data(body, own, others, on_progress)
    model = replace(task.plain, tensors=task.plain.tensors | quantizer.rounded)
    return Rounded(model, quantizer.importance, tokens)
