"""What the methods share whose steps take whole samples, and whose held-out data is no text to predict."""

import logging
from abc import abstractmethod
from typing import Any, ClassVar

from nbllm.datasets.pack.corpus import Corpus
from nbllm.datasets.pack.splitting import split_by_prompt
from nbllm.datasets.pack.tokens import Tokens
from nbllm.datasets.pack.windows import Windows
from nbllm.dtypes import Array
from nbllm.errors import SettingError
from nbllm.evaluation.measures import HeldOutReplies, Measure
from nbllm.quantizing.kept import Kept
from nbllm.quantizing.writing import NOTHING_HELD_OUT
from nbllm.settings import FinetuneSettings
from nbllm.training.checkpoints.schema import Checkpoint
from nbllm.training.data import Corpora, TrainingData
from nbllm.training.material import Material
from nbllm.training.method import Method
from nbllm.training.run import Run

log = logging.getLogger(__name__)


class SampleData(TrainingData):
    """A window is one sample, with all its replies."""

    window_noun = "samples"
    larger_steps = "Raise --batch-samples"

    def __init__(self, corpora: Corpora, bos: int | None, context: int, run: Run, noun: str) -> None:
        self._noun = noun
        super().__init__(corpora, bos, context, run)

    def _split(
        self, corpus: Corpus, val_corpus: Corpus | None, settings: FinetuneSettings
    ) -> tuple[Array, Array]:
        keeps_repeats = not self._run.conventions.splits_by_prompt
        return split_by_prompt(
            corpus, val_corpus, settings.val_split, settings.seed, keeps_repeats, self._earlier
        )

    def _windows(
        self, tokens: Tokens, sequences: Array, bos: int | None, stride: int, seed: int | None
    ) -> Windows:
        return Windows.by_sample(tokens, sequences, bos, self.context)

    def _wanted_windows(self, settings: FinetuneSettings) -> int:
        if settings.batch_size:
            return max(1, settings.batch_size // (self.window_length * self.replies_per_window))
        assert settings.batch_samples
        return settings.batch_samples

    def _describe(self, training: Array, held_out: Array, is_one_text: bool) -> None:
        counts = f"{len(self.training):,} to train on and {len(self.held_out):,} held out"
        steps = f"{self.steps:,} step{'' if self.steps == 1 else 's'} of {self.windows_per_step:,}"
        log.info(
            "%s: %s. %s takes %s.", self._noun, counts, self._run.settings.chosen_objective.upper(), steps
        )

    @property
    def micro_batch_unit(self) -> int:
        return self.window_length

    @property
    def settled(self) -> dict[str, int | None]:
        return {"context": self.context}


class BySample(Method):
    packs_windows = False
    cure_for_forgetting: ClassVar[str | None] = "a higher --beta"
    #: The default learning rate as a share of the supervised one, for an adapter and for the weights.
    lora_rate_share: ClassVar[float]
    full_rate_share: ClassVar[float]
    default_beta: ClassVar[float]
    default_samples: ClassVar[int]
    #: What a tuning gains in.
    gained: ClassVar[str]

    @classmethod
    def check(cls, settings: FinetuneSettings) -> None:
        objective = settings.chosen_objective
        for name in filter(settings.is_given, ("mix", "stride", "train_on_prompts", "check", "suspects")):
            raise SettingError(name, f"does not apply to {objective}")
        if settings.optimizer == "lbfgs":
            raise SettingError("optimizer", f"is lbfgs, which does not apply to {objective}")
        if settings.batch_samples and settings.batch_size:
            raise SettingError("batch_samples", "cannot go with -b, as both set the size of a step")

    @classmethod
    def defaults(cls, usual: dict[str, Any], settings: FinetuneSettings, is_lora: bool) -> dict[str, Any]:
        rate = usual["learning_rate"] * (cls.lora_rate_share if is_lora else cls.full_rate_share)
        return usual | {
            "learning_rate": float(f"{rate:.2g}"),
            "grad_clip": 1.0,
            "beta": cls.default_beta,
            "batch_samples": None if settings.batch_size else cls.default_samples,
        }

    def __init__(self, material: Material, run: Run, saved: Checkpoint | None) -> None:
        super().__init__(material, run, saved)
        self.replies = HeldOutReplies({}, self.data.held_out_sequences)  # no reply is there to be matched

    @abstractmethod
    def gain(self, base: Measure, tuned: Measure) -> float | None:
        """Gives None if the held-out data cannot tell."""

    @abstractmethod
    def compared(self, output: str, base: Measure, unrounded: Measure, written: Measure) -> str:
        """Words the figures of a quantized file."""

    def kept(self, output: str, base: Measure, unrounded: Measure, written: Measure) -> Kept:
        gain = self.gain(base, unrounded)
        left = self.gain(base, written)
        if gain is None or left is None:
            return Kept((NOTHING_HELD_OUT,))
        figures = self.compared(output, base, unrounded, written)
        if gain <= 0:
            return Kept((figures, f"The tuning has no gain in {self.gained} to keep."))
        share = f"{left / gain:.1%}" if left > 0 else "none"
        finding = f"{figures} It keeps {share} of the tuning's gain in {self.gained}."
        return Kept((finding,), gain_kept=left / gain, loses_tuning=left < gain / 2)
