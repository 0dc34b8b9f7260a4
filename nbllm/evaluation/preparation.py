"""The choices that scoring and training make alike before they start."""

import logging
from collections import Counter

from nbllm import host
from nbllm.errors import NbllmError
from nbllm.formats.model_file import ModelFile
from nbllm.models.architectures import architecture_of
from nbllm.models.hyperparameters import Hyperparameters
from nbllm.models.placement import Placed
from nbllm.runtime.buffers import CPU_MAPPED, HostBuffer
from nbllm.runtime.planner import MemoryPlan
from nbllm.runtime.program import Program
from nbllm.settings import DEFAULT_CONTEXT, RunSettings
from nbllm.units import format_bytes, format_largest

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


def host_shortfall(memory: MemoryPlan) -> str | None:
    """Mapped weights do not count: the system can drop their pages and read them again."""
    on_host = [each for each in memory.usage if isinstance(each, HostBuffer) and each is not CPU_MAPPED]
    usage, free = sum((memory.usage[each] for each in on_host), Counter[str]()), host.available_memory()
    if usage.total() <= free:
        return None
    parts = format_largest(usage)
    return (
        f"This run needs {format_bytes(usage.total())} of memory ({parts}), and {format_bytes(free)} is "
        "free. Lower -c or -ub for fewer activations; in training, -opt sgd with -b equal to -ub keeps "
        "no state."
    )


def start(placed: Placed) -> Program:
    memory = placed.memory
    if problem := host_shortfall(memory):
        raise NbllmError(problem)
    sizes = ", ".join(f"{each.name} {format_bytes(memory.size(each))}" for each in memory.usage)
    log.info("Using %s. Memory: %s.", " and ".join(map(str, placed.backends)), sizes)
    return Program(memory)
