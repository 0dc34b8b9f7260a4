"""Everything about a fine-tuning run that is settled before any memory is allocated."""

import functools
import logging
import math
from collections.abc import Sequence
from pathlib import Path

from nbllm.evaluation.budget import Budget
from nbllm.evaluation.preparation import choose_context, note_widened_types
from nbllm.formats.output import check_output
from nbllm.models.loading import open_model
from nbllm.settings import DEFAULT_ADAPTER, DEFAULT_OUTPUT, FinetuneSettings, PathLike, TextSource
from nbllm.text.reading import read_text, source_name
from nbllm.text.tokenizer import Tokenizer
from nbllm.training.data import TrainingData
from nbllm.training.memory import ways_out, ways_to_step
from nbllm.training.selection import announce, choose_tuning, uses_lora

log = logging.getLogger(__name__)


class Job:
    def __init__(
        self,
        model: PathLike,
        text: TextSource,
        output: PathLike | None,
        given: FinetuneSettings,
        assumed_gpu_memory: int | None = None,
    ) -> None:
        """The cheapest checks come first, so that a slip in a path is found before a download."""
        self.log_path = Path(given.log) if given.log else None
        inputs = [model, text, given.val_file, given.lora]
        self._check_outputs(output, inputs)
        content = read_text(text, given)
        val_content = None if given.val_file is None else read_text(given.val_file, given)
        self.file = file = open_model(model, given.offline)
        context = choose_context(file, given)

        lora = uses_lora(file, given)
        self.settings = settings = given.with_defaults(lora)
        self.output = Path((DEFAULT_ADAPTER if lora else DEFAULT_OUTPUT) if output is None else output)
        self._check_outputs(self.output, inputs + file.paths)
        self.tuning = choose_tuning(file, settings)
        announce(file, given, self.tuning)
        note_widened_types(file, self.tuning.dtype)
        self.data = TrainingData(source_name(text), content, val_content, Tokenizer(file), context, settings)

        self.budget = Budget(settings, assumed_gpu_memory)
        self.choice = self.budget.choose(ways_to_step(file, self.tuning, self.data, settings))
        self.ways_out = functools.partial(ways_out, file, self.data, given, self.budget, self.choice)
        self.step = self.choice.work
        self.trainable_parameters = sum(math.prod(each.shape) for each in self.step.network.weights.trained)
        self._note_choices()

    def _check_outputs(self, output: PathLike | None, inputs: Sequence[object]) -> None:
        if output is not None:
            check_output(Path(output), inputs)
        if self.log_path:
            check_output(self.log_path, [*inputs, output])

    def _note_choices(self) -> None:
        settings, step = self.settings, self.step
        if settings.offload_optimizer and not step.optimizer_state:
            log.info("SGD without momentum keeps no state, so there is nothing to offload.")
        if 0 < (settings.micro_batch_size or 0) < self.data.context:
            instead = ", and recomputes activations to save memory" * step.recompute
            log.info("A micro-batch is whole windows, so it has %d tokens%s.", self.data.context, instead)
        elif step.recompute and not settings.recompute and self.choice.runs:
            log.info("Recomputing activations to fit in memory. The result stays the same.")
