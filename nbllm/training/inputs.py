"""What a run starts from: its model, its data, its settings and any checkpoint."""

import functools
import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from datetime import date
from typing import Any, cast

from nbllm import cluster
from nbllm.backends.cpu.gemm.micro_kernels import fastest_products
from nbllm.datasets.chat.endings import CANNOT_STOP
from nbllm.datasets.chat.questions import Question
from nbllm.datasets.chat.samples import SampleReader
from nbllm.datasets.pack.corpus import Corpus
from nbllm.datasets.pack.preparation import prepare_data, questions_among
from nbllm.datasets.read.files import DataFile
from nbllm.datasets.read.sources import listed, opened, opened_with_held_out
from nbllm.dtypes import BLOCK_TYPES, DType
from nbllm.errors import NbllmError, SettingError
from nbllm.evaluation.candidates import Candidate
from nbllm.evaluation.checks import scoring_for
from nbllm.evaluation.held_out_replies import HeldOutReplies
from nbllm.evaluation.teacher import Teacher
from nbllm.formats.chat_format import TEMPLATE_KEY, ChatFormat
from nbllm.formats.model_file import EMBEDDING, HEAD, ModelFile
from nbllm.models.loading import open_adapters
from nbllm.models.weights import Tuning, Weights
from nbllm.progress import OnProgress
from nbllm.quantizing.calibration import RoundingData
from nbllm.runtime.precision import Products
from nbllm.settings import DataSource, FinetuneSettings
from nbllm.text.tokenizer import Tokenizer
from nbllm.training.arranging import WATCHED, arrange
from nbllm.training.checkpoints.identity import identity
from nbllm.training.checkpoints.rereading import (
    is_before_third_reading,
    is_of_first_reading,
    with_data_as_read_now,
)
from nbllm.training.data import TrainingData
from nbllm.training.prompting import as_trained

log = logging.getLogger(__name__)

EXAMPLES = 30
#: The check of a quantized file takes about as long as so many passes over the held-out data.
CHECKING_PASSES = 4


@dataclass(frozen=True)
class Inputs:
    weights: Weights
    tokenizer: Tokenizer
    data: TrainingData
    replies: HeldOutReplies
    #: Those from which a report takes its samples: the held-out ones, or else the first few that train.
    examples: list[Question]
    #: With the defaults that depend on the model and the data.
    settings: FinetuneSettings
    #: The data to train on, as it was named.
    sources: list[DataSource]
    #: What the result is to say about how it is prompted and stopped.
    chat: ChatFormat
    #: What --matmul auto means for training steps on the CPU.
    cpu_products: Products
    #: The day on which the run began, for the templates that print it.
    today: date
    #: The description of the checkpoint that the run goes on from, or nothing.
    resumed: Mapping[str, Any]
    has_replies: bool
    #: The model, as it was named.
    model_source: str = ""

    @property
    def model(self) -> ModelFile:
        return self.weights.model

    @functools.cached_property
    def identity(self) -> dict[str, Any]:
        return identity(self.model, self.weights.tuning, self.data, self.settings)

    @property
    def is_cut_short(self) -> bool:
        """The run was only cut to its checkpoint's length, to get a result, and can still go on."""
        return bool(self.resumed) and self.resumed["steps"] > self.resumed["steps_done"] == self.data.steps

    @property
    def rounds_at_start(self) -> bool:
        """The weights that training begins with are not quite the model's. A new adapter adds zero anyway."""
        adapters = self.weights.tuning.adapters
        sources = self.model.tensors | (adapters[0].file.tensors if self.settings.lora else {})
        held = ((x.dtype, sources[name].dtype) for name, x in self.weights.items() if name in sources)
        return any(ours not in (DType.F32, theirs) for ours, theirs in held)

    @property
    def rounds_at_end(self) -> bool:
        """The weights in the result are not quite those that training ends with."""
        tuning = self.weights.tuning
        if self.settings.out_type is None and not (tuning.adapters or tuning.keeps_types):
            stored = (
                self.model.tensors[name].dtype for name in tuning.trained
            )  # which the result keeps if it can
            return tuning.dtype is DType.F32 and any(dtype is not DType.F32 for dtype in stored)
        return self.settings.out_type not in (None, "f32", self.settings.dtype)

    @property
    def rounding_data(self) -> RoundingData:
        data = self.data
        return RoundingData(data.training, data.held_out, self.replies, data.context, self.has_replies)

    @property
    def checks_forgetting(self) -> bool:
        """A model with no template of its own had no way of chatting to lose."""
        is_chat_model = TEMPLATE_KEY in self.model.metadata or bool(
            self.model.serving and (self.replies.questions or self.settings.learns_from_feedback)
        )
        return self.settings.general_check and is_chat_model

    @property
    def closing_passes(self) -> int:
        """How often the held-out data is scored after the last step."""
        if self.weights.tuning.keeps_types:
            return 1 + CHECKING_PASSES
        if self.settings.learns_from_feedback:
            return 3  # the verdict is of the two files
        return 1 + self.rounds_at_start + self.rounds_at_end


def cpu_products(weights: Weights, settings: FinetuneSettings, resumed: Mapping[str, Any]) -> Products:
    """A run keeps the precision that it began in, though another processor may be faster in another."""
    if resumed:
        return cast(Products, resumed["cpu_products"])
    if not settings.rounds_training_steps or os.environ.get("NBLLM_CPU_EXACT") == "1":
        return "f32"
    is_quantized = any(weight.dtype in BLOCK_TYPES for weight in weights.values())
    return cluster.current().agreed(fastest_products(is_quantized))


def base_of(model: ModelFile, settings: FinetuneSettings) -> Candidate:
    """The model as it is before the run."""
    return Candidate(model.name, model, Tuning(open_adapters(model, settings.lora or ())))


def open_files(text: DataSource, settings: FinetuneSettings, stack: ExitStack) -> list[list[DataFile]]:
    """Those to train on, to hold out and to watch, and then those of each --mix."""
    training, held_out = stack.enter_context(
        opened_with_held_out(text, settings.val_file, settings.val_split, settings)
    )
    watched = stack.enter_context(opened(settings.watch_file, settings, ("valid",)))
    mix = [stack.enter_context(opened(source, settings)) for source, _ in settings.mix]
    return [training, held_out, watched, *mix]


def _with_end_ids(chat: ChatFormat, weights: Weights, corpus: Corpus, reader: SampleReader) -> ChatFormat:
    if not corpus.tally.has_replies:
        return chat
    head = HEAD if HEAD in weights else EMBEDDING
    if CANNOT_STOP in corpus.tally.notices and head not in weights.tuning.trained:
        raise NbllmError(
            f"{weights.model.name} has no end marker that was ever trained, and {head} is frozen, "
            "so the result could never stop. Train every weight with --full, or use an instruct model."
        )
    untrained = reader.finder.endings.untrained
    if CANNOT_STOP in corpus.tally.notices:
        untrained = set()  # this run trains them
    end_ids = tuple(sorted(reader.tokenizer.end_ids)) if chat.template else ()
    return chat.updated(ChatFormat(end_ids=end_ids, untrained_end_ids=tuple(sorted(untrained))))


def read_inputs(
    weights: Weights,
    text: DataSource,
    files: Sequence[Sequence[DataFile]],
    chat: ChatFormat,
    settings: FinetuneSettings,
    resumed: Mapping[str, Any],
    on_progress: OnProgress | None,
    teacher: Teacher | None = None,
) -> Inputs:
    """`files` are as `open_files` gives them."""
    today = date.fromisoformat(resumed["date"]) if resumed else cluster.current().agreed(date.today())
    if settings.context is None and is_of_first_reading(resumed):  # the longest sample may have changed
        settings = replace(settings, context=resumed["identity"]["settings"]["-c"])
    model = chat.applied_to(weights.model)
    is_earlier_run = is_before_third_reading(resumed)
    corpora, reader, context = prepare_data(
        model, files, settings, on_progress, today, WATCHED, is_earlier_run
    )
    tokenizer = reader.tokenizer
    chat = as_trained(chat, reader, corpora[0].tally)
    base = functools.partial(base_of, weights.model, settings)
    data, settings = arrange(
        corpora, files, reader, context, weights, base, chat, settings, resumed, today, teacher
    )
    held_out = corpora[1] if files[1] else None
    samples = set(data.held_out_sequences["sample"].tolist())
    questions = questions_among(samples, held_out or corpora[0], reader, files[1] or files[0])
    replies = HeldOutReplies(questions, data.held_out_sequences)
    if settings.report is not None and not data.held_out:
        first = set(corpora[0].sequences["sample"][:EXAMPLES].tolist())
        examples = list(questions_among(first, corpora[0], reader, files[0]).values())
    else:
        examples = replies.questions
    if settings.learns_from_feedback:  # no reply is there to be matched
        replies = HeldOutReplies({}, data.held_out_sequences)
        if settings.objective == "kto":
            examples = [replace(each, expected=None) for each in examples]
    if settings.check != "exact":
        if not questions:
            raise SettingError("check", "needs held-out data with replies")
        scoring_for(settings.check, replies.questions)  # a bad one should fail before the training
    resumed = with_data_as_read_now(resumed, data, corpora)
    if resumed and settings.matmul is None:
        settings = replace(settings, matmul=resumed["identity"]["settings"]["--matmul"])
    chat = _with_end_ids(chat, weights, corpora[0], reader)
    products = cpu_products(weights, settings, resumed)
    sources = listed(text)
    has_replies = corpora[0].tally.has_replies
    return Inputs(
        weights,
        tokenizer,
        data,
        replies,
        examples,
        settings,
        sources,
        chat,
        products,
        today,
        resumed,
        has_replies,
    )
