"""How many of a run's held-out replies are right, before and after, and which are wrong."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from nbllm.datasets.chat.questions import Question
from nbllm.evaluation.answers import Answered, ask, with_scores
from nbllm.evaluation.checks import (
    Answer,
    are_shares,
    check_for,
    is_structured,
    scoring_for,
    spell_score,
    token_limits,
)
from nbllm.evaluation.intervals import Interval, Verdict, mean_score, paired_difference
from nbllm.evaluation.measures import Measure
from nbllm.evaluation.mistakes import FEW, Group, grouped, spread_out
from nbllm.inference.loaded import LoadedModel
from nbllm.progress import OnProgress
from nbllm.settings import FinetuneSettings
from nbllm.settings.checks import name_of

#: A longer reply can be put in too many ways to be matched, unless it is JSON or the model shows otherwise.
SHORT_REPLY_TOKENS = 16
MATCHABLE_SHARE = 0.1
#: Writing out a wrong answer takes time, so a report has about so many tokens of them.
REPORTED_TOKENS = 2000


@dataclass(frozen=True, kw_only=True)
class RightAnswers:
    check: str
    #: The shares of the held-out records whose last reply passes the check, and the latter's 95% interval.
    exact_before: float
    exact: float
    interval: Interval | None
    count: int
    #: False if a function gave a score outside 0 to 1.
    is_share: bool
    #: False for free prose under the exact check.
    applies: bool
    #: The interval of the change, paired by record.
    difference_interval: Interval | None
    verdict: Verdict
    #: A few of the tuned model's wrong answers.
    wrong: list[Answer]
    #: The origins of the records that the run has fixed, and of those that it has broken.
    fixed: list[str]
    broken: list[str]


@dataclass(frozen=True)
class CheckedReplies:
    answers: RightAnswers
    wrong_count: int
    mistakes: list[Group]
    #: Answers that were chosen without regard to their scores. It has them all, if they are short enough.
    sample: list[Answer]


def _is_matchable(questions: Sequence[Question], share: float) -> bool:
    is_short = statistics.median(each.reply_tokens for each in questions) <= SHORT_REPLY_TOKENS
    structured = statistics.fmean(is_structured(each.expected or "") for each in questions)
    return is_short or structured >= 0.5 or share >= MATCHABLE_SHARE


def check_replies(
    questions: Sequence[Question],
    models: tuple[LoadedModel, LoadedModel],
    measures: tuple[Measure, Measure],
    settings: FinetuneSettings,
    on_progress: OnProgress | None,
) -> CheckedReplies:
    """Compares the models before and after a run. The exact check is read off their measures."""
    check = check_for(settings.check, questions)
    scoring = scoring_for(check, questions)
    limits = token_limits(check, questions, settings.max_tokens)

    def answers_of(model: LoadedModel, rows: Sequence[int]) -> Answered:
        return ask(model, [questions[at] for at in rows], scoring, [limits[at] for at in rows], on_progress)

    applies = True
    if check == "exact":
        before, after = ([float(right) for right in each.rights] for each in measures)
        applies = _is_matchable(questions, statistics.fmean(after))
        reply_tokens = int(statistics.median(each.reply_tokens for each in questions))
        reported = REPORTED_TOKENS // reply_tokens if settings.report and applies else 0
        missed = spread_out([at for at, score in enumerate(after) if not score], max(FEW * applies, reported))
        sampled = spread_out(range(len(questions)), reported)
        rows = sorted({*missed, *sampled})
        by_row = dict(zip(rows, answers_of(models[1], rows).answers, strict=True))
        answers = [by_row[at] for at in missed]
        sample = [by_row[at] for at in sampled]
        origins = [each.origin for each in questions]
        expected = [each.expected for each in questions]
    else:
        answered = with_scores([answers_of(each, range(len(questions))) for each in models], check)
        before, after = (each.scores for each in answered)
        answers = answered[1].answers
        sample = answers
        origins = [each.origin for each in answers]
        expected = [each.expected for each in answers]
    wrong = [answer for answer in answers if answer.score < 1]
    share, interval = mean_score(after)
    _, difference_interval, verdict = paired_difference(before, after)
    changes = list(zip(origins, before, after, strict=True))
    summary = RightAnswers(
        check=name_of(check),
        exact_before=statistics.fmean(before),
        exact=share,
        interval=interval,
        count=len(after),
        is_share=are_shares([*before, *after]),
        applies=applies,
        difference_interval=difference_interval,
        verdict=verdict,
        wrong=[wrong[at] for at in spread_out(range(len(wrong)), FEW)],
        fixed=[origin for origin, old, new in changes if old < 1 <= new],
        broken=[origin for origin, old, new in changes if new < 1 <= old],
    )
    rights = [score >= 1 for score in after]
    mistakes = grouped(expected, rights, wrong) if applies else []
    return CheckedReplies(summary, rights.count(False), mistakes, sample)


def describe_answers(answers: RightAnswers) -> str:
    if not answers.applies:
        return (
            "The replies are free prose, so exact match does not apply. --check can score them in other ways."
        )
    check = "" if answers.check == "exact" else f" by --check {answers.check}"
    scores = answers.exact_before, answers.exact, *(answers.interval or ())
    before, after, *interval = (spell_score(score, answers.is_share) for score in scores)
    bounds = " (95% interval {} to {})".format(*interval) if interval else ""
    title = "Right answers" if answers.is_share else "Mean score"
    figures = f"{before} before, {after} after{bounds}"
    replies = "reply" if answers.count == 1 else "replies"
    changes = (
        f" The run fixed {len(answers.fixed):,} and broke {len(answers.broken):,}." if answers.broken else ""
    )
    return f"{title}{check}: {figures}, on {answers.count:,} held-out {replies}.{changes}"
