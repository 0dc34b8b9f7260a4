"""Figures in words and tables, the same for the terminal and for a report."""

from collections.abc import Sequence

from nbllm.evaluation.answers import EvaluateResult
from nbllm.evaluation.breakdown import ChangedAnswer, Labels, Threshold
from nbllm.evaluation.checks import Answer, spell_score
from nbllm.evaluation.choice_result import Accuracy, ChoiceResult
from nbllm.evaluation.comparison import Comparison
from nbllm.evaluation.intervals import Interval, spell_perplexity, too_few_units
from nbllm.evaluation.mistakes import FEW, one_line
from nbllm.evaluation.perplexity_result import Figures, PerplexityResult
from nbllm.methods.result import FinetuneResult
from nbllm.units import format_bytes

SHOWN_SHARE_PASSED_ON = 0.2


def _bits(figures: Figures) -> str:
    return "-" if figures.bits_per_byte is None else f"{figures.bits_per_byte:.4f}"


def describe_scoring(result: PerplexityResult) -> list[str]:
    stride = f" and a stride of {result.stride:,}" if result.stride else ""
    return [
        f"Scored {result.tokens_scored:,} of the {result.tokens_in_text:,} tokens in the data, "
        f"with a context of {result.context:,}{stride}.",
        f"Token accuracy {result.accuracy:.2%}; {_bits(result)} bits per byte.",
    ]


def files_table(result: PerplexityResult) -> list[list[str]]:
    named = [*((each.file, each) for each in result.files), ("All, by tokens", result)]
    rows = [["File", "Tokens", "Perplexity", "Token accuracy", "Bits/byte"]]
    for name, x in named:
        rows.append([name, f"{x.tokens_scored:,}", f"{x.perplexity:.4f}", f"{x.accuracy:.2%}", _bits(x)])
    return rows


def _compared_row(each: Comparison) -> list[str]:
    is_same = each.perplexity_ratio == 1 and not each.kl_divergence
    divergences = each.kl_divergence, *(each.kl_percentiles[x] for x in ("50", "99", "100"))
    return [
        each.model,
        format_bytes(each.size_bytes),
        f"{each.perplexity:.4f}",
        f"{each.perplexity_ratio:.4f}",
        "{:.4f}-{:.4f}".format(*each.interval) if each.interval else "-",
        "no difference" if is_same else each.verdict,
        *(f"{value:.3g}" for value in divergences),
        f"{each.same_top_token:.2%}",
    ]


def comparison_table(result: PerplexityResult) -> list[list[str]]:
    header = ["Model", "Size", "PPL", "Ratio", "95% interval", "Verdict"]
    header += ["KL mean", "median", "99%", "max", "Same top"]
    reference = [result.model, format_bytes(result.size_bytes), f"{result.perplexity:.4f}"]
    if base := result.against_base:
        reference = [result.files[0].file, "", f"{base.perplexity_before:.4f}"]
    rows = map(_compared_row, [base] if base else result.comparisons)
    return [header, [*reference, "", "", "reference", *[""] * 5], *rows]


def describe_comparisons(result: PerplexityResult) -> list[str]:
    return [
        f"Verdict: {each.verdict}. {each.model} has a perplexity of {spell_perplexity(each.perplexity)}, "
        f"and {result.model} of {spell_perplexity(each.perplexity_before)}."
        for each in result.comparisons
    ]


def comparison_title(result: EvaluateResult | PerplexityResult) -> str:
    return f"{', '.join(each.model for each in result.comparisons)} compared with {result.model}"


def comparison_notes(result: PerplexityResult) -> list[str]:
    first = result.against_base or result.comparisons[0]
    return [] if first.interval else [f"There is too little text to tell: {too_few_units(first)}. Lower -c."]


def describe_accuracy(result: ChoiceResult) -> str:
    return (
        f"Accuracy: {result.accuracy:.2%} of {result.tasks:,} tasks "
        "(95% interval {:.2%} to {:.2%}). ".format(*result.interval)
        + f"Guessing gives {result.chance:.2%}."
    )


def accuracy_table(result: ChoiceResult) -> list[list[str]]:
    def row(each: Accuracy, *more: str) -> list[str]:
        return [each.model, f"{each.accuracy:.2%}", "{:.2%} to {:.2%}".format(*each.interval), *more]

    header = ["Model", "Accuracy", "95% interval", "Change", "95% interval", "Verdict"]
    rows = [header, row(result, "", "", "reference")]
    for each in result.comparisons:
        bounds = "{:+.2%} to {:+.2%}".format(*each.difference_interval) if each.difference_interval else "-"
        rows.append(row(each, f"{each.difference:+.2%}", bounds, each.verdict))
    return rows


def _spelt(score: float, interval: Interval | None, is_share: bool, sign: str = "") -> list[str]:
    bounds = " to ".join(spell_score(bound, is_share, sign) for bound in interval or ())
    return [spell_score(score, is_share, sign), bounds or "-"]


def describe_score(result: EvaluateResult) -> list[str]:
    score, interval = _spelt(result.score, result.interval, result.is_share)
    bounds = f" (95% interval {interval})" if result.interval else ""
    lines = []
    for other in result.comparisons:
        own = spell_score(other.score, result.is_share)
        lines.append(f"Verdict: {other.verdict}. {other.model} scores {own}, and {result.model} {score}.")
    title = f"Score of {result.model}" if result.comparisons else "Score"
    lines.append(f"{title}: {score} on {result.count:,} rows, by --check {result.check}{bounds}.")
    for each in (result, *result.comparisons):
        name = f" of {each.model}" if result.comparisons else ""
        if each.fields:
            lines.append(
                f"Fields{name}: " + ", ".join(f"{key} {x:.1%}" for key, x in each.fields.items()) + "."
            )
        if each.cut_short:
            lines.append(
                f"{each.cut_short:,} of the replies{name} were cut off. Raise -n to allow more tokens."
            )
    return lines


def scores_table(result: EvaluateResult) -> list[list[str]]:
    header = ["Model", "Score", "95% interval", "Change", "95% interval", "Verdict"]
    rows = [
        header,
        [result.model, *_spelt(result.score, result.interval, result.is_share), "", "", "reference"],
    ]
    for each in result.comparisons:
        change = _spelt(each.difference, each.difference_interval, result.is_share, "+")
        rows.append([each.model, *_spelt(each.score, each.interval, result.is_share), *change, each.verdict])
    return rows


def describe_mistakes(wrong: Sequence[Answer]) -> list[str]:
    lines = ["Some wrong answers:"] if wrong else []
    for answer in wrong:
        lines.append(f"  {one_line(answer.prompt)}")
        if answer.expected is not None:
            lines.append(f"    expected: {one_line(answer.expected)}")
        lines.append(f"    got:      {one_line(answer.reply)}")
    return lines


def describe_breakdown(result: EvaluateResult) -> list[str]:
    """Words the confusions and the confidence of the last model, and what each compared one has changed."""
    last = (result, *result.comparisons)[-1]
    lines = []
    confusions = last.labels.confusions[:FEW] if last.labels else []
    if repeated := [
        f"{x.expected} taken for {one_line(x.reply)} ({x.count})" for x in confusions if x.count > 1
    ]:
        lines.append(f"Commonest confusions: {'; '.join(repeated)}.")
    if last.thresholds and result.is_share:
        shown = min(last.thresholds, key=lambda each: abs(each.passed_on - SHOWN_SHARE_PASSED_ON))
        if shown.score > last.score:
            lines.append(
                f"If the least sure {shown.passed_on:.0%} of the answers go to a person, the rest score "
                f"{shown.score:.1%}. Those have a confidence of {shown.confidence:.3g} or more."
            )
    for each in result.comparisons:
        if each.fixed or each.broken:
            lines.append(
                f"Rows that {each.model} fixes: {len(each.fixed):,}. It breaks {len(each.broken):,}."
            )
        for row in each.broken[:FEW]:
            lines += [
                f"  {one_line(row.prompt)}",
                f"    was: {one_line(row.before)}",
                f"    now: {one_line(row.after)}",
            ]
    return lines


def breakdown_tables(labels: Labels | None, thresholds: Sequence[Threshold]) -> dict[str, list[list[str]]]:
    """Gives the tables that have rows, by their titles."""
    weakest_first = sorted(labels.by_label.items(), key=lambda each: each[1].recall) if labels else []
    tables = {
        "Passing the least sure answers to a person": [
            ["Passed on", "Confidence below", "Score of the rest"],
            *(
                [f"{x.passed_on:.0%}", f"{x.confidence:.4g}", spell_score(x.score, 0 <= x.score <= 1)]
                for x in thresholds
            ),
        ],
        "Commonest confusions": [
            ["Expected", "Got", "Rows"],
            *([x.expected, one_line(x.reply), f"{x.count:,}"] for x in (labels.confusions if labels else [])),
        ],
        "By label": [
            ["Label", "Rows", "Recall", "Precision"],
            *(
                [
                    label,
                    f"{x.count:,}",
                    f"{x.recall:.0%}",
                    "-" if x.precision is None else f"{x.precision:.0%}",
                ]
                for label, x in weakest_first
            ),
        ],
    }
    return {title: rows for title, rows in tables.items() if len(rows) > 1}


def changes_table(changes: Sequence[ChangedAnswer]) -> list[list[str]]:
    rows = ([x.prompt, x.expected or "", x.before, x.after] for x in changes)
    return [["Prompt", "Expected", "Before", "After"], *([one_line(cell) for cell in row] for row in rows)]


def details_of(result: FinetuneResult) -> list[str]:
    """Gives the sentences that follow a run's summary."""
    said = result.summary.lines() if result.summary else []
    work = (
        f"Trained {result.trainable_parameters:,} parameters on {result.tokens_trained:,} target tokens "
        f"in {result.steps:,} step{'' if result.steps == 1 else 's'}, at {result.tokens_per_s:,.0f} tokens/s."
    )
    return [*(each for each in result.findings if each not in said), work]
