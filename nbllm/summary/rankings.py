"""How the held-out pairs are ranked before a run and after it, and whether for the right reasons."""

import functools

import numpy as np

from nbllm.datasets.pack.windows import Windows
from nbllm.dtypes import Array
from nbllm.evaluation.candidates import Candidate
from nbllm.evaluation.intervals import Change, UnitLosses, Verdict, wilson_interval
from nbllm.evaluation.preferences import Likelihoods, implicit_rewards, margins_of, ranked_share
from nbllm.evaluation.scoring import Scorer
from nbllm.summary.feedback import NOTHING_TO_JUDGE, UNCLEAR, HeldOutFeedback, MainVerdict, Preferences
from nbllm.summary.wording import describe_change
from nbllm.training.feedback_data import PreferenceData

#: The chosen replies' perplexity has collapsed if it rises by this factor.
COLLAPSED_RATIO = 1.5
#: Length explains a ranking if a rule of length alone comes within so much of it.
LENGTH_TOLERANCE = 0.05
_VERDICTS = {
    "better": "Verdict: better. The model has moved towards the chosen replies.",
    "worse": "Verdict: worse. The model has moved towards the rejected replies.",
    "unclear": f"{UNCLEAR} Try more -epochs, a higher -lr, or more held-out pairs.",
}


class HeldOutPairs(HeldOutFeedback):
    gained = "margin"

    @property
    def _data(self) -> PreferenceData:
        assert isinstance(self._inputs.data, PreferenceData)
        return self._inputs.data

    @functools.cached_property
    def _pairs(self) -> Array:
        return self._data.held_out_pairs(self._windows)

    @functools.cached_property
    def _scored(self) -> dict[str, Likelihoods]:
        return {}

    def _likelihoods(self, model: Candidate) -> Likelihoods:
        if model.name not in self._scored:
            scorer = Scorer(model, self._windows, self._data.context, self._models.settings)
            self._scored[model.name] = Likelihoods.of_scored(scorer.run(self._on_progress, phase="held-out"))
        return self._scored[model.name]

    def _margins(self, model: Candidate) -> Array:
        settings = self._inputs.settings
        reference = None if settings.objective == "orpo" else self._likelihoods(self._models.before).sums
        return margins_of(
            implicit_rewards(self._likelihoods(model), reference, settings.beta or 0), self._pairs
        )

    def _chosen_losses(self, model: Candidate) -> UnitLosses:
        chosen = self._likelihoods(model)[self._pairs[:, 0]]
        return UnitLosses((-chosen.sums).tolist(), chosen.tokens.tolist())

    def verdict(self) -> MainVerdict:
        if not self._windows:
            return MainVerdict([NOTHING_TO_JUDGE])
        if not len(self._pairs):
            return MainVerdict(["Verdict: unclear. The held-out rows all have one label. Raise -val-split."])
        before = self._models.before
        after = self._models.after
        margins = self._margins(after)
        count = len(self._pairs)
        accuracy = ranked_share(margins)
        accuracy_before = ranked_share(self._margins(before))
        low, high = wilson_interval(accuracy * count, count)
        verdict: Verdict = (
            "better" if low > accuracy_before else "worse" if high < accuracy_before else "unclear"
        )
        change = Change.between(self._chosen_losses(before), self._chosen_losses(after))
        findings = [
            f"Pairs ranked rightly: {accuracy_before:.1%} before, {accuracy:.1%} after "
            f"(95% interval {low:.1%} to {high:.1%}), of {count:,} held out.",
            _VERDICTS[verdict],
            f"Perplexity of the chosen replies: {describe_change(change)}.",
            *self._about_collapse(change),
            *(self._about_length(accuracy) if verdict == "better" else ()),
        ]
        ranking = Preferences(
            accuracy_before=accuracy_before,
            accuracy=accuracy,
            interval=(low, high),
            margin=float(margins.mean()),
            count=count,
        )
        return MainVerdict(findings, verdict, preferences=ranking, held_out=change)

    def _about_collapse(self, change: Change) -> list[str]:
        if change.perplexity_ratio <= COLLAPSED_RATIO or (change.interval and change.verdict != "worse"):
            return []
        others = "" if self._inputs.settings.objective == "orpo" else ", a higher --beta, or --objective orpo"
        return [
            "Warning: the likelihood of the chosen replies has collapsed, so the model may now write neither "
            f"kind. Read some of its replies, and try a lower -lr{others}."
        ]

    def _about_length(self, accuracy: float) -> list[str]:
        longer = ranked_share(margins_of(self._windows.table["targets"], self._pairs))
        by_length = max(longer, 1 - longer)
        if not 0.5 + LENGTH_TOLERANCE < accuracy <= by_length + LENGTH_TOLERANCE:
            return []
        kind = "longer" if longer > 0.5 else "shorter"
        return [
            f"Warning: length alone explains the ranking. To choose the {kind} reply ranks "
            f"{by_length:.1%} of the pairs rightly, so the model may have learnt only that."
        ]

    def rounding_windows(self, tuned: Candidate) -> Windows:
        """Both sides of the pairs, as the file must go on telling them apart."""
        data = self._data
        bos = self._inputs.tokenizer.bos
        seed = self._inputs.settings.seed
        return Windows.packed(
            data.training.tokens, data.training_sequences, bos, data.context, data.context, seed
        )

    def gain(self, model: Candidate) -> float | None:
        if not len(self._pairs):
            return None
        return float(np.mean(self._margins(model) - self._margins(self._models.before)))

    def compared(self, unrounded: Candidate, written: Candidate) -> str:
        ours = ranked_share(self._margins(written))
        theirs = ranked_share(self._margins(unrounded))
        return f"{written.name} ranks {ours:.1%} of the pairs rightly, against {theirs:.1%} before rounding."
