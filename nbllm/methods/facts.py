"""Facts: the model learns to answer questions about documents, without their text.

Training on a text teaches a model to continue it, and little else. So a model with a passage in its prompt
writes questions and answers, and those train. Every sentence trains: what is held out is another wording.
"""

import logging
import tempfile
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from nbllm import cluster, file_guards
from nbllm.datasets.chat.questions import Question
from nbllm.datasets.pack.corpus import Corpus
from nbllm.datasets.read.files import DataFile
from nbllm.datasets.read.passages import Passage, read_passages
from nbllm.dtypes import Array
from nbllm.errors import NbllmError, SettingError
from nbllm.evaluation.answers import ask
from nbllm.evaluation.checks import scoring_for, token_limits
from nbllm.evaluation.intervals import Interval
from nbllm.evaluation.key_words import WORD, facts_in, has_facts, key_words, subject_words
from nbllm.evaluation.measures import Measure, describe_text_measure
from nbllm.formats.output import write_json_lines, writing
from nbllm.formats.snapshot import digest
from nbllm.inference.general import Exchanges
from nbllm.inference.kept_replies import KeptReplies
from nbllm.inference.loaded import LoadedModel, quick_precision
from nbllm.inference.opening import open_compared
from nbllm.methods.fact_questions import Prompter, placeholders, with_passage, write_questions
from nbllm.methods.supervised import Supervised
from nbllm.planning.budget import Plan
from nbllm.progress import OnProgress
from nbllm.settings import FinetuneSettings, ReadingSettings
from nbllm.training.checkpoints.store import CheckpointStore
from nbllm.training.data import TrainingData
from nbllm.training.material import Material
from nbllm.training.method import Conclusion, Evidence, Preparation
from nbllm.training.plan import step_seconds, timer_for
from nbllm.training.step import Step

log = logging.getLogger(__name__)

PATTERN = "questions-*.jsonl"
EPOCHS = 3
#: Of the usual rate.
RATE_FACTOR = 2
HELD_OUT_SHARE = 0.15
MOST_HELD_OUT = 50
MOST_TRIED = 8
#: Two questions about a fact that have this share of their words in common are worded alike.
ALIKE = 0.6
#: Writing a question and its answer takes about as long as so many epochs over them.
WRITING_EPOCHS = 2.5
_PLACEHOLDERS = "The questions that would be written"


@dataclass(frozen=True, kw_only=True)
class LearntFacts:
    """The shares of the held-out questions that are answered rightly."""

    before: float
    after: float
    #: By the model before the run, with the passage that suits the question best in its prompt.
    with_passage: float
    #: The 95% interval of `after`.
    interval: Interval | None
    count: int


def worded_apart(questions: Sequence[Question], count: int) -> tuple[set[int], set[int]]:
    """Chooses questions to hold out, and the others that must not train as they are worded alike.

    A question is held out only if what trains still has the facts of its answer.
    """
    words = [set(WORD.findall(each.text.casefold())) for each in questions]
    answers = [key_words(each.expected or "") for each in questions]
    subject = subject_words([f"{each.text} {each.expected}" for each in questions])
    training = set(range(len(questions)))
    held_out: set[int] = set()
    #: For each question, the groups that it is in. A group teaches the facts of a held-out question.
    groups_of: dict[int, list[set[int]]] = defaultdict(list)
    facts = [facts_in(each.text, each.expected or "", subject) for each in questions]
    with_word = defaultdict(set)
    for at, answer in enumerate(answers):
        for word in answer:
            with_word[word].add(at)
    for part in np.array_split(np.arange(len(questions)), count):
        # An answer that says more than was asked would count a right reply as wrong.
        for at in sorted(training.intersection(part.tolist()), key=lambda x: (len(facts[x]), x))[:MOST_TRIED]:
            related = training & set().union(*(with_word[word] for word in facts[at]))
            teaching = {x for x in related if has_facts(facts[at], answers[x])} | {at}
            alike = {x for x in teaching if len(words[at] & words[x]) >= ALIKE * len(words[at] | words[x])}
            thinned = [teaching, *(group for x in alike for group in groups_of[x])]
            if len(alike) <= 2 and all(len((group & training) - alike) > 1 for group in thinned):
                held_out.add(at)
                for x in teaching:
                    groups_of[x].append(teaching)
                training -= alike
                break
    return held_out, set(range(len(questions))) - training - held_out


class _QuestionData(TrainingData):
    def __init__(self, material: Material, *arguments: Any) -> None:
        self._material = material
        super().__init__(material.corpora, *arguments)

    def _split(
        self, corpus: Corpus, val_corpus: Corpus | None, settings: FinetuneSettings
    ) -> tuple[Array, Array]:
        if val_corpus or settings.val_split == 0:
            return super()._split(corpus, val_corpus, settings)
        by_sample = self._material.all_questions[0]
        if settings.val_split is None:
            count = min(MOST_HELD_OUT, HELD_OUT_SHARE * len(by_sample))
        else:
            count = settings.val_split * len(by_sample)
        samples = np.array(list(by_sample))
        is_held_out, is_alike = (
            np.isin(corpus.sequences["sample"], samples[sorted(each)])
            for each in worded_apart(list(by_sample.values()), max(1, round(count)))
        )
        return corpus.sequences[~(is_held_out | is_alike)], corpus.sequences[is_held_out]


def _writer(base: LoadedModel, settings: FinetuneSettings) -> LoadedModel:
    if settings.teacher is None:
        return base
    return open_compared(settings.teacher, base, settings, pairs_tokens=False)


def _write(
    path: Path,
    passages: Sequence[Passage],
    writer: LoadedModel,
    base: LoadedModel,
    settings: FinetuneSettings,
    on_progress: OnProgress | None,
) -> None:
    writer = writer.for_job(settings)  # a copy, as it may be the base
    writer.cpu_default = quick_precision(writer.file)
    writer.stays_packed = True
    kept = KeptReplies(path, [writer.name], writer.paths)
    reading = settings if writer.file is base.file else ReadingSettings()
    try:
        with kept.reassuring():
            exchanges = write_questions(writer, passages, reading, settings.seed, kept, on_progress)
            write_json_lines(path, (each._asdict() for each in exchanges))
    finally:
        writer.release_packed()
    kept.remove()
    log.info("Wrote %s questions and their answers to %s.", f"{len(exchanges):,}", path)


class Facts(Supervised):
    default_check: ClassVar[str | None] = "facts"

    @classmethod
    def check(cls, settings: FinetuneSettings) -> None:
        super().check(settings)
        for name in filter(settings.is_given, ("data_kind", "stride", "train_on_prompts", "suspects")):
            raise SettingError(name, "does not apply to facts")
        if "text" in settings.fields:
            raise SettingError("fields", "cannot name the text for facts. Call that field text")

    @classmethod
    def defaults(cls, usual: dict[str, Any], settings: FinetuneSettings, is_lora: bool) -> dict[str, Any]:
        rate = float(f"{RATE_FACTOR * usual['learning_rate']:.2g}")
        return usual | {"learning_rate": rate, "epochs": EPOCHS, "check": cls.default_check}

    @classmethod
    def learns_a_style(cls, material: Material) -> bool:
        return False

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
        """Without --questions, they stay beside the checkpoint, so that a resumed run has the same."""
        passages = read_passages(given, settings)
        Prompter(base, settings, date.today()).close()  # it refuses a model that cannot chat
        writer = _writer(base, settings)
        identity = digest([each.text for each in passages], writer.name, settings.seed)
        path = Path(settings.questions or store.folder / PATTERN.replace("*", identity[:16]))
        ranks = cluster.current()
        # The ranks may share no folder, so each reads a copy.
        copy = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="nbllm-")), "questions")
        if ranks.on_first(path.exists):
            log.info("The questions in %s are used as they are.", path)
        elif not file_guards.owns_outputs():  # a dry run loads no weights, and needs only the lengths
            write_json_lines(copy, (each._asdict() for each in placeholders(passages)))
            return [DataFile(_PLACEHOLDERS, copy, layout="jsonl")]
        else:
            ranks.on_first(lambda: store.claim(create=settings.questions is None))
            ranks.on_first(lambda: _write(path, passages, writer, base, settings, on_progress))
        with writing(copy):
            copy.write_bytes(ranks.on_first(path.read_bytes))
        return [DataFile(str(path), copy, layout="jsonl")]

    def prepare(self, material: Material, mixed: Exchanges | None, state: Mapping[str, Any]) -> TrainingData:
        for corpus in filter(None, material.corpora[:2]):
            if not corpus.tally.has_replies:
                raise NbllmError(f"{corpus.name} must have questions with their answers.")
        self._passages = read_passages(material.given_files, self.settings)
        self._is_unwritten = material.corpora.training.name == _PLACEHOLDERS
        writer = _writer(material.base, self.settings)
        self.paths = writer.paths
        self._writers_size = writer.file.nbytes / material.base.file.nbytes
        return _QuestionData(material, self.tokenizer.bos, self.run.context, self.run, mixed)

    def preparation(self, student: Plan[Step], assumed_gpu_memory: int | None) -> Preparation:
        timer = timer_for(self.data, student.placed, student.work.body)
        if not (timer and self._is_unwritten):
            return Preparation()
        window_seconds = step_seconds(self.data, student.work, timer) / self.data.windows_per_step
        return Preparation(WRITING_EPOCHS * self._writers_size * window_seconds)

    def finish(self, store: CheckpointStore) -> None:
        with suppress(OSError):  # a file that stays only takes space
            for path in () if store.latest.exists() else store.folder.glob(PATTERN):
                path.unlink()

    def describe(self, measure: Measure) -> str:
        """An answer in other words is right too, so the share that is the same to the letter is left out."""
        return describe_text_measure(replace(measure, rights=[]))

    def _score_with_passages(self, evidence: Evidence) -> float:
        questions = evidence.questions
        words = [key_words(each.text) for each in self._passages]
        asked = []
        with closing(Prompter(evidence.base, self.settings, self.run.conventions.today)) as prompter:
            for each in questions:
                wanted = key_words(f"{each.text} {each.expected}")
                passage = self._passages[int(np.argmax([len(wanted & own) for own in words]))]
                last = {"role": "user", "content": with_passage(passage, each.text)}
                asked.append(replace(each, prompt=prompter.tokens([*each.messages[:-1], last])))
        limits = token_limits(self._check, questions, self.settings.max_tokens)
        scoring = scoring_for(self._check, questions)
        return float(np.nanmean(ask(evidence.base, asked, scoring, limits, evidence.on_progress).scores))

    def conclude(self, evidence: Evidence) -> Conclusion:
        conclusion = super().conclude(evidence)
        answers = evidence.answers
        if answers is None:
            return conclusion
        facts = LearntFacts(
            before=answers.exact_before,
            after=answers.exact,
            with_passage=self._score_with_passages(evidence),
            interval=answers.interval,
            count=answers.count,
        )
        details = [
            f"With the passage in its prompt, the base gets {facts.with_passage:.1%} right.",
            *conclusion.details,
        ]
        advice = [
            *conclusion.advice,
            "Asked what the documents do not say, the model is likely to make up an answer. "
            "If that matters, put them in the prompt instead.",
        ]
        return replace(
            conclusion, details=details, advice=advice, fields=conclusion.fields | {"facts": facts}
        )
