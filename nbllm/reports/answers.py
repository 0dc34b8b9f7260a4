"""The page of `evaluate`: the scores, and the wrong answers."""

from pathlib import Path

from nbllm.evaluation.answers import Answered, EvaluateResult
from nbllm.evaluation.mistakes import grouped
from nbllm.reports.page import write_page
from nbllm.reports.wording import (
    breakdown_tables,
    changes_table,
    comparison_title,
    describe_score,
    scores_table,
)

MOST_CHANGES = 200


def write_answers_report(path: Path, result: EvaluateResult, shown: Answered, command: str) -> None:
    answers = shown.answers
    wrong = [answer for answer in answers if answer.score < 1]
    last = (result, *result.comparisons)[-1]
    tables = breakdown_tables(last.labels, last.thresholds)
    for each in result.comparisons:
        for verb, rows in (("breaks", each.broken), ("fixes", each.fixed)):
            if rows:
                tables[f"Rows that {each.model} {verb}: {len(rows):,}"] = changes_table(rows[:MOST_CHANGES])
    write_page(
        path,
        "answers.html",
        title=comparison_title(result) if result.comparisons else f"The answers of {shown.model}",
        verdict=result.comparisons[-1].verdict if result.comparisons else "",
        summary=[*describe_score(result), *result.failed_gates],
        scores=scores_table(result) if result.comparisons else [],
        mistakes=grouped([each.expected for each in answers], [each.score >= 1 for each in answers], wrong),
        tables=tables,
        wrong_count=len(wrong),
        command=command,
    )
