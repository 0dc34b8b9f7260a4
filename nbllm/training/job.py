"""Everything about a fine-tuning run that is settled before any memory is allocated."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path

from nbllm.evaluation.preparation import choose_context, windows_at_once
from nbllm.formats.output import check_output
from nbllm.models.loading import open_model
from nbllm.models.network import Network
from nbllm.models.placement import place
from nbllm.settings import FinetuneSettings, PathLike, TextSource
from nbllm.text.reading import read_text, source_name
from nbllm.text.tokenizer import Tokenizer
from nbllm.training.data import TrainingData
from nbllm.training.optimizers import OPTIMIZERS
from nbllm.training.step import TrainingStep

log = logging.getLogger(__name__)


class Job:
    def __init__(
        self,
        model: PathLike,
        text: TextSource,
        output: PathLike,
        settings: FinetuneSettings,
        dry_run: bool = False,
        assumed_memory: int | None = None,
    ) -> None:
        """The cheapest checks come first, so that a slip in a path is found before a download."""
        self.output, self.log_path = Path(output), Path(settings.log) if settings.log else None
        self._check_outputs([model, text, settings.val_file])
        content = read_text(text, settings)
        val_content = None if settings.val_file is None else read_text(settings.val_file, settings)
        self.file = open_model(model, settings.offline)
        self._check_outputs(self.file.paths)

        context = choose_context(self.file, settings)
        self.data = data = TrainingData(
            source_name(text), content, val_content, Tokenizer(self.file), context, settings
        )
        if 0 < (settings.micro_batch_size or 0) < context:
            log.info(
                "A micro-batch is whole windows, so it has %d tokens, not %d.",
                context,
                settings.micro_batch_size,
            )
        at_once = windows_at_once(settings, context, data.windows_per_step)
        network = Network(self.file, at_once * data.window_length, trainable=True)
        self.step = TrainingStep(
            network, OPTIMIZERS[settings.optimizer], at_once, accumulate=at_once < data.windows_per_step
        )
        self.trainable_parameters = sum(math.prod(weight.shape) for weight in network.weights.values())

        if settings.offload_optimizer and not self.step.optimizer_state:
            log.info("%s keeps no state, so there is nothing to offload.", self.step.optimizer.op.name)
        on_host = self.step.optimizer_state if settings.offload_optimizer else []
        self.placed = place(network, self.step.graphs, settings, on_host, dry_run, assumed_memory)

    def _check_outputs(self, inputs: Sequence[object]) -> None:
        check_output(self.output, inputs)
        if self.log_path:
            check_output(self.log_path, [*inputs, self.output])
