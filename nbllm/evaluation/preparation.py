"""The choices that scoring and training make alike before they start."""

import logging

from nbllm.dtypes import DECODED_TYPES, DType, byte_size
from nbllm.formats.model_file import ModelFile
from nbllm.models.architectures import architecture_of
from nbllm.models.hyperparameters import Hyperparameters
from nbllm.settings import DEFAULT_CONTEXT, RunSettings
from nbllm.units import format_bytes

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


def micro_batches(settings: RunSettings, context: int, available: int) -> list[int]:
    """How many of the `available` windows may go through the model at once, in order of preference."""

    def even(tokens: int) -> int:  # padding is not free
        batches = -(-available // max(1, tokens // context))
        return -(-available // batches)

    if settings.micro_batch_size == 0:  # llama.cpp's way to ask for the whole batch
        return [available]
    if settings.micro_batch_size is not None:
        return [even(settings.micro_batch_size)]
    return list(dict.fromkeys(even(EFFICIENT_ROWS // parts) for parts in (1, 2, 4, EFFICIENT_ROWS)))


def note_widened_types(model: ModelFile, dtype: DType = DType.F32) -> None:
    if widened := [tensor for tensor in model.tensors.values() if tensor.dtype not in DECODED_TYPES]:
        log.info(
            "No kernel reads %s, so the gguf package widens those tensors to %s, which takes %s.",
            " or ".join(sorted({tensor.dtype.name for tensor in widened})),
            dtype.name,
            format_bytes(sum(byte_size(tensor.shape, dtype) for tensor in widened)),
        )
