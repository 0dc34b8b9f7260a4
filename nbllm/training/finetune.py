"""A whole fine-tuning job: check everything, train, and write the result."""

import functools
import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from nbllm import host
from nbllm.dtypes import dtype_named
from nbllm.evaluation.preparation import choose_context, plan, start, windows_at_once
from nbllm.evaluation.scores import OnProgress
from nbllm.formats.gguf_writer import check_room_for, write_gguf
from nbllm.formats.model_file import StoredTensor
from nbllm.formats.output import check_output
from nbllm.models.loading import open_model
from nbllm.models.network import Network
from nbllm.settings import DEFAULT_OUTPUT, FinetuneSettings, PathLike, TextSource
from nbllm.text.reading import read_text, source_name
from nbllm.text.tokenizer import Tokenizer
from nbllm.training.data import TrainingData
from nbllm.training.loop import train
from nbllm.training.optimizers import OPTIMIZERS
from nbllm.training.reporter import Reporter
from nbllm.training.step import TrainingStep

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class FinetuneResult:
    status: str
    output: str
    steps: int
    #: The targets that counted in a loss, over all epochs.
    tokens_trained: int
    trainable_parameters: int
    #: None if nothing was held out.
    val_loss_before: float | None
    val_loss_after: float | None
    #: Over the training steps alone.
    tokens_per_s: float
    planned_memory_mib: float
    peak_memory_mib: float


def finetune(
    model: PathLike,
    text: TextSource,
    output: PathLike = DEFAULT_OUTPUT,
    settings: FinetuneSettings | None = None,
    *,
    on_progress: OnProgress | None = None,
) -> FinetuneResult:
    """Trains every weight of `model` on `text`, and writes a GGUF with the same metadata to `output`."""
    settings = settings or FinetuneSettings()
    output, log_path = Path(output), Path(settings.log) if settings.log else None
    _check_outputs(output, log_path, [model, text, settings.val_file])
    content = read_text(text, settings)
    val_content = None if settings.val_file is None else read_text(settings.val_file, settings)
    file = open_model(model, settings.offline)
    _check_outputs(output, log_path, file.paths)

    context = choose_context(file, settings)
    data = TrainingData(source_name(text), content, val_content, Tokenizer(file), context, settings)
    if 0 < (settings.micro_batch_size or 0) < context:
        log.info(
            "A micro-batch is whole windows, so it has %d tokens, not %d.", context, settings.micro_batch_size
        )
    at_once = windows_at_once(settings, context, data.windows_per_step)
    network = Network(file, at_once * data.window_length, trainable=True)
    step = TrainingStep(
        network, OPTIMIZERS[settings.optimizer], at_once, accumulate=at_once < data.windows_per_step
    )
    out_type = dtype_named(settings.out_type)
    check_room_for(file.with_matrices_as(out_type), output)
    memory = plan(step.graphs, settings)

    program = start(memory)
    report = Reporter(data.steps, log_path, on_progress)
    train(program, step, data, settings, report)
    trained = {
        name: StoredTensor(weight.shape, weight.dtype, functools.partial(program.read, weight))
        for name, weight in network.weights.items()
    }
    write_gguf(replace(file, tensors=file.tensors | trained).with_matrices_as(out_type), output)

    losses = [score.loss for score in report.held_out_scores]
    return FinetuneResult(
        status="completed",
        output=str(output),
        steps=report.steps,
        tokens_trained=report.tokens,
        trainable_parameters=sum(math.prod(tensor.shape) for tensor in trained.values()),
        val_loss_before=losses[0] if losses else None,
        val_loss_after=losses[-1] if losses else None,
        tokens_per_s=report.tokens / report.seconds,
        planned_memory_mib=memory.total / 2**20,
        peak_memory_mib=host.peak_memory() / 2**20,
    )


def _check_outputs(output: Path, log_path: Path | None, inputs: Sequence[object]) -> None:
    check_output(output, inputs)
    if log_path:
        check_output(log_path, [*inputs, output])
