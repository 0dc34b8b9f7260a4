"""Lets models answer a data set's prompts, checks their replies, and compares them."""

import logging
from collections.abc import Sequence
from contextlib import nullcontext
from datetime import date
from pathlib import Path

from nbllm import file_guards
from nbllm.datasets.chat.questions import Question
from nbllm.datasets.pack.preparation import questions_in
from nbllm.datasets.read.files import DataFile, name_of
from nbllm.datasets.read.sources import listed, opened
from nbllm.errors import NbllmError
from nbllm.evaluation.answers import EvaluateResult, ask, result_of, with_scores, write_answers
from nbllm.evaluation.checks import check_for, scoring_for, token_limits
from nbllm.formats.output import claim_outputs, side_output
from nbllm.inference.kept_replies import KeptReplies
from nbllm.inference.loaded import LoadedModel
from nbllm.inference.opening import Model, open_models
from nbllm.models.weights import note_widened_types
from nbllm.progress import OnProgress
from nbllm.reports.answers import write_answers_report
from nbllm.reports.command_line import command_line
from nbllm.settings import DataSource, EvaluateSettings

log = logging.getLogger(__name__)


@file_guards.job()
def evaluate(
    model: Model,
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
        models = open_models(model, settings, pairs_tokens=False)
        paths = [x.path for x in files] + [x for each in models for x in each.paths]
        claim_outputs(outputs, paths)
        names = [models[0].name, name_of(files)]
        kept = None if settings.answers is None else KeptReplies(Path(settings.answers), names, paths)
        today = kept.today if kept else date.today()
        read = [_questions_for(each, files, settings, today, each is models[0]) for each in models]
    asked = _in_common(read)
    check = check_for(settings.check, asked[0])
    scorings = [scoring_for(check, questions) for questions in asked]

    answered = []
    for each, questions, scoring in zip(models, asked, scorings, strict=True):
        note_widened_types(each.file)
        log.info("Asking %s for %s replies.", each.name, f"{len(questions):,}")
        limits = token_limits(check, questions, settings.max_tokens)
        with kept.reassuring() if kept else nullcontext():
            answered.append(ask(each, questions, scoring, limits, on_progress, kept))

    applicable = with_scores(answered, check)
    result = result_of(applicable, check, settings)
    if kept:
        with side_output(), kept.reassuring():
            write_answers(kept.output, answered)
            kept.remove()
    if settings.report is not None:
        command = command_line("evaluate", model, sources, settings)
        with side_output():
            write_answers_report(Path(settings.report), result, applicable[-1], command)
    return result


def _questions_for(
    model: LoadedModel, files: Sequence[DataFile], settings: EvaluateSettings, today: date, reports: bool
) -> list[Question]:
    """Each model is asked through its own template and vocabulary."""
    questions, reader = questions_in(files, model.served, settings, today, reports)
    model.tokenizer = reader.tokenizer  # which saves building it again
    return questions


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
