"""What a run starts from: its model, its method with its data, its description and any checkpoint."""

import functools
import logging
from dataclasses import dataclass

from nbllm.dtypes import DType
from nbllm.formats.chat_format import TEMPLATE_KEY, ChatFormat
from nbllm.formats.model_file import ModelFile
from nbllm.formats.ollama.dialect import SPACE_PREFIX
from nbllm.formats.overrides import ignoring
from nbllm.formats.rounds import Source
from nbllm.inference.loaded import LoadedModel
from nbllm.models.selection import choose_weights
from nbllm.models.weights import Weights
from nbllm.quantizing.calibration import RoundingData
from nbllm.settings import DataSource, FinetuneSettings
from nbllm.text.tokenizer import Tokenizer
from nbllm.training.checkpoints.identity import stored_run
from nbllm.training.checkpoints.schema import Checkpoint, StoredRun
from nbllm.training.data import TrainingData
from nbllm.training.method import Method
from nbllm.training.run import Conventions

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Training:
    #: The model as it is before the run.
    base: LoadedModel
    method: Method
    #: What the result is to say about how it is prompted and stopped.
    chat: ChatFormat
    has_replies: bool
    #: The checkpoint that the run goes on from.
    saved: Checkpoint | None
    #: The settings, the model and the data, as the user gave them.
    given: FinetuneSettings
    model_source: str
    sources: list[DataSource]
    data_files: list[Source]
    held_out_files: list[Source]

    @property
    def settings(self) -> FinetuneSettings:
        return self.method.run.settings

    @property
    def data(self) -> TrainingData:
        return self.method.data

    @property
    def weights(self) -> Weights:
        return self.method.weights

    @property
    def model(self) -> ModelFile:
        return self.weights.model

    @property
    def tokenizer(self) -> Tokenizer:
        return self.base.tokenizer

    @functools.cached_property
    def identity(self) -> StoredRun:
        method = self.method
        return stored_run(
            method.run, self.base.file_digest, self.weights.tuning, self.data, method.contents()
        )

    @property
    def is_cut_short(self) -> bool:
        """Whether the run was only cut to its checkpoint's length, to get a result, and can still go on."""
        return self.saved is not None and self.saved.steps > self.saved.steps_done == self.data.steps

    @property
    def rounds_at_start(self) -> bool:
        """Whether training begins with weights that are not quite the model's. A new adapter adds zero."""
        adapters = self.weights.tuning.adapters
        sources = self.model.tensors | (adapters[0].file.tensors if self.settings.lora else {})
        held = ((x.dtype, sources[name].dtype) for name, x in self.weights.items() if name in sources)
        return any(ours not in (DType.F32, theirs) for ours, theirs in held)

    @property
    def rounds_at_end(self) -> bool:
        """Whether the weights that are written are not quite those that training ends with."""
        tuning = self.weights.tuning
        if (
            self.settings.out_type is None and not tuning.adapters
        ):  # the result keeps the stored types if it can
            stored = (self.model.tensors[name].dtype for name in tuning.trained)
            return tuning.dtype is DType.F32 and any(dtype is not DType.F32 for dtype in stored)
        return self.settings.out_type not in (None, "f32", self.settings.dtype)

    @property
    def rounding_data(self) -> RoundingData:
        data = self.data
        return RoundingData(data.training, data.held_out, self.method.replies, data.context, self.has_replies)

    @property
    def checks_forgetting(self) -> bool:
        """A model with no template of its own had no way of chatting to lose."""
        is_chat_model = TEMPLATE_KEY in self.model.metadata or bool(self.model.serving and self.has_replies)
        return self.settings.general_check and is_chat_model

    @property
    def closing_passes(self) -> int:
        """How often the held-out data is scored after the last step."""
        return 1 + self.rounds_at_start + self.rounds_at_end if self.method.measures_exactly else 3


def weights_for(model: ModelFile, settings: FinetuneSettings, conventions: Conventions) -> Weights:
    if conventions.spaces_after_markers and model.respelling and SPACE_PREFIX in model.respelling.metadata:
        log.warning(
            "The checkpoint was made by an earlier nbllm, which put a space after each marker, as Ollama "
            "does not. The run goes on in that way. To train as the model is served, start afresh."
        )
        model = ignoring(model, [SPACE_PREFIX])
    return choose_weights(model, settings, conventions.keeps_signs)
