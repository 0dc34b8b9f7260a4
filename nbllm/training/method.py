"""What a run asks of a way of learning. The ways themselves are in `nbllm.methods`."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from nbllm.datasets.chat.questions import Question
from nbllm.datasets.pack.windows import Windows
from nbllm.datasets.read.files import DataFile
from nbllm.evaluation.intervals import Change, Verdict
from nbllm.evaluation.measures import HeldOutReplies, Measure
from nbllm.evaluation.right_answers import RightAnswers
from nbllm.inference.general import Exchanges
from nbllm.inference.loaded import LoadedModel
from nbllm.inference.scoring import Scored, TokenLosses, score_windows
from nbllm.planning.budget import Plan
from nbllm.progress import OnProgress
from nbllm.quantizing.kept import Kept
from nbllm.runtime.program import Program
from nbllm.settings import FinetuneSettings
from nbllm.training.checkpoints.schema import Checkpoint
from nbllm.training.checkpoints.store import CheckpointStore
from nbllm.training.data import TrainingData
from nbllm.training.history import History
from nbllm.training.material import Material
from nbllm.training.objective import Objective, Runner
from nbllm.training.pace import Pace
from nbllm.training.replay import Written, mixed_replies, prompts_that_fit, teaches_a_style
from nbllm.training.run import Run
from nbllm.training.step import Step
from nbllm.training.suspects import Suspect

NOTHING_TO_JUDGE = "No data was held out to measure on."
#: Without held-out data, a report takes its samples from so many of the first records.
EXAMPLES = 30


class Evidence(NamedTuple):
    """What is known when a run has ended."""

    #: The held-out measures of the model before the run, and of the file that the user will run.
    measures: tuple[Measure, Measure] | None
    answers: RightAnswers | None
    #: Those that the answers are to. --max-time may have left no room for all.
    questions: Sequence[Question]
    history: History
    #: The learning rate after the warm-up.
    rate: float | None
    #: The model before the run.
    base: LoadedModel
    on_progress: OnProgress | None


@dataclass(frozen=True)
class Conclusion:
    #: The figure that decides the verdict, or why there is none.
    headline: str
    verdict: Verdict = "unclear"
    details: list[str] = field(default_factory=list)
    #: The change in held-out perplexity.
    held_out: Change | None = None
    #: What to try next, with the most useful first.
    advice: list[str] = field(default_factory=list)
    #: The method's own fields of `FinetuneResult`.
    fields: dict[str, Any] = field(default_factory=dict)


class Preparation(NamedTuple):
    """What a method does before the first step, for the estimate of a run's time and memory."""

    #: The time for each window that trains, and for each held-out one.
    window_seconds: float = 0.0
    held_out_seconds: float = 0.0
    plan: Plan[Any] | None = None


class Rollouts(NamedTuple):
    """Replies that were sampled for a prompt before a run and after it, each with its score."""

    prompt: str
    before: list[tuple[str, float]]
    after: list[tuple[str, float]]


class Method(ABC):
    """A way of learning: its kind of record, its defaults, its loss, its held-out measure and its advice."""

    #: These two are as in `TextSettings`.
    record_kind: ClassVar[str | None] = None
    asks_for: ClassVar[str | None] = None
    #: A step is -b tokens of packed windows, and not a number of samples.
    packs_windows: ClassVar[bool] = True
    #: The loss of each token is its cross-entropy, which a replay's KL term needs.
    has_cross_entropies: ClassVar[bool] = True

    #: The figure of a `Measure` whose lowest value makes a step the best.
    judged_figure: ClassVar[str] = "objective"
    #: A measure during the run is the same as that of a file with those weights.
    measures_exactly: ClassVar[bool] = True
    can_overfit: ClassVar[bool] = True
    #: What a step has done that beats the start.
    improvement: ClassVar[str] = "lowered the held-out loss"
    #: What keeps the model from forgetting, beside more replay.
    cure_for_forgetting: ClassVar[str | None] = None

    #: The figures of the last step that `Progress` has. Without any, it has the epoch's mean loss.
    progress_figures: ClassVar[tuple[str, ...]] = ()
    #: The report's main chart: its figure of each step, and its figure of each held-out score.
    main_chart: ClassVar[tuple[str, str]] = ("loss", "val_objective")
    #: The log's keys for the report's other charts, and for more columns of its scores, by their titles.
    charts: ClassVar[dict[str, str]] = {}
    score_columns: ClassVar[dict[str, str]] = {}

    data: TrainingData

    @classmethod
    def suits(cls, file: DataFile, settings: FinetuneSettings) -> bool:
        """Whether data that begins with this file chooses the method, when no flag chooses one."""
        return False

    @classmethod
    @abstractmethod
    def check(cls, settings: FinetuneSettings) -> None:
        """Refuses the settings that the method has no use for."""

    @classmethod
    def defaults(cls, usual: dict[str, Any], settings: FinetuneSettings, is_lora: bool) -> dict[str, Any]:
        """Gives the defaults by setting. `usual` has those of supervised training."""
        return usual

    @classmethod
    def written_data(
        cls,
        given: Sequence[DataFile],
        base: LoadedModel,
        settings: FinetuneSettings,
        store: CheckpointStore,
        stack: ExitStack,
        on_progress: OnProgress | None,
    ) -> Sequence[DataFile]:
        """Gives the files that train. Any that it writes from the given ones last until `stack` closes."""
        return given

    @classmethod
    def learns_a_style(cls, material: Material) -> bool:
        corpus = material.corpora.training
        return teaches_a_style(corpus, corpus.sequences, material.tokenizer)

    def __init__(self, material: Material, run: Run, saved: Checkpoint | None) -> None:
        self.run = run
        self.settings = run.settings
        self.weights = material.weights
        self.tokenizer = material.tokenizer
        #: The files that the method reads beside the model and the data.
        self.paths: list[Path] = []
        share = self.settings.replay
        prompts = (
            prompts_that_fit(material.general_prompts, run.context, run.choices.mixes_replay) if share else []
        )
        written = Written(saved.replay, saved.replay_losses) if saved else Written([], [])
        mixed = None
        if share and run.choices.mixes_replay:
            wanted_tokens = len(material.corpora.training) * share / (1 - share)
            mixed = (
                Exchanges(written.pairs)
                if written.pairs
                else mixed_replies(material.base, prompts, wanted_tokens)
            )
        self.data = self.prepare(material, mixed, saved.method if saved else {})
        if share and not mixed:
            tool_requests = material.tool_requests if run.choices.replays_calls else []
            self.data.add_replay(prompts, tool_requests, share, written)

        corpus = material.corpora.training
        held_out = self.data.held_out_sequences
        self.replies = HeldOutReplies(
            material.questions(material.corpora.held_out or corpus, held_out), held_out
        )
        #: The records that the report shows.
        self.examples = self.replies.questions
        if self.settings.report is not None and not self.data.held_out:
            self.examples = list(material.questions(corpus, corpus.sequences[:EXAMPLES]).values())

    @abstractmethod
    def prepare(self, material: Material, mixed: Exchanges | None, state: Mapping[str, Any]) -> TrainingData:
        """Divides the data and arranges it in steps. `state` is a checkpoint's, or empty."""

    @abstractmethod
    def objective(self) -> Objective:
        """Each way of laying out a step gets an objective of its own."""

    def contents(self) -> dict[str, str | None]:
        """Digests of what a resumed run may not change, by the words that name it in a refusal."""
        return {}

    def state(self) -> dict[str, Any]:
        """What a checkpoint must keep for `prepare`."""
        return {}

    def preparation(self, student: Plan[Step], assumed_gpu_memory: int | None) -> Preparation:
        return Preparation()

    def before_loading(
        self,
        student: Plan[Step],
        store: CheckpointStore,
        history: History,
        pace: Pace,
        on_progress: OnProgress,
    ) -> None:
        """Does any work that needs the memory which the training will take."""
        return

    def before_steps(self, runner: Runner, done: int, pace: Pace, on_progress: OnProgress) -> None:
        """Does any work that needs the weights with which the run began."""
        return

    def finish(self, store: CheckpointStore) -> None:
        """Tidies up after a run that has its verdict."""
        return

    def measure_of(self, scored: Scored, done: int) -> Measure:
        """Sums up a pass over the held-out windows after `done` steps."""
        return Measure.of_text(scored, self.replies.rights(scored))

    def measure_in_training(
        self,
        step: Step,
        program: Program,
        windows: Windows,
        done: int,
        allowed_seconds: float,
        on_progress: OnProgress,
    ) -> Measure:
        """Measures the weights in the program, on as many of the windows as the time allows."""
        scored = score_windows(step.held_out, program, windows, "held-out", on_progress, allowed_seconds)
        return self.measure_of(scored, done)

    def measure(
        self, model: LoadedModel, windows: Windows, done: int, on_progress: OnProgress | None
    ) -> Measure:
        """Measures a model as its files have it."""
        scorer = model.scorer(
            windows, self.data.context, losses_of=lambda body: self.objective().held_out(TokenLosses(body))
        )
        return self.measure_of(scorer.run(on_progress, phase="held-out"), done)

    @abstractmethod
    def describe(self, measure: Measure) -> str:
        """Words a measure for the line that is printed as the run goes."""

    def describe_rise(self, rise: Change) -> str:
        """Words the judged figure of the best step and of the last."""
        return f"a held-out loss of {rise.loss_before:.4g}, and {rise.loss:.4g} at the end"

    @abstractmethod
    def conclude(self, evidence: Evidence) -> Conclusion: ...

    def rounding_windows(self, tuned: LoadedModel, on_progress: OnProgress | None) -> Windows:
        """Gives the text with which the tuned model is quantized."""
        return self.data.training

    @abstractmethod
    def kept(self, output: str, base: Measure, unrounded: Measure, written: Measure) -> Kept:
        """Says how much of the tuning a quantized file keeps."""

    def suspects(self, tuned: LoadedModel, on_progress: OnProgress | None) -> list[Suspect]:
        """Gives the training rows whose replies look wrong, if a file or a report is to have them."""
        return []

    def rollouts(self, before: LoadedModel, after: LoadedModel, done: int) -> list[Rollouts]:
        """Samples any replies that the report is to show."""
        return []
