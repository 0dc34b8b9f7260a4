"""Lets models answer a data set's prompts, checks their replies, and compares them."""

import logging
from collections.abc import Sequence
from contextlib import nullcontext
from datetime import date
from pathlib import Path

from nbllm import custody
from nbllm.datasets.chat.questions import Question, read_questions
from nbllm.datasets.chat.samples import SampleReader
from nbllm.datasets.notices import Tally
from nbllm.datasets.pack.preparation import require_fields_applied, sample_limit
from nbllm.datasets.read.files import DataFile, name_of
from nbllm.datasets.read.sources import listed, opened
from nbllm.errors import NbllmError
from nbllm.evaluation.candidates import Candidate, open_candidates
from nbllm.evaluation.checks import scoring_for, token_limit
from nbllm.formats.output import claim_outputs, side_output
from nbllm.inference.answering import ask
from nbllm.inference.kept_replies import KeptReplies
from nbllm.models.weights import note_widened_types
from nbllm.progress import OnProgress
from nbllm.settings import DataSource, EvaluateSettings, PathLike
from nbllm.summary.evaluate_result import Answered, EvaluateResult, result_of, write_answers
from nbllm.summary.reports.answers import write_answers_report
from nbllm.summary.reports.command_line import command_line
from nbllm.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)


@custody.job()
def evaluate(
    model: PathLike,
    text: DataSource,
    settings: EvaluateSettings | None = None,
    *,
    on_progress: OnProgress | None = None,
) -> EvaluateResult:
    """Writes each record's last reply greedily, and scores it with the check."""
    settings = settings or EvaluateSettings()
    sources = listed(text)
    outputs = [settings.answers, settings.report]
    inputs = [model, *settings.compare, *sources, settings.chat_template, settings.check_file]
    claim_outputs(outputs, inputs, sources)
    with opened(text, settings, ("valid",)) as files:
        candidates = open_candidates(model, settings, pairs_tokens=False)
        paths = [x.path for x in files] + [x for each in candidates for x in each.paths]
        claim_outputs(outputs, paths)
        names = [candidates[0].name, name_of(files)]
        kept = None if settings.answers is None else KeptReplies(Path(settings.answers), names, paths)
        today = kept.today if kept else date.today()
        read = [_questions_for(each, files, settings, today, each is candidates[0]) for each in candidates]
    asked = _in_common([questions for questions, _ in read])
    scorings = [scoring_for(settings.check, questions) for questions in asked]

    answered = []
    for candidate, questions, (_, tokenizer), scoring in zip(candidates, asked, read, scorings, strict=True):
        note_widened_types(candidate.file)
        log.info("Asking %s for %s replies.", candidate.name, f"{len(questions):,}")
        limit = token_limit(settings.check, questions, settings.max_tokens)
        with kept.reassuring() if kept else nullcontext():
            answers = ask(candidate, questions, tokenizer, scoring, limit, settings, on_progress, kept)
        answered.append(Answered(candidate.name, *answers))

    result = result_of(answered, settings)
    if kept:
        with side_output(), kept.reassuring():
            write_answers(kept.output, answered)
            kept.remove()
    if settings.report is not None:
        command = command_line("evaluate", model, sources, settings)
        with side_output():
            write_answers_report(Path(settings.report), result, answered[-1], command)
    return result


def _questions_for(
    candidate: Candidate, files: Sequence[DataFile], settings: EvaluateSettings, today: date, reports: bool
) -> tuple[list[Question], Tokenizer]:
    """Each model is asked through its own template and vocabulary."""
    served = candidate.served
    tally = Tally()
    reader = SampleReader(served, settings, sample_limit(served, settings), today)
    questions = read_questions(reader, files, tally)
    if reports or not questions:
        tally.report(name_of(files), bool(questions), settings)
    require_fields_applied([tally], settings)
    return questions, reader.tokenizer


def _in_common(asked: list[list[Question]]) -> list[list[Question]]:
    """A row may fit one model's window and not another's."""
    origins = [{question.origin for question in questions} for questions in asked]
    common = set.intersection(*origins)
    if not common:
        raise NbllmError("No row's prompt suits all the models, so they cannot be compared.")
    if others := set.union(*origins) - common:
        log.warning(
            "%d rows are left out, as not every model can be asked them (one: %s).", len(others), min(others)
        )
    return [[question for question in questions if question.origin in common] for questions in asked]
