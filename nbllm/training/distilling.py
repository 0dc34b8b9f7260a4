"""Rounds a model, and then trains the rounded file itself toward the model that it came from.

The codes stay as they were rounded. The scales of the blocks train, and the norms and biases.
"""

import logging
import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path

from msgspec import Struct

from nbllm import host
from nbllm.datasets.pack.windows import Windows
from nbllm.dtypes import DType
from nbllm.errors import Cancel, NbllmError, SettingError
from nbllm.evaluation.candidates import Candidate
from nbllm.evaluation.held_out_replies import HeldOutReplies
from nbllm.evaluation.intervals import DivergenceChange
from nbllm.evaluation.teacher import Teacher
from nbllm.formats.chat_format import ChatFormat
from nbllm.formats.model_file import ModelFile
from nbllm.formats.output import check_space
from nbllm.formats.snapshot import ROUNDING_CACHE, Snapshot, digest, write_snapshot
from nbllm.inference.general import Exchanges
from nbllm.models.body import Body
from nbllm.models.weights import Tuning, Weights
from nbllm.planning.budget import Plan
from nbllm.progress import OnProgress
from nbllm.quantizing.calibration import RoundingData
from nbllm.quantizing.layers import Task
from nbllm.settings import FinetuneSettings
from nbllm.settings.base import options_of
from nbllm.settings.stepping import SteppingSettings
from nbllm.settings.writing import SAME, RoundingSettings
from nbllm.text.tokenizer import Tokenizer
from nbllm.training.checkpoints.identity import require_same_run
from nbllm.training.checkpoints.rereading import is_before_third_reading, with_earlier_defaults
from nbllm.training.checkpoints.store import CheckpointStore
from nbllm.training.data import TrainingData
from nbllm.training.history import History
from nbllm.training.inputs import Inputs, cpu_products
from nbllm.training.optimizers.adamw import AdamW
from nbllm.training.optimizers.schedule import Schedule
from nbllm.training.outputs import Outputs
from nbllm.training.plan import plan_training
from nbllm.training.run import let_go, train
from nbllm.training.step import Step
from nbllm.training.teaching import plan_teacher

log = logging.getLogger(__name__)

#: For a file of 4.5 bits a weight. Each bit more halves the rounding error, and so the rate.
RATE = 1.5e-4
WARMUP = 0.1
#: Of the tokens, where the data is narrow.
GENERAL_SHARE = 0.2


@dataclass(frozen=True, kw_only=True)
class Distilled(DivergenceChange):
    """The divergences are those of rounding alone and of the file, on the held-out data."""

    steps: int
    #: The step whose weights the file has. It is 0 if none did better than rounding alone.
    best_step: int
    trainable_parameters: int
    learning_rate: float
    tokens_per_s: float
    planned_memory_mib: float
    peak_memory_mib: float


class _RoundingDescription(Struct):
    #: A digest of all that the rounding depends on.
    source: str


def _matrices(task: Task) -> list[str]:
    """Not the head or the embedding, most of whose rows a run sees too seldom to learn anything but noise."""
    return list(filter(task.needs_rounding, Body(Weights(task.plain)).blocks.linear_weights))


def default_rate(task: Task) -> float:
    matrices = [task.plain.tensors[name] for name in _matrices(task)]
    bits = 8 * sum(x.nbytes for x in matrices) / sum(math.prod(x.shape) for x in matrices)
    return float(f"{RATE * 2 ** (4.5 - bits):.2g}")


def _tuning(task: Task) -> Tuning:
    vectors = Body(Weights(task.plain)).blocks.vectors
    in_float32 = (name for name in vectors if task.plain.tensors[name].dtype is DType.F32)
    return Tuning(trained=frozenset([*_matrices(task), *in_float32]), keeps_types=True)


def _run_settings(task: Task, teacher: Candidate, given: RoundingSettings) -> FinetuneSettings:
    shared = "steps", "seed", "val_split", "train_on_prompts", *options_of(SteppingSettings)
    return FinetuneSettings(
        **{name: getattr(given, name) for name in shared},
        teacher=teacher.name,
        learning_rate=given.learning_rate or default_rate(task),
        schedule="linear",
        warmup=WARMUP,
        grad_clip=0,
        keep_best=True,
        general_check=False,
    )


class Distillation:
    """Making one checks the settings and claims the checkpoint folder, so that comes before any long work."""

    def __init__(
        self, task: Task, teacher: Candidate, data: RoundingData | None, output: Path, given: RoundingSettings
    ) -> None:
        if data is None:
            raise SettingError("steps", "needs data to train on: give -f")
        if not data.held_out:
            raise SettingError("steps", "needs held-out data to choose the best step: see -val-split")
        if not _matrices(task):
            raise SettingError("steps", "trains the layers that are rounded to a quantized type, and none is")
        self._task = task
        self._data = data
        self._given = given
        self._settings = _run_settings(task, teacher, given)
        self._teacher = Teacher(teacher, given.distill_temp, weight=1.0)
        self._store = CheckpointStore(output, self._settings)
        self._outputs = Outputs(
            output, SAME, ChatFormat.of_model(task.plain), None, None, None, "", self._store
        )
        self._resumed = self._store.open(given.resume)
        self._settings = with_earlier_defaults(self._settings, self._resumed)
        #: The held-out windows that the run had time for.
        self.held_out: Windows = data.held_out

    def _inputs(self, general: Exchanges | None) -> Inputs:
        """With the plainly rounded model, which has the shapes and types of the one that will train."""
        data = self._data
        resumed = self._resumed
        model = self._task.plain
        # Another processor might write other replies, so a checkpoint has them.
        pairs = resumed.get("replay", []) if resumed else general.pairs if general else []
        pairs = [pair for pair in pairs if sum(map(len, pair)) <= data.context]
        settings = replace(self._settings, replay=GENERAL_SHARE if pairs else 0.0)
        tokenizer = Tokenizer(model)
        weights = Body(Weights(model, _tuning(self._task))).weights
        assert data.corpus
        corpora = data.corpus, data.val_corpus, None
        replay = Exchanges(pairs) if pairs else None
        by_prompt = not is_before_third_reading(resumed)
        training = TrainingData(
            *corpora,
            tokenizer.bos,
            data.context,
            settings,
            replay=replay,
            teacher=self._teacher,
            splits_by_prompt=by_prompt,
        )
        training.hold_out_only(len(data.held_out))
        training.reverse_order()  # the windows that the rounding has fitted have the least to teach
        return Inputs(
            weights=weights,
            tokenizer=tokenizer,
            data=training,
            replies=data.replies if by_prompt else HeldOutReplies({}, training.held_out_sequences),
            examples=[],
            settings=settings,
            sources=[],
            chat=self._outputs.chat,
            cpu_products=cpu_products(weights, settings, resumed),
            today=date.today(),
            resumed=resumed,
            has_replies=data.has_replies,
        )

    def _plan(self, inputs: Inputs) -> Plan[Step]:
        settings = inputs.settings
        optimizer = AdamW(inputs.weights.trained, settings, Schedule(settings, inputs.data.steps_per_epoch))
        return plan_training(inputs, optimizer, settings)

    def _source(self, data: TrainingData) -> str:
        task = self._task
        given = self._given
        types = {name: tensor.dtype.name for name, tensor in task.plain.tensors.items()}
        imatrix = {name: zlib.crc32(x.sums.tobytes()) for name, x in (task.imatrix or {}).items()}
        windows = data.digests, data.context, self._settings.val_split, given.seed, given.chunks
        return digest(self._teacher.digest, types, imatrix, windows)

    def _cached(self, source: str) -> ModelFile | None:
        path = self._store.rounded
        plain = self._task.plain
        if not path.exists():
            return None
        try:
            snapshot = Snapshot(path, _RoundingDescription, ROUNDING_CACHE)
            if snapshot.description["source"] == source:
                tensors = {name: snapshot.tensor(name, plain.tensors[name]) for name in self._task.changed}
                return replace(plain, tensors=plain.tensors | tensors)
        except NbllmError as error:
            # As text, since a stored error would keep the file mapped, and Windows could not replace it.
            log.warning("%s The model is rounded again.", str(error))
            return None
        if self._resumed:
            raise NbllmError(
                f"Cannot resume from {self._store.folder}: the model, the data, the type or a flag of the "
                "rounding differs. Repeat the first command, or choose another -o to start afresh."
            )
        return None

    def _rounded(self, source: str, round_model: Callable[[], ModelFile], may_reuse: bool) -> ModelFile:
        """It is read back from the cache, so that the copy in memory can go."""
        if (model := self._cached(source)) and may_reuse:
            log.info("The rounding is taken from %s.", self._store.rounded)
            return model
        del model  # it maps the file that is about to be replaced
        self._store.claim(create=True)
        check_space(self._store.rounded, self._task.plain.nbytes)
        tensors = round_model().tensors
        changed = {name: tensors[name] for name in self._task.changed}
        write_snapshot(self._store.rounded, changed, {"source": source}, ROUNDING_CACHE)
        if model := self._cached(source):
            return model
        raise NbllmError(f"{self._store.rounded} was written, but cannot be read back.")

    def run(
        self,
        round_model: Callable[[], ModelFile],
        general: Exchanges | None,
        started: float,
        on_progress: OnProgress | None,
        may_reuse_rounding: bool = True,
    ) -> Distilled:
        """Writes the file. If it is cancelled, it raises `Cancel` again once its work is saved."""
        inputs = self._inputs(general)
        self._plan(inputs)  # if either does not fit, better to learn it before the rounding
        plan_teacher(inputs)
        rounded = self._rounded(self._source(inputs.data), round_model, may_reuse_rounding)
        host.release_freed_memory()
        inputs = replace(inputs, weights=Body(Weights(rounded, inputs.weights.tuning)).weights)
        if self._resumed:
            require_same_run(self._resumed, inputs.identity, inputs.data.steps, self._store.folder)
        plan = self._plan(inputs)
        history = History(inputs.settings, self._resumed)
        status = train(inputs, self._outputs, plan, history, started, on_progress)
        let_go(inputs, self._outputs, status)
        if status == "cancelled":
            raise self._cancelled(history.steps)
        self.held_out = inputs.data.held_out.first(history.held_out.windows)
        best = history.judged.best_step or 0
        units = history.divergence.units
        return Distilled(
            **vars(DivergenceChange.between(units[0], units[best])),
            steps=history.steps,
            best_step=best,
            trainable_parameters=inputs.weights.trainable_parameters,
            learning_rate=plan.work.optimizer.schedule.peak or 0.0,
            tokens_per_s=history.tokens_per_s,
            planned_memory_mib=plan.planned_bytes / 2**20,
            peak_memory_mib=host.peak_memory() / 2**20,
        )

    def _cancelled(self, steps: int) -> Cancel:
        cancel = Cancel()
        kept = f"a checkpoint of step {steps:,}" if steps else "the rounded model"
        cancel.add_note(
            f"No result was written, and {self._store.folder} has {kept}. "
            "To go on, run the same command with --resume."
        )
        if steps:
            cancel.add_note(f"To write the result as it is now, add --resume --steps {steps}.")
        return cancel
