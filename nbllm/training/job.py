"""Everything about a fine-tuning run that is settled before any memory is allocated."""

import functools
import logging
import time
from contextlib import ExitStack
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Any

from nbllm import cluster
from nbllm.datasets.sources import listed, opened
from nbllm.datasets.template import given_template
from nbllm.errors import SettingError
from nbllm.evaluation.budget import Budget
from nbllm.evaluation.preparation import note_widened_types, prepare_data
from nbllm.evaluation.scores import OnProgress
from nbllm.formats.other_parts import note_other_parts
from nbllm.formats.output import check_outputs, refuse_ollamas_folder
from nbllm.models.loading import open_model
from nbllm.models.merging import modelfile_for
from nbllm.runtime.program import Timing
from nbllm.settings import DataSource, FinetuneSettings, PathLike
from nbllm.settings.training import DEFAULT_ADAPTER, DEFAULT_OUTPUT
from nbllm.training.checkpoints import Checkpoints
from nbllm.training.data import TrainingData
from nbllm.training.identity import identity, require_same_run
from nbllm.training.memory import ways_out, ways_to_step
from nbllm.training.selection import announce, choose_tuning, uses_lora

log = logging.getLogger(__name__)


class Job:
    def __init__(
        self,
        model: PathLike,
        text: DataSource,
        output: PathLike | None,
        given: FinetuneSettings,
        on_progress: OnProgress | None = None,
        assumed_gpu_memory: int | None = None,
    ) -> None:
        """The cheapest checks come first, so that a slip in a path is found before a download."""
        self.started, self.ranks = time.monotonic(), (ranks := cluster.current())
        if ranks.size > 1 and given.optimizer == "lbfgs":
            raise SettingError("optimizer", "is lbfgs, which runs in one process. Leave out mpiexec")
        self.log_path = Path(given.log) if given.log and ranks.is_first else None
        self.sources = listed(text)
        data = [*self.sources, *listed(given.val_file), *listed(given.watch_file)]
        inputs, others = (
            [model, *data, given.lora, given.chat_template],
            [given.log, given.report, given.modelfile],
        )
        ranks.on_first(lambda: check_outputs([output], inputs))
        ranks.on_first(lambda: check_outputs(others, [*inputs, output], data))
        if given.checkpoint_dir:
            refuse_ollamas_folder(Path(given.checkpoint_dir), [model])
        self.new_template = given_template(given)
        with ExitStack() as stack:
            groups = [stack.enter_context(opened(x, given)) for x in (text, given.val_file, given.watch_file)]
            self.file = file = open_model(model, given.offline)
            lora = uses_lora(file, given)
            self.settings = settings = given.with_defaults(lora)
            self.output = Path((DEFAULT_ADAPTER if lora else DEFAULT_OUTPUT) if output is None else output)
            inputs += file.paths + [each.path for files in groups for each in files]
            #: Ollama takes no adapters, so a Modelfile needs the whole model.
            self.merged = (
                self.output.with_stem(f"{self.output.stem}-merged") if lora and given.modelfile else None
            )
            ranks.on_first(lambda: check_outputs([self.output, self.merged, *others], inputs))
            self.modelfile = given.modelfile and modelfile_for(
                file, self.merged or self.output, Path(given.modelfile)
            )
            if self.merged or not lora:
                note_other_parts(file)
            self.tuning = choose_tuning(file, settings)
            self.checkpoints = Checkpoints(self.output, settings)
            #: The description of the checkpoint that the run goes on from, or nothing.
            self.saved = saved = ranks.on_first(lambda: self.checkpoints.open(settings.resume))
            self.today = date.fromisoformat(saved["date"]) if saved else ranks.agreed(date.today())
            announce(file, given, self.tuning)
            note_widened_types(file, self.tuning.dtype)
            corpora, self.tokenizer, context = prepare_data(file, groups, settings, on_progress, self.today)
        held_out, watched = corpora[1] if groups[1] else None, corpora[-1] if groups[2] else None
        self.settings = settings = replace(settings, batch_size=self._batch_size(context))
        self.data = TrainingData(corpora[0], held_out, watched, self.tokenizer.bos, context, settings)
        ranks.require_same(lambda: self.identity["contents"] | self.identity["settings"])
        if saved:
            require_same_run(saved, self.identity, self.data.steps, self.checkpoints.folder)
        elif settings.resume:
            log.info("There is no checkpoint in %s, so the run starts afresh.", self.checkpoints.folder)
        #: The run was given the length that its checkpoint has reached, to get a result from it.
        self.stops_at_checkpoint = bool(saved) and saved["steps"] > saved["steps_done"] == self.data.steps
        self._fit(given, saved, assumed_gpu_memory)
        self.timings = list[Timing]() if settings.profile else None
        self.trainable_parameters = sum(each.size for each in self.step.weights.trained)

    def _batch_size(self, context: int) -> int | None:
        if self.settings.batch_size or self.settings.optimizer == "lbfgs":
            return self.settings.batch_size
        if self.saved and self.saved["identity"]["settings"]["-c"] == context:
            return int(self.saved["identity"]["settings"]["-b"])
        if self.ranks.size > 1:
            log.info(
                "A step is one window for each rank. Give -b for a result that is the same on any number."
            )
        return self.ranks.size * context

    @functools.cached_property
    def identity(self) -> dict[str, Any]:
        return identity(self.file, self.tuning, self.data, self.settings)

    def _fit(self, given: FinetuneSettings, saved: dict[str, Any], assumed_gpu_memory: int | None) -> None:
        """A resumed run keeps its threads, micro-batch and recomputation where it can."""
        settings = self.settings
        if saved and settings.threads <= 0 and saved["threads"] <= self.ranks.default_threads:
            settings = replace(settings, threads=saved["threads"])
        self.budget = Budget(settings, assumed_gpu_memory)
        earlier = (saved["windows_at_once"], saved["recompute"]) if saved else None
        self.choice = self.budget.choose(ways_to_step(self.file, self.tuning, self.data, settings, earlier))
        self.ways_out = functools.partial(ways_out, self.file, self.data, given, self.budget, self.choice)
        self.step = step = self.choice.work

        now = step.windows_at_once, self.budget.machine.cpu.workers
        if saved and now != (saved["windows_at_once"], saved["threads"]):
            log.info("The micro-batch or the threads are not the checkpoint's, so the rounding will differ.")
        if self.data.windows_per_step < self.ranks.size:
            log.warning(
                "A step has fewer windows than there are ranks, so some are idle. Raise -b or lower -c."
            )
        if settings.offload_optimizer and not step.optimizer_state:
            log.info("SGD without momentum keeps no state, so there is nothing to offload.")
        if 0 < (settings.micro_batch_size or 0) < self.data.context:
            instead = ", and recomputes activations to save memory" * step.recompute
            log.info("A micro-batch is whole windows, so it has %d tokens%s.", self.data.context, instead)
        elif step.recompute and not settings.recompute and self.choice.runs:
            log.info("Recomputing activations to fit in memory. The result stays the same.")
