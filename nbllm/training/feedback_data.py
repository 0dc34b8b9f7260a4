"""The data for learning from preferences or rewards. A window is one pair, labelled reply or prompt."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nbllm.datasets.chat.questions import Question
from nbllm.datasets.pack.corpus import Corpus
from nbllm.datasets.pack.splitting import split_by_prompt
from nbllm.datasets.pack.tokens import Tokens
from nbllm.datasets.pack.windows import Windows
from nbllm.dtypes import Array
from nbllm.evaluation.checks import token_limit
from nbllm.evaluation.preferences import pairs_among
from nbllm.evaluation.rewards import Rewards
from nbllm.settings import FinetuneSettings
from nbllm.settings.feedback import DEFAULT_PAIRS, DEFAULT_PROMPTS
from nbllm.text.batches import Segment
from nbllm.text.tokenizer import Tokenizer
from nbllm.training.data import TrainingData

log = logging.getLogger(__name__)

#: Those to train on, to hold out and to watch.
Corpora = tuple[Corpus, Corpus | None, Corpus | None]


class FeedbackData(TrainingData):
    """Its held-out windows are not among those that are scored, as the objective judges them."""

    noun: str
    default_samples: int

    def __init__(
        self,
        corpora: Corpora,
        bos: int | None,
        context: int,
        settings: FinetuneSettings,
        splits_by_prompt: bool,
    ) -> None:
        self._settings = settings
        super().__init__(*corpora, bos, context, settings, splits_by_prompt=splits_by_prompt)
        self.scored.pop("held-out", None)

    def _split(
        self, corpus: Corpus, val_corpus: Corpus | None, settings: FinetuneSettings
    ) -> tuple[Array, Array]:
        self.training_sequences, held_out = split_by_prompt(
            corpus, val_corpus, settings.val_split, settings.seed, keeps_repeats=not self._splits_by_prompt
        )
        return self.training_sequences, held_out

    def _windows(
        self, tokens: Tokens, sequences: Array, bos: int | None, stride: int, seed: int | None
    ) -> Windows:
        return Windows.by_sample(tokens, sequences, bos, self.context)

    def _wanted_windows(self, settings: FinetuneSettings) -> int:
        if settings.batch_size:
            return max(1, settings.batch_size // (self.window_length * self.replies_per_window))
        return settings.batch_samples or self.default_samples

    def _describe(self, training: Array, held_out: Array, is_one_text: bool) -> None:
        counts = f"{len(self.training):,} to train on and {len(self.held_out):,} held out"
        steps = f"{self.steps:,} step{'' if self.steps == 1 else 's'} of {self.windows_per_step:,}"
        log.info("%s: %s. %s takes %s.", self.noun, counts, self._settings.chosen_objective.upper(), steps)

    @property
    def evaluated(self) -> list[Windows]:
        return list(filter(None, [self.held_out, *self.scored.values()]))


class PreferenceData(FeedbackData):
    """A reply is known by its row in the table of its windows. A pair's chosen reply comes first."""

    default_samples = DEFAULT_PAIRS
    #: The chosen replies also train as ordinary data does, which keeps a chat model's replies sound.
    imitates_chosen = False

    def __init__(
        self,
        corpora: Corpora,
        bos: int | None,
        context: int,
        settings: FinetuneSettings,
        resumed: Mapping[str, Any],
        splits_by_prompt: bool = True,
    ) -> None:
        self.noun = "Samples" if settings.objective == "kto" else "Pairs"
        super().__init__(corpora, bos, context, settings, splits_by_prompt)
        corpus, val_corpus, _ = corpora
        self.is_rejected = np.isin(self.training.table["start"], corpus.rejected_starts)
        self.held_out_is_rejected = np.isin(
            self.held_out.table["start"], (val_corpus or corpus).rejected_starts
        )
        if self.is_rejected.all() or not self.is_rejected.any():
            label = "false" if self.is_rejected.all() else "true"
            log.warning("Every row that trains is labelled %s. KTO learns best from both kinds.", label)
        #: By row, the untrained model's log-likelihood of the reply and, for KTO, of a mismatched one.
        self.reference: dict[int, list[float]] = dict(resumed.get("reference", ()))
        #: The same of each held-out reply, from the evaluation before the first step.
        self.held_out_reference: list[float] = resumed.get("held_out_reference", [])

    def _window_length(self) -> int:
        longest = super()._window_length()
        table = self.training.table
        prompt = int((table["inputs"] - table["targets"]).max())
        if self._settings.objective == "orpo":  # its prompt is scored as a segment of its own
            return longest + prompt
        if self._settings.objective == "kto":  # any reply may follow any prompt
            return max(longest, min(self.context, prompt + int(table["inputs"].max())))
        return longest

    def reply(self, row: int) -> Segment:
        return self.training.segment(self.training.table[row])

    def mismatched(self, row: int) -> Segment:
        """This row's prompt with the reply of the sample before it, on the same side if both are pairs."""
        table = self.training.table
        sides = int(np.count_nonzero(table["unit"][max(0, row - 1) : row + 2] == table["unit"][row]))
        other = self.reply((row - sides) % len(table))
        prompt = self.reply(row).prompt
        return Segment.of_reply(prompt, other.tokens[len(other.prompt) :][: self.context + 1 - len(prompt)])

    def held_out_pairs(self, windows: Windows) -> Array:
        """`windows` are the first of those that are held out."""
        return pairs_among(windows.segments(range(len(windows))), self.held_out_is_rejected)


class RewardData(FeedbackData):
    noun = "Prompts"
    default_samples = DEFAULT_PROMPTS

    def __init__(
        self,
        corpora: Corpora,
        questions: Sequence[Mapping[int, Question]],
        tokenizer: Tokenizer,
        context: int,
        model_length: int,
        settings: FinetuneSettings,
        splits_by_prompt: bool = True,
    ) -> None:
        """`questions` has those of each corpus but the watched one, by sample."""
        every = [question for of_corpus in questions for question in of_corpus.values()]
        self.tokenizer = tokenizer
        self.replies_per_window = settings.generations
        self.rewards = Rewards(settings.weighted_rewards, every, tokenizer)
        #: The most tokens in a reply.
        self.limit = max(
            token_limit(check, every, settings.max_tokens) for check, _ in settings.weighted_rewards
        )
        self.longest_prompt = max(len(question.prompt) for question in every)
        #: The most inputs in a prompt with its reply.
        self.longest_rollout = max(
            self.longest_prompt, min(model_length, self.longest_prompt + self.limit - 1)
        )
        super().__init__(
            corpora, tokenizer.bos, max(context, self.longest_rollout), settings, splits_by_prompt
        )
        #: One for each window.
        self.questions = [questions[0][x] for x in np.unique(self.training_sequences["sample"])]
        self.held_out_questions = [questions[-1][x] for x in np.unique(self.held_out_sequences["sample"])]

    def _window_length(self) -> int:
        return max(self.longest_rollout, super()._window_length())

    # Nothing tells beforehand where the replies will end, so these three take each to reach the limit.
    @property
    def mean_targets(self) -> float:
        return self.longest_rollout + 1 - self.longest_prompt

    def computed_share(self, rows: int, sharing_limit: int) -> float:
        repeats = 1 / self.replies_per_window if sharing_limit else 1
        return (self.mean_targets + repeats * (self.longest_prompt - 1)) / self.window_length

    def tokens_trained(self, steps: int) -> int:
        return int(steps * self.windows_per_step * self.replies_per_window * self.mean_targets)
