"""What the verdict and a merged file ask of held-out preferences or rewards."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

from nbllm.datasets.pack.windows import Windows
from nbllm.evaluation.candidates import Candidate
from nbllm.evaluation.intervals import Change, Interval, Verdict
from nbllm.progress import OnProgress
from nbllm.summary.before_and_after import BeforeAndAfter
from nbllm.summary.merged_model import MergedModel, with_lost_tuning
from nbllm.summary.wording import NOTHING_HELD_OUT
from nbllm.training.history import History
from nbllm.training.inputs import Inputs

UNCLEAR = "Verdict: unclear. The change is within the noise of the held-out data."
NOTHING_TO_JUDGE = "Verdict: unclear. No data was held out to measure on. Give -val-split or --val-file."


@dataclass(frozen=True, kw_only=True)
class Preferences:
    #: The shares of the held-out pairs that are ranked rightly, and the latter's 95% interval. A tie is half.
    accuracy_before: float
    accuracy: float
    interval: Interval
    #: The mean of what the chosen reply is ranked by, less the rejected one's.
    margin: float
    count: int


@dataclass(frozen=True, kw_only=True)
class Reward:
    #: The mean reward of the likeliest replies to the held-out prompts, and the latter's 95% interval.
    before: float
    after: float
    interval: Interval | None
    #: Of the change, paired by prompt.
    difference_interval: Interval | None
    count: int


@dataclass(frozen=True)
class MainVerdict:
    findings: list[str]
    verdict: Verdict = "unclear"
    preferences: Preferences | None = None
    reward: Reward | None = None
    #: Of the chosen replies.
    held_out: Change | None = None


class HeldOutFeedback(ABC):
    """It measures the models as their files have them, and each only once."""

    #: What `gain` is of.
    gained: str

    def __init__(
        self, inputs: Inputs, models: BeforeAndAfter, history: History, on_progress: OnProgress | None
    ) -> None:
        self._inputs = inputs
        self._models = models
        self._history = history
        self._on_progress = on_progress
        #: --max-time may have left room for only these.
        self._windows = inputs.data.held_out.first(history.judged.windows)

    def judge_instead(self, models: BeforeAndAfter) -> None:
        """The verdict is then of their model after the run."""
        self._models = models

    @abstractmethod
    def verdict(self) -> MainVerdict: ...

    @abstractmethod
    def rounding_windows(self, tuned: Candidate) -> Windows:
        """The text to round the tuned model with."""

    @abstractmethod
    def gain(self, model: Candidate) -> float | None:
        """Over the model before the run. None if the held-out data cannot tell."""

    @abstractmethod
    def compared(self, unrounded: Candidate, written: Candidate) -> str:
        """The figures of a rounded file, in words."""

    def kept(
        self, result: MergedModel, unrounded: Candidate, written: Candidate, way_out: str
    ) -> MergedModel:
        gain = self.gain(unrounded)
        left = self.gain(written)
        if gain is None or left is None:
            return replace(result, findings=(NOTHING_HELD_OUT,))
        figures = self.compared(unrounded, written)
        if gain <= 0:
            return replace(result, findings=(figures, f"The tuning has no gain in {self.gained} to keep."))
        share = f"{left / gain:.1%}" if left > 0 else "none"
        if left < gain / 2:
            result = with_lost_tuning(result, way_out)
        kept = f"It keeps {share} of the tuning's gain in {self.gained}."
        return replace(result, gain_kept=left / gain, findings=(f"{figures} {kept}",))
