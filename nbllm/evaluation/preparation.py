"""The choices that scoring and training make alike before they start."""

import logging
from collections.abc import Mapping

from nbllm import host
from nbllm.backends.cpu.backend import CpuBackend
from nbllm.errors import NbllmError
from nbllm.formats.model_file import ModelFile
from nbllm.graph.graph import Graph
from nbllm.models.architectures import architecture_of
from nbllm.models.hyperparameters import Hyperparameters
from nbllm.runtime.buffers import CPU
from nbllm.runtime.planner import MemoryPlan, plan_memory
from nbllm.runtime.program import Program
from nbllm.runtime.scheduler import schedule
from nbllm.settings import DEFAULT_CONTEXT, RunSettings

log = logging.getLogger(__name__)

#: Fewer rows than this do not repay packing the weights; more only take memory.
EFFICIENT_ROWS = 512


def choose_context(model: ModelFile, settings: RunSettings) -> int:
    architecture_of(model)  # an unknown architecture is the cause to name, not the keys it lacks
    length = Hyperparameters.read(model).context
    if settings.context is None:
        return min(DEFAULT_CONTEXT, length)
    if settings.context > length:
        log.warning(
            "A window of %d tokens is longer than the %d that the model was made for.",
            settings.context,
            length,
        )
    return settings.context or length


def windows_at_once(settings: RunSettings, context: int, available: int) -> int:
    """The windows in a micro-batch. It cuts the `available` ones evenly, as padding is not free."""
    wanted = EFFICIENT_ROWS if settings.micro_batch_size is None else settings.micro_batch_size
    if wanted == 0:  # llama.cpp's way to ask for the whole batch
        return available
    batches = -(-available // max(1, wanted // context))
    return -(-available // batches)


def plan(graphs: Mapping[str, Graph], settings: RunSettings) -> MemoryPlan:
    backend = CpuBackend(settings.threads)
    memory = plan_memory(schedule(graphs, backend))
    log.info("Using %s, with %s of memory.", backend, host.format_bytes(memory.total))
    return memory


def start(memory: MemoryPlan) -> Program:
    needed, free = memory.size(CPU), host.available_memory()
    if needed > free:
        parts = ", ".join(
            f"{host.format_bytes(size)} of {use}" for use, size in memory.usage[CPU].most_common(3)
        )
        raise NbllmError(
            f"This run needs {host.format_bytes(needed)} of memory ({parts}), and "
            f"{host.format_bytes(free)} is free. Lower -c or -ub for fewer activations; in training, "
            "-opt sgd with -b equal to -ub keeps no state."
        )
    return Program(memory)
